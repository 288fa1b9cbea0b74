"""Python functions as kernels: they run in a stream's order, and graphs capture them."""

import contextlib
import ctypes
import functools
import gc
import itertools
import sys
import traceback
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_size_t, c_uint64, c_void_p

import torch

_Runner = ctypes.CFUNCTYPE(c_bool, c_uint64, c_void_p, c_size_t)
_library = ctypes.CDLL("libhost_kernels.so")
_library.devicehubEmulatorLaunch.argtypes = [c_char_p, _Runner, c_uint64, c_void_p]
_library.devicehubEmulatorReach.argtypes = [c_void_p, c_size_t, c_bool]
_library.devicehubEmulatorReach.restype = c_void_p
_library.aclGetRecentErrMsg.restype = c_char_p

_numbers = itertools.count()
_queued: dict[int, Callable[[], object]] = {}
_captured: dict[int, Callable[[], object]] = {}
_names: dict[str, bytes] = {}  # the emulator keeps their addresses
_interruptions: list[BaseException] = []


def _recent_error() -> RuntimeError:
    return RuntimeError(_library.aclGetRecentErrMsg().decode(errors="replace"))


@_Runner
def _run(number: int, problem: int, capacity: int) -> bool:
    # The runtime's lock is held, which the collection of a tensor or an event would wait for.
    collecting = gc.isenabled()
    gc.disable()
    try:
        (_captured.get(number) or _queued.pop(number))()
        return True
    except BaseException as error:
        if not isinstance(error, Exception):
            _interruptions.append(error)
        text = traceback.format_exc().encode()[1 - capacity :] + b"\0"
        ctypes.memmove(problem, text, len(text))
        return False
    finally:
        if collecting:
            gc.enable()


@functools.cache
def _let_the_launch_thread_run_python() -> None:
    """torch_npu's launch thread may come to run a replayed kernel, while Python waits for it.

    torch_npu lets go of the GIL for that wait only once it has been asked for a legacy operator,
    which CANN compiles in Python. It is enough to be refused one, as in a capture.
    """
    if hasattr(sys.modules.get("torch_npu._C"), "_npu_init"):
        with contextlib.suppress(RuntimeError):
            torch.ops.npu.npu_max(torch.empty(1, device="npu"), 0)


def launch(name: str, kernel: Callable[[], object]) -> None:
    """Puts the kernel on the current stream. It must use no tensor, only `reach`."""
    _let_the_launch_thread_run_python()
    npu, number = torch.get_device_module("npu"), next(_numbers)
    (_captured if npu.is_current_stream_capturing() else _queued)[number] = kernel
    # Asking for the handle also empties torch_npu's launch queue.
    stream = npu.current_stream().npu_stream
    label = _names.setdefault(name, name.encode())
    if _library.devicehubEmulatorLaunch(label, _run, number, stream):
        error = _recent_error()
        raise _interruptions.pop() if _interruptions else error


def reach(address: int, size: int, writes: bool) -> int:
    """The host's address of a card's bytes, for the kernel that is running."""
    if found := _library.devicehubEmulatorReach(address, size, writes):
        return int(found)
    raise _recent_error()
