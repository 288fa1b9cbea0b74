"""A device with nothing but memory that the host cannot address: every operator falls back."""

from devicehub.plugin import Allocator, Card, Device, hookimpl

MEMORY = 2**30


class Memory(Allocator):
    def allocate(self, card, size):
        if size > MEMORY:
            raise MemoryError
        return bytearray(b"\xff") * size


@hookimpl
def devicehub_device():
    return Device([Card("Opaque", MEMORY)] * 2)


@hookimpl
def devicehub_allocator():
    return Memory()
