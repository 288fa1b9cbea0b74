"""Counting, describing and choosing cards."""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from devicehub import _bridge
from devicehub._torch import private

__all__ = [
    "_initialized",
    "_is_in_bad_fork",
    "_lazy_call",
    "_lazy_init",
    "can_device_access_peer",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "get_amp_supported_dtype",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_sync_debug_mode",
    "init",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "set_device",
    "set_sync_debug_mode",
    "synchronize",
]

DeviceLike = torch.device | str | int | None

#: Without this, activation checkpointing would not restore the device's random state.
_initialized = True

#: Other device types that stand for this one.
accepted_types: set[str] = set()

SYNC_DEBUG_MODES = ("default", "warn", "error")

_is_wanted = False
_queued_calls: list[Callable[[], object]] = []


class DeviceProperties(SimpleNamespace):
    """Besides these, it has the numbers that the plugin reports, and ``uuid`` if there is one."""

    name: str
    total_memory: int


def device_type() -> str:
    return torch._C._get_privateuse1_backend_name()


def card_index(device: DeviceLike) -> int:
    """The card that ``device`` names; the current one if it names none."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != device_type() and device.type not in accepted_types:
            raise ValueError(f"Expected a {device_type()} device, but got {device}.")
        device = device.index
    return current_device() if device is None else device


def card_device(device: DeviceLike) -> torch.device:
    return torch.device(device_type(), card_index(device))


def device_count() -> int:
    return _bridge.card_count()


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    return _bridge.current_card()


def set_device(device: DeviceLike) -> None:
    """A negative index changes nothing."""
    if (card := card_index(device)) >= 0:
        _bridge.describe(card)  # torch would wrap an index past 127 around
        _lazy_init()
        private.accelerator_setDeviceIndex(card)


class device:
    """A context in which the given card is the current one."""

    def __init__(self, device: DeviceLike) -> None:
        self.idx = card_index(device)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = current_device()
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        set_device(self.prev_idx)


class device_of(device):
    """As ``device``, for the card of a tensor or storage; it does nothing for one elsewhere."""

    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == device_type() else -1)


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    name, total_memory = _bridge.describe(card_index(device))
    identity, numbers = _bridge.properties(card_index(device))
    properties = DeviceProperties(name=name, total_memory=total_memory, **numbers)
    if any(identity):
        properties.uuid = uuid.UUID(bytes=identity)
    return properties


def get_device_capability(device: DeviceLike = None) -> tuple[int, int] | None:
    """The card's ``major`` and ``minor``, if the plugin reports them."""
    properties = get_device_properties(device)
    if hasattr(properties, "major"):
        return properties.major, getattr(properties, "minor", 0)
    warnings.warn(f"A card of {device_type()} has no compute capability.", stacklevel=2)
    return None


def get_device_name(device: DeviceLike = None) -> str:
    return _bridge.describe(card_index(device))[0]


def can_device_access_peer(device: DeviceLike, peer_device: DeviceLike) -> bool:
    """No kernel reads another card's memory. Copies between cards work all the same."""
    for card in (device, peer_device):
        get_device_properties(card)
    return False


def ipc_collect() -> None:
    """Free the memory of deleted tensors that other processes have finished with."""
    _bridge.collect_shared_memory()


def synchronize(device: DeviceLike = None) -> None:
    private.accelerator_synchronizeDevice(card_index(device))


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """Warn of each call that makes the host wait for a stream, or refuse it."""
    mode = SYNC_DEBUG_MODES.index(debug_mode) if debug_mode in SYNC_DEBUG_MODES else debug_mode
    if mode not in (0, 1, 2):
        raise RuntimeError(f"invalid value of debug_mode, expected one of {SYNC_DEBUG_MODES}")
    _bridge.set_sync_debug_mode(int(mode))


def get_sync_debug_mode() -> int:
    return _bridge.sync_debug_mode()


def init() -> None:
    _lazy_init()
    _bridge.start()


def is_initialized() -> bool:
    return (_is_wanted or _bridge.started()) and not _bridge.forked()


def _lazy_init() -> None:
    """torch calls this before the first use. Each card still starts only when it gets work."""
    global _is_wanted
    _is_wanted = True
    run_queued_calls()


def _lazy_call(callable: Callable[[], object], **kwargs: Any) -> None:
    """Call it now if the device is in use, and otherwise just before it or a generator first is."""
    _queued_calls.append(callable)
    if is_initialized():
        run_queued_calls()


def run_queued_calls() -> None:
    calls, _queued_calls[:] = _queued_calls.copy(), []
    for call in calls:
        call()


def _is_in_bad_fork() -> bool:
    return _bridge.forked()


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return not _bridge.is_missing(torch.bfloat16)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [dtype for dtype in (torch.float16, torch.bfloat16) if not _bridge.is_missing(dtype)]
