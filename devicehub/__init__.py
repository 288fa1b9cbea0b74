"""Turns a small plugin into a complete PyTorch device. Importing this does not import torch.

PYTEST_DONT_REWRITE: `devicehub run` imports this before pytest starts, and pytest would warn.
"""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from devicehub import formats as formats
    from devicehub import parity as parity
    from devicehub._core.activation import use as use
    from devicehub._core.missing_kernels import missing_kernels as missing_kernels
    from devicehub._core.routing import FallbackError as FallbackError
    from devicehub._core.routing import FallbackWarning as FallbackWarning
    from devicehub._core.routing import routes as routes
    from devicehub._torch.cuda_alias import alias_cuda as alias_cuda
    from devicehub.plugin import ActivationError as ActivationError
    from devicehub.registry import plugins as plugins

# Every `import torch` imports this package, through an entry point, so the rest loads on demand.
_MODULE_OF = {
    "ActivationError": "plugin",
    "FallbackError": "_core.routing",
    "FallbackWarning": "_core.routing",
    "alias_cuda": "_torch.cuda_alias",
    "missing_kernels": "_core.missing_kernels",
    "plugins": "registry",
    "routes": "_core.routing",
    "use": "_core.activation",
}
_PUBLIC_MODULES = (
    "decompositions",
    "formats",
    "fx",
    "isolation",
    "parity",
    "plugin",
    "registry",
    "verdict",
)
__all__ = [*_MODULE_OF, *_PUBLIC_MODULES, "get_cmake_dir", "get_include"]


def get_include() -> str:
    """The folder to give a C compiler for ``#include <devicehub/plugin.h>``."""
    return str(Path(__file__).parent / "include")


def get_cmake_dir() -> str:
    """``devicehub_DIR`` for CMake's ``find_package(devicehub)``, which gives devicehub::plugin."""
    return str(Path(__file__).parent / "cmake")


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
