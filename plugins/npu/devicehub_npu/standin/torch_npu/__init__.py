"""devicehub's stand-in for Huawei's torch_npu. Importing it activates the npu plugin."""

import importlib
import re
from typing import Any

from devicehub_npu import names

import devicehub

__version__ = "2.13.0"

# Activation can import this module, so everything else is looked up when it is first used.
_FORMAT_NAMES = (
    *("Format", "get_npu_format", "npu_format_cast", "npu_format_cast_"),
    *("empty_with_format", "get_storage_size"),
)
_MODULES = ("_C", "contrib", "multiprocessing", "npu", "optim", "profiler", "testing", "utils")

# Dtypes that torch lacks are named by CANN's number plus 256. Libraries touch them at import.
int4, hifloat8, float8_e5m2, float8_e4m3fn, float8_e8m0fnu = 285, 290, 291, 292, 293
float4_e2m1fn_x2, float4_e1m2fn_x2 = 296, 297


def _autoload() -> None:
    """Where the genuine package is installed too, torch finds this through its entry point."""


def _public_names() -> list[str]:
    fused = importlib.import_module("devicehub_npu.fused")
    defined = [re.split(r"\W+", operator.schema)[1] for operator in fused.OPERATORS]
    operators = [
        name
        for name in ("npu_apply_adam_w", "npu_bert_apply_adam", *defined)
        if fused.function(name)
    ]
    dtypes = [name for name, value in globals().items() if isinstance(value, int)]
    return [*_FORMAT_NAMES, *_MODULES[1:], *dtypes, *operators]


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return _public_names()
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _FORMAT_NAMES:
        value = getattr(importlib.import_module("devicehub_npu.formats"), name)
    elif name.startswith(("npu_", "_npu_")):
        value = importlib.import_module("devicehub_npu.fused").function(name)
    else:
        value = None
    globals()[name] = value or names.getattr_for(__name__)(name)
    return value


devicehub.use("npu")
