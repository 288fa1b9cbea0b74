"""Activation of ``$DEVICEHUB_DEVICE`` in programs that never call ``use()``."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from devicehub._torch import imports


def autoload() -> None:
    """torch calls this at the end of its import, through the ``torch.backends`` entry point."""
    if os.environ.get("DEVICEHUB_DEVICE"):
        from devicehub._core import activation

        if not activation.under_way():
            activation.use()


def environment(device: str, base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """An environment in which every Python process activates ``device`` when it imports torch."""
    hook = str(Path(__file__).with_name("startup_hook"))
    paths = [path for path in base.get("PYTHONPATH", "").split(os.pathsep) if path and path != hook]
    return {
        **base,
        "DEVICEHUB_DEVICE": device,
        "PYTHONPATH": os.pathsep.join([hook, *paths]),
    }


def arm() -> None:
    """Runs as the interpreter starts. Programs that never import torch do not pay for it."""
    if name := os.environ.get("DEVICEHUB_DEVICE"):
        from devicehub._core import activation

        imports.around_import("torch", _execute_and_activate)
        activation.add_packages(name)


def _execute_and_activate(execute: imports.Execute, torch: ModuleType) -> None:
    """Adds activation to the import of torch, in place of every backend's entry point."""
    from devicehub._core import activation

    with activation.no_other_backends():
        execute(torch)
    autoload()
