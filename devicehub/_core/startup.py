"""Activation of ``$DEVICEHUB_DEVICE`` in programs that never call ``use()``."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from types import ModuleType

from devicehub._torch import imports


def autoload() -> None:
    """torch calls this at the end of its import, through the ``torch.backends`` entry point."""
    if os.environ.get("DEVICEHUB_DEVICE"):
        from devicehub._core import activation

        if not activation.under_way():
            activation.use()


def arm(then: Callable[[], None] | None = None) -> None:
    """Runs as the interpreter starts. Programs that never import torch do not pay for it.

    ``then`` is called once torch has been imported and the device is active.
    """
    name = os.environ.get("DEVICEHUB_DEVICE")

    def execute_and_activate(execute: imports.Execute, torch: ModuleType) -> None:
        # Activation takes the place of every backend's entry point.
        with activation.no_other_backends() if name else contextlib.nullcontext():
            execute(torch)
        autoload()
        if then:
            then()

    if name or then:
        from devicehub._core import activation

        imports.around_import("torch", execute_and_activate)
    if name:
        activation.add_packages(name)
