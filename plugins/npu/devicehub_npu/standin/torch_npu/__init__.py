"""devicehub's stand-in for Huawei's torch_npu. Importing it activates the npu plugin."""

import importlib
from typing import Any

import devicehub

__version__ = "2.13.0"

# Activation can import this module, so everything else is looked up when it is first used.
_FORMAT_NAMES = ("Format", "get_npu_format", "npu_format_cast", "npu_format_cast_")


def _autoload() -> None:
    """Where the genuine package is installed too, torch finds this through its entry point."""


def __getattr__(name: str) -> Any:
    if name not in _FORMAT_NAMES:
        if name == "npu":
            return importlib.import_module("torch_npu.npu")
        raise AttributeError(f"devicehub's stand-in for torch_npu does not have {name!r}")
    value = globals()[name] = getattr(importlib.import_module("devicehub_npu.formats"), name)
    return value


devicehub.use("npu")
