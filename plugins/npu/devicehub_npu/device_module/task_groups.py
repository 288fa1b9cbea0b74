"""Task groups, whose kernels get new arguments between a graph's replays, and external events."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import threading
import weakref
from typing import Any

import torch

from devicehub_npu import library

__all__ = [
    "ExternalEvent",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
]

_npu: Any = torch.get_device_module("npu")


def _on(stream: torch.Stream, function: str, *arguments: Any) -> None:
    if not isinstance(stream, torch.Stream) or stream.device.type != "npu":
        raise TypeError(f"Expected a stream of npu, but got {stream!r}.")
    handle = _npu.Stream.native_handle.fget(stream)  # a plain torch.Stream may lack it
    library.on_stream(function, stream.device_index, handle, *arguments)


class ExternalEvent:
    """An event that can be waited for before it is recorded, and across the edge of a graph.

    Each recording ends one wait. It belongs to the card that was current when it was made.
    """

    def __init__(self) -> None:
        _teach_streams()
        stream = _npu.current_stream()
        self.device = stream.device
        self._word = ctypes.c_void_p()
        self._is_awaited = False
        _on(stream, "create_external_event", ctypes.byref(self._word))

    def _own(self, stream: torch.Stream | None) -> torch.Stream:
        stream = _npu.current_stream() if stream is None else stream
        if stream.device != self.device:
            raise RuntimeError(f"An event of {self.device} cannot be used on {stream.device}.")
        return stream

    def record(self, stream: torch.Stream | None = None) -> None:
        _on(self._own(stream), "record_external_event", self._word)
        self._is_awaited = False

    def wait(self, stream: torch.Stream | None = None) -> None:
        if self._is_awaited:
            raise RuntimeError("An external event must be recorded once for each wait.")
        _on(self._own(stream), "wait_for_external_event", self._word)
        self._is_awaited = True

    def reset(self, stream: torch.Stream | None = None) -> None:
        """As in torch_npu, there is nothing left to do: each wait has reset the event."""
        self._own(stream)


@functools.cache
def _teach_streams() -> None:
    """torch's streams take any object for one of torch's events."""

    def wait_event(stream: torch.Stream, event: Any) -> None:
        is_external = isinstance(event, ExternalEvent)
        event.wait(stream) if is_external else torch.Stream.wait_event(stream, event)

    def record_event(stream: torch.Stream, event: Any = None) -> Any:
        if not isinstance(event, ExternalEvent):
            return torch.Stream.record_event(stream, event)
        event.record(stream)
        return event

    _npu.Stream.wait_event, _npu.Stream.record_event = wait_event, record_event


class Capture:
    """What a graph's task groups need. The thread that makes it is capturing that graph."""

    def __init__(self, pool: tuple[int, int]) -> None:
        self.pool = pool
        self.open_group: torch.Stream | None = None
        self.scratch: set[Any] | None = set()
        _thread.capture = self

    def end(self) -> bool:
        """Returns whether a task group was open, whose stream CANN would leave unusable."""
        if _thread.capture is self:
            _thread.capture = None
        stream, self.open_group = self.open_group, None
        if stream is not None:
            with contextlib.suppress(library.CannError):
                _on(stream, "end_group", ctypes.byref(ctypes.c_void_p()))
        return stream is not None

    def release(self) -> None:
        self.scratch = None

    def scratch_pool(self, stream: torch.Stream) -> Any:
        if self.scratch is None:
            raise RuntimeError("The graph of this task group has been reset or deleted.")
        if (pool := _scratch.get((self.pool, stream))) is None:
            pool = _scratch[self.pool, stream] = _npu.MemPool()
        self.scratch.add(pool)
        return pool


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.capture: Capture | None = None
        self.updates: dict[torch.Stream, contextlib.ExitStack] = {}


_thread = _ThreadState()
#: Replays go on using an update's workspace and temporaries, so no tensor may get that memory.
#: Kernels that never run at once share it: those of one stream, in graphs of one pool.
_scratch: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class TaskGroupHandle:
    """Names a task group, until its graph is reset or deleted."""

    task_group: int
    stream: torch.Stream
    capture: Capture


def graph_task_group_begin(stream: torch.Stream) -> None:
    """Until the group ends, the capture takes only kernels, and only on this stream."""
    if _thread.capture is None:
        raise RuntimeError("A task group can only begin while this thread captures an NPUGraph.")
    _on(stream, "begin_group")
    _thread.capture.open_group = stream


def graph_task_group_end(stream: torch.Stream) -> TaskGroupHandle:
    capture, group = _thread.capture, ctypes.c_void_p()
    if capture is None or capture.open_group != stream:
        raise RuntimeError("No task group has begun on this stream.")
    capture.open_group = None
    _on(stream, "end_group", ctypes.byref(group))
    return TaskGroupHandle(group.value or 0, stream, capture)


def graph_task_update_begin(stream: torch.Stream, handle: TaskGroupHandle) -> None:
    """Until the update ends, the stream's kernels do not run, but replace those of the group."""
    if not isinstance(handle, TaskGroupHandle):
        raise TypeError(f"Expected what graph_task_group_end returned, but got {handle!r}.")
    if _npu.is_current_stream_capturing():
        raise RuntimeError("A task group cannot be updated during a capture.")
    with contextlib.ExitStack() as until_the_end:
        pool = handle.capture.scratch_pool(handle.stream)
        until_the_end.enter_context(_npu.use_mem_pool(pool, handle.stream.device))
        _on(stream, "begin_update", ctypes.c_void_p(handle.task_group))
        _thread.updates[stream] = until_the_end.pop_all()


def graph_task_update_end(stream: torch.Stream) -> None:
    with _thread.updates.pop(stream, contextlib.ExitStack()):
        _on(stream, "end_update")
