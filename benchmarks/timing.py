from __future__ import annotations

import gc
import time
from collections.abc import Callable
from typing import NamedTuple

import torch


class Time(NamedTuple):
    """Microseconds for one repetition."""

    wall: float
    cpu: float


def timed(device: str, work: Callable[[], object], repetitions: int) -> Time:
    """Includes the final wait for the device."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    gc.disable()
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    synchronize()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    gc.enable()
    return Time(wall / repetitions * 1e6, cpu / repetitions * 1e6)
