"""The reference device: two virtual cards in host memory, computing with torch's CPU kernels.

PYTEST_DONT_REWRITE: `devicehub run` imports this before pytest starts, and pytest would warn.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from typing import Any

from devicehub.plugin import Allocator, Card, Device, Status, TorchCpuKernels, hookimpl

CARDS = 2
HOST_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class HostMemory(Allocator):
    host_addressable = True

    def allocate(self, card: int, size: int) -> mmap.mmap:
        try:
            return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(error.strerror) from error


@hookimpl
def devicehub_status() -> Status:
    return Status(available=True, summary=f"{CARDS} virtual cards in host memory")


@hookimpl
def devicehub_device() -> Device:
    return Device(cards=[Card("Reference CPU", HOST_MEMORY)] * CARDS)


@hookimpl
def devicehub_allocator() -> Allocator:
    return HostMemory()


@hookimpl
def devicehub_kernels() -> list[TorchCpuKernels]:
    return [TorchCpuKernels()]


@hookimpl
def devicehub_reference() -> Callable[..., Any]:
    from devicehub_cpu_ref.reference import reference

    return reference
