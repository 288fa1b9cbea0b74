"""The functions that the plugin's C++ library exports beside its tables."""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

PATH = Path(__file__).with_name("libdevicehub_npu.so")


class CannError(RuntimeError):
    pass


class Operator(NamedTuple):
    """An aclnn operator as the plugin declares it."""

    name: str
    c_type: str  # of phase one
    limited_parameter: int  # the position that `dtypes` is checked on
    max_rank: int
    generated: bool
    dtypes: list[str]


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(PATH))


@functools.cache
def _function(name: str, result: Any) -> Any:
    function = _library()[f"devicehub_npu_{name}"]
    function.restype = result
    return function


def _call(name: str, result: Any, *arguments: Any) -> Any:
    return _function(name, result)(*arguments)


def _try(name: str, *arguments: Any) -> None:
    if failure := _call(name, ctypes.c_char_p, *arguments):
        raise CannError(failure.decode(errors="replace").strip())


def load(libraries: Path) -> None:
    """Bind the plugin to the CANN runtime in a ``lib64`` folder."""
    _try("load", os.fsencode(libraries))


def card_count() -> int:
    count = ctypes.c_int32()
    _try("count", ctypes.byref(count))
    return count.value


def cann_version() -> str:
    return _call("cann_version", ctypes.c_char_p).decode()


def kernel_table() -> int:
    return _call("kernels", ctypes.c_void_p)


def keep_executors(keep: bool) -> None:
    _call("keep_executors", None, ctypes.c_bool(keep))


def set_launch_policy(policy: int) -> None:
    _call("set_launch_policy", None, int(policy))


def allow_hf32(*, matmul: bool, convolution: bool) -> None:
    _call("allow_hf32", None, ctypes.c_bool(matmul), ctypes.c_bool(convolution))


def on_stream(name: str, card: int, stream: int, *arguments: Any) -> None:
    """Calls a function of ``task_groups.cpp``."""
    _try(name, card, ctypes.c_void_p(stream), *arguments)


def operators() -> list[Operator]:
    rows = (line.split("\t") for line in _call("operators", ctypes.c_char_p).decode().splitlines())
    return [
        Operator(name, c_type, int(position), int(rank), kind == "1", dtypes.split())
        for name, c_type, position, rank, kind, dtypes in rows
    ]
