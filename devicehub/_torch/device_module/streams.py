"""Streams and events."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from devicehub import _bridge
from devicehub._torch.device_module.cards import DeviceLike, card_device, card_index, device_type

__all__ = [
    "Event",
    "ExternalStream",
    "Stream",
    "StreamContext",
    "current_stream",
    "default_stream",
    "get_stream_from_external",
    "set_stream",
    "stream",
]


class Stream(torch.Stream):
    """A lower priority is more urgent. One that the card lacks becomes the nearest that it has."""

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **identity: Any) -> Stream:
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, device=card_device(device), priority=priority)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        """The current card's least and most urgent priority."""
        return _bridge.priority_range(card_index(None))

    @property
    def priority(self) -> int:
        return _bridge.stream_priority(self)

    @property
    def native_handle(self) -> int:
        """The plugin's stream; 0 if it has none. It is also ``npu_stream`` or the like."""
        return _bridge.stream_handle(self)

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.native_handle)


class ExternalStream(Stream):
    """A stream that another library has made, and keeps for as long as the program runs."""

    def __new__(cls, stream_ptr: int, device: DeviceLike = None) -> Any:
        card = card_index(device)
        return with_id(card, _bridge.stream_with_handle(card, stream_ptr, True), cls)


def get_stream_from_external(data_ptr: int, device: DeviceLike = None) -> Stream:
    return ExternalStream(data_ptr, device)


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == device_type()


class Event(torch.Event, metaclass=_EventType):
    """Makes a plain ``torch.Event``, since torch refuses to time a subclass's."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Any:
        if interprocess:
            if enable_timing:
                raise ValueError("An event that processes share cannot be timed.")
            return InterprocessEvent(None)
        return torch.Event(device_type(), enable_timing=enable_timing)

    @classmethod
    def from_ipc_handle(cls, device: DeviceLike, handle: bytes) -> Any:
        return InterprocessEvent(device, handle)


class InterprocessEvent(torch.Event):
    """It belongs to the card that was current when it was made, and a queue can carry it."""

    handle: bytes

    def __new__(cls, device: DeviceLike, handle: bytes | None = None) -> InterprocessEvent:
        event = super().__new__(cls, device_type())
        event.record(current_stream(device))  # only then does torch have the core make one
        event.handle = _bridge.share_event(event.event_id, handle)
        return event

    def ipc_handle(self) -> bytes:
        return self.handle

    def __reduce__(self) -> tuple[Any, ...]:
        return InterprocessEvent, (self.device, self.handle)


def with_id(card: int, stream_id: int | None = None, kind: type[Stream] = Stream) -> Stream:
    current = torch.accelerator.current_stream(card)
    return Stream.__new__(
        kind,
        stream_id=current.stream_id if stream_id is None else stream_id,
        device_index=card,
        device_type=current.device_type,
    )


def current_stream(device: DeviceLike = None) -> Stream:
    return with_id(card_index(device))


def default_stream(device: DeviceLike = None) -> Stream:
    return with_id(card_index(device), 0)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


class StreamContext:
    """A context in which the stream, and its card, are the current ones. None changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._before: list[tuple[Stream, Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._before.append((current_stream(self.stream.device), current_stream()))
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            for earlier in self._before.pop():
                set_stream(earlier)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)
