"""Activation of ``$DEVICEHUB_DEVICE`` in programs that never call ``use()``."""

from __future__ import annotations

import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType


def autoload() -> None:
    """torch calls this at the end of its import, through the ``torch.backends`` entry point."""
    if os.environ.get("DEVICEHUB_DEVICE"):
        from devicehub import activation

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
        from devicehub import activation

        sys.meta_path.insert(0, _TorchFinder())
        activation.offer_packages(name)


class _TorchFinder(importlib.abc.MetaPathFinder):
    """Adds activation to the import of torch, in place of every backend's entry point."""

    searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_activate(module: ModuleType) -> None:
            from devicehub import activation

            with activation.no_other_backends():
                execute(module)
            sys.meta_path.remove(self)
            autoload()

        spec.loader.exec_module = execute_and_activate  # type: ignore[method-assign]
        return spec
