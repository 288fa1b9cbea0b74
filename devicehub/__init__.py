"""Turns a small plugin into a complete PyTorch device. Importing this does not import torch.

PYTEST_DONT_REWRITE: `devicehub run` imports this before pytest starts, and pytest would warn.
"""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from devicehub import formats, parity
    from devicehub.activation import use
    from devicehub.missing import missing_kernels
    from devicehub.plugin import ActivationError
    from devicehub.registry import plugins
    from devicehub.routing import FallbackError, FallbackWarning, routes

# Every `import torch` imports this package, through an entry point, so the rest loads on demand.
_MODULE_OF = {
    "ActivationError": "plugin",
    "FallbackError": "routing",
    "FallbackWarning": "routing",
    "missing_kernels": "missing",
    "plugins": "registry",
    "routes": "routing",
    "use": "activation",
}
__all__ = [
    "ActivationError",
    "FallbackError",
    "FallbackWarning",
    "formats",
    "get_cmake_dir",
    "get_include",
    "missing_kernels",
    "parity",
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


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
