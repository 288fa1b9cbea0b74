from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch


class Time(NamedTuple):
    """Microseconds for one repetition."""

    wall: float
    cpu: float


def _cpu_time() -> float:
    """Of all threads. The process's own clock lags by a timer tick for those still running."""
    # Linux numbers a thread's CPU clock so; Python can name only those of its own threads.
    return sum(
        time.clock_gettime(~int(thread) << 3 | 6) for thread in os.listdir("/proc/self/task")
    )


def timed(device: str, work: Callable[[], object], repetitions: int) -> Time:
    """Includes the final wait for the device."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    gc.disable()
    cpu, wall = _cpu_time(), time.perf_counter()
    work()
    synchronize()
    wall, cpu = time.perf_counter() - wall, _cpu_time() - cpu
    gc.enable()
    return Time(wall / repetitions * 1e6, cpu / repetitions * 1e6)


def peak_mebibytes() -> float:
    """Of this process alone: ``ru_maxrss`` starts from the peak of the one that launched it."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
