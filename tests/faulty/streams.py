"""A device whose streams do their work as late as they may, with a fault in their ordering."""

import collections
import time
import types

from devicehub.plugin import Allocator, Card, Declined, Device, Kernel, Takes, hookimpl

MEMORY = 2**30


class Event:
    def __init__(self, stream):
        self.stream, self.time = stream, None

    def done(self):
        return self.time is not None or not any(self.stream.working)

    def synchronize(self):
        while self.time is None:
            self.stream.step()

    def milliseconds_since(self, start):
        start.synchronize()
        self.synchronize()
        return 1e3 * (self.time - start.time)


class Stream:
    def __init__(self, fault):
        self.fault = fault
        self.queue, self.working = collections.deque(), collections.deque()

    def put(self, task, is_work=True):
        self.queue.append(task)
        self.working.append(is_work)

    def step(self):
        self.working.popleft()
        self.queue.popleft()()

    def drain(self):
        while self.queue:
            self.step()

    def idle(self):
        return not any(self.working)

    def record(self):
        event = Event(self)
        self.put(lambda: setattr(event, "time", time.perf_counter()), is_work=False)
        return event

    def wait(self, event):
        if self.fault != "missing_stream_wait":
            self.put(event.synchronize)


class Memory(Allocator):
    def __init__(self, fault):
        self.fault = fault

    def allocate(self, card, size):
        if size > MEMORY:
            raise MemoryError
        return bytearray(size)

    def upload(self, buffer, offset, data, stream):
        if self.fault != "hasty_upload":
            stream.drain()
        super().upload(buffer, offset, data, stream)

    def download(self, buffer, offset, data, stream):
        if self.fault != "early_download":
            stream.drain()
        super().download(buffer, offset, data, stream)


def add(out, a, b, alpha):
    from faulty.kernels import tensor_at

    if not out.dtype.is_floating_point:
        raise Declined("it adds only floating-point numbers")

    def run(launch):
        target, left, right = (tensor_at(launch, operand) for operand in (out, a, b))
        launch.stream.put(lambda: target.copy_(left.add(right, alpha=alpha)))

    return run


def plugin(fault):
    module = types.ModuleType(fault)
    cards = [Card("Lazy", MEMORY)] * 2
    module.devicehub_device = hookimpl(lambda: Device(cards, lambda card: Stream(fault)))
    module.devicehub_allocator = hookimpl(lambda: Memory(fault))
    module.devicehub_kernels = hookimpl(lambda: [Kernel("aten::add.Tensor", add, Takes.STRIDES)])
    return module
