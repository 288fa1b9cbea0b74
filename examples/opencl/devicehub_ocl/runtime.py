"""Contexts, command queues, events and buffers."""

from __future__ import annotations

import functools
import threading
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from devicehub.plugin import Allocator, Card

#: A kernel cannot raise, so it leaves one of these numbers for the next wait; see kernels.cl.
FAULTS = {1: "an index is out of range", 2: "ZeroDivisionError: an integer was divided by zero"}

_contexts: dict[int, cl.Context] = {}
_starting = threading.Lock()


@functools.cache
def devices() -> list[cl.Device]:
    return [device for platform in cl.get_platforms() for device in platform.get_devices()]


def list_cards() -> list[Card]:
    return [Card(device.name, device.global_mem_size) for device in devices()]


def context(card: int) -> cl.Context:
    with _starting:
        if card not in _contexts:
            _contexts[card] = cl.Context([devices()[card]])
        return _contexts[card]


class Stream:
    def __init__(self, card: int) -> None:
        timed = cl.command_queue_properties.PROFILING_ENABLE
        self.queue = cl.CommandQueue(context(card), properties=timed)
        self.fault = cl.Buffer(context(card), cl.mem_flags.COPY_HOST_PTR, hostbuf=np.int32([0]))
        self.may_have_faulted = False
        self.latest = cl.enqueue_marker(self.queue)

    def record(self) -> Event:
        marker = cl.enqueue_marker(self.queue)
        self.queue.flush()  # or another queue could wait for it forever
        return Event(self, marker)

    def wait(self, event: Event) -> None:
        self.latest = cl.enqueue_barrier(self.queue, wait_for=[event.marker])

    def idle(self) -> bool:
        self.queue.flush()
        return Event(self, self.latest).done()

    def raise_any_fault(self) -> None:
        if self.may_have_faulted:
            self.may_have_faulted, fault = False, np.int32([0])
            cl.enqueue_copy(self.queue, fault, self.fault)
            if fault[0]:
                cl.enqueue_copy(self.queue, self.fault, np.int32([0]))
                raise RuntimeError(f"In an earlier OpenCL kernel, {FAULTS[fault[0]]}.")


@dataclass
class Event:
    stream: Stream
    marker: cl.Event

    def done(self) -> bool:
        return self.marker.command_execution_status <= cl.command_execution_status.COMPLETE

    def synchronize(self) -> None:
        self.marker.wait()
        self.stream.raise_any_fault()

    def milliseconds_since(self, start: Event) -> float:
        return (self.marker.profile.end - start.marker.profile.end) / 1e6


class Memory(Allocator):
    def allocate(self, card: int, size: int) -> cl.Buffer:
        if size > devices()[card].max_mem_alloc_size:
            raise MemoryError
        try:
            return cl.Buffer(context(card), cl.mem_flags.READ_WRITE, size)
        except cl.MemoryError as error:
            raise MemoryError from error

    def upload(self, buffer: cl.Buffer, offset: int, data: memoryview, stream: Stream) -> None:
        cl.enqueue_copy(stream.queue, buffer, data, dst_offset=offset)

    def download(self, buffer: cl.Buffer, offset: int, data: memoryview, stream: Stream) -> None:
        cl.enqueue_copy(stream.queue, data, buffer, src_offset=offset)
        stream.raise_any_fault()

    def copy(
        self, to: cl.Buffer, at: int, source: cl.Buffer, start: int, size: int, stream: Stream
    ) -> None:
        where = {"dst_offset": at, "src_offset": start, "byte_count": size}
        stream.latest = cl.enqueue_copy(stream.queue, to, source, **where)
