"""devicehub's stand-in for Huawei's torch_npu. Importing it activates the npu plugin."""

import importlib
from typing import Any

from devicehub_npu import missing_names

import devicehub

__version__ = "2.13.0"

# Activation can import this module, so everything else is looked up when it is first used.
_FORMAT_NAMES = ("Format", "get_npu_format", "npu_format_cast", "npu_format_cast_")
_MODULES = ("contrib", "npu", "optim", "profiler", "testing")


def _autoload() -> None:
    """Where the genuine package is installed too, torch finds this through its entry point."""


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _FORMAT_NAMES:
        value = getattr(importlib.import_module("devicehub_npu.formats"), name)
    elif name.startswith("npu_"):
        value = importlib.import_module("devicehub_npu.fused").function(name)
    else:
        value = None
    globals()[name] = value or missing_names.getattr_for(__name__)(name)
    return value


devicehub.use("npu")
