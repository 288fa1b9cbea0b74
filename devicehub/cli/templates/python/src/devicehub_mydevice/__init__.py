"""The hooks of mydevice. This module loads before torch, so it must not import it."""

from pathlib import Path

from devicehub.plugin import Allocator, Card, Conformance, Device, Kernel, hookimpl

MEMORY = 4 << 30


class Memory(Allocator):
    """A buffer is any object: give your driver's handle in place of a bytearray."""

    def allocate(self, card: int, size: int) -> bytearray:
        if size > MEMORY:
            raise MemoryError
        return bytearray(size)

    def upload(self, buffer: bytearray, offset: int, data: memoryview, stream: None) -> None:
        memoryview(buffer)[offset : offset + len(data)] = data

    def download(self, buffer: bytearray, offset: int, data: memoryview, stream: None) -> None:
        data[:] = memoryview(buffer)[offset : offset + len(data)]


@hookimpl
def devicehub_device() -> Device:
    return Device([Card("mydevice", MEMORY)])


@hookimpl
def devicehub_allocator() -> Allocator:
    return Memory()


@hookimpl
def devicehub_kernels() -> list[Kernel]:
    from .kernels import KERNELS

    return KERNELS


@hookimpl
def devicehub_conformance() -> Conformance:
    return Conformance(expected_failures=Path(__file__).with_name("expected_failures.txt"))
