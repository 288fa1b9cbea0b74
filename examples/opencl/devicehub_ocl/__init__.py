"""Every OpenCL device of this machine, as the cards of the PyTorch device ``ocl``."""

import functools
from pathlib import Path

from devicehub.isolation import in_another_process
from devicehub.plugin import Allocator, Card, Conformance, Device, Kernel, Status, hookimpl


@functools.cache
def cards() -> list[Card]:
    from .runtime import list_cards

    # Listing starts the driver's threads, which a forked child would then lack.
    return in_another_process(list_cards)


@hookimpl
def devicehub_status() -> Status:
    try:
        return Status(True, ", ".join(card.name for card in cards()))
    except RuntimeError as error:
        return Status(False, str(error), "Install an OpenCL driver, such as pocl-opencl-icd.")


@hookimpl
def devicehub_device() -> Device:
    from .runtime import Stream

    return Device(cards(), new_stream=Stream)


@hookimpl
def devicehub_allocator() -> Allocator:
    from .runtime import Memory

    return Memory()


@hookimpl
def devicehub_kernels() -> list[Kernel]:
    from .kernels import KERNELS

    return KERNELS


@hookimpl
def devicehub_conformance() -> Conformance:
    return Conformance(expected_failures=Path(__file__).with_name("expected_failures.txt"))
