"""cpu_ref with streams of three priorities, a capability, and sharing that only makes a copy."""

import time

from devicehub_cpu_ref import devicehub_kernels  # noqa: F401
from devicehub_cpu_ref.memory import HostMemory

from devicehub.plugin import Card, Device, hookimpl

made = []


class Event:
    def __init__(self):
        self.time = time.perf_counter()

    def done(self):
        return True

    def synchronize(self):
        pass

    def milliseconds_since(self, start):
        return 1000 * (self.time - start.time)


class Stream:
    record = Event

    def __init__(self, card, priority=0):
        made.append(priority)

    def wait(self, event):
        pass

    def idle(self):
        return True


class Copying(HostMemory):
    def share(self, card, buffer):
        buffer.twin = self.allocate(card, len(buffer))
        buffer.twin[:] = buffer
        return super().share(card, buffer.twin)


@hookimpl
def devicehub_device():
    return Device([Card("Ranked", 1 << 32, properties={"major": 3, "minor": 1})], Stream, (0, -2))


@hookimpl
def devicehub_allocator():
    return Copying()
