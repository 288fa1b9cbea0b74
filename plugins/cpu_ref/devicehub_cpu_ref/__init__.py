"""The reference device: two virtual cards in host memory, computing with torch's CPU kernels.

PYTEST_DONT_REWRITE: `devicehub run` imports this before pytest starts, and pytest would warn.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from devicehub.plugin import Allocator, Card, Device, Status, TorchCpuKernels, hookimpl
from devicehub_cpu_ref.memory import HostMemory

CARDS = 2
HOST_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@hookimpl
def devicehub_status() -> Status:
    return Status(available=True, summary=f"{CARDS} virtual cards in host memory")


@hookimpl
def devicehub_device() -> Device:
    properties = {"multi_processor_count": os.cpu_count() or 1}
    uuids = (b"cpu_ref card %3d" % card for card in range(CARDS))
    return Device(cards=[Card("Reference CPU", HOST_MEMORY, uuid, properties) for uuid in uuids])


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
