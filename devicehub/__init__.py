"""Turns a small plugin into a complete PyTorch device. Importing this does not import torch.

PYTEST_DONT_REWRITE: `devicehub run` imports this before pytest starts, and pytest would warn.
"""

from __future__ import annotations

import importlib
from pathlib import Path
from types import ModuleType

from devicehub.activation import use
from devicehub.missing import missing_kernels
from devicehub.plugin import ActivationError
from devicehub.registry import plugins
from devicehub.routing import FallbackError, FallbackWarning, routes

__all__ = [
    "ActivationError",
    "FallbackError",
    "FallbackWarning",
    "get_cmake_dir",
    "get_include",
    "missing_kernels",
    "plugins",
    "routes",
    "use",
]


def get_include() -> str:
    """The folder to give a C compiler for ``#include <devicehub/plugin.h>``."""
    return str(Path(__file__).parent / "include")


def get_cmake_dir() -> str:
    """``devicehub_DIR`` for CMake's ``find_package(devicehub)``, which gives devicehub::plugin."""
    return str(Path(__file__).parent / "cmake")


def __getattr__(name: str) -> ModuleType:
    if name in ("formats", "parity"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
