"""Breaking the emulator from inside a test, and seeing what was leaked. Imports no torch."""

import contextlib
import ctypes
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from devicehub_npu import emulate


@dataclasses.dataclass
class Fault:
    hit: str | None = None
    """After the block: the CANN function that failed first, or None if the fault never came."""


class Live(NamedTuple):
    device_allocations: int
    device_bytes: int
    pinned_allocations: int
    pinned_bytes: int
    descriptors: int
    executors: int
    events: int
    streams: int
    graphs: int


@functools.cache
def _emulator() -> ctypes.CDLL:
    library = ctypes.CDLL(str(emulate.installation() / "lib64" / "libnnopbase.so"))
    library.aclGetRecentErrMsg.restype = library.devicehubEmulatorFailed.restype = ctypes.c_char_p
    return library


def _last_error() -> str:
    return _emulator().aclGetRecentErrMsg().decode().splitlines()[-1].partition(": ")[2]


@contextlib.contextmanager
def failing(fault: str) -> Iterator[Fault]:
    """Arms a fault, written as for ``--fail``, on all threads until the block ends."""
    if _emulator().devicehubEmulatorFail(fault.encode()):
        raise ValueError(_last_error())
    outcome = Fault()
    try:
        yield outcome
    finally:
        _emulator().devicehubEmulatorFail(None)
        hit = _emulator().devicehubEmulatorFailed()
        outcome.hit = hit and hit.decode()


def run_late() -> None:
    """From now on only events order streams, and their work runs as late as it can."""
    _emulator().devicehubEmulatorRunLate()


def launches() -> int:
    """How many aclnn operators this process has launched. A graph's replay launches none."""
    function = _emulator().devicehubEmulatorLaunches
    function.restype = ctypes.c_int64
    return function()


def live() -> Live:
    """What this process has taken from CANN and not released, a client's caches included."""
    counts = (ctypes.c_int64 * len(Live._fields))()
    if _emulator().devicehubEmulatorLive(counts):
        raise RuntimeError(_last_error())
    return Live(*counts)
