"""Streams and events."""

from __future__ import annotations

from typing import Any

import torch

from devicehub._torch.device_module.cards import DeviceLike, card_device, card_index, device_type

__all__ = [
    "Event",
    "Stream",
    "StreamContext",
    "current_stream",
    "default_stream",
    "set_stream",
    "stream",
]


class Stream(torch.Stream):
    #: All streams have one priority, whichever was asked for.
    priority = 0

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **identity: Any) -> Stream:
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, device=card_device(device), priority=priority)


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == device_type()


class Event(metaclass=_EventType):
    """Makes a plain ``torch.Event``, since torch refuses to time a subclass's."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Any:
        if interprocess:
            raise NotImplementedError("Events cannot be shared between processes.")
        return torch.Event(device_type(), enable_timing=enable_timing)


def with_id(card: int, stream_id: int | None = None) -> Stream:
    current = torch.accelerator.current_stream(card)
    return Stream(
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
