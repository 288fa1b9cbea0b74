"""Counting, describing and choosing cards."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from devicehub import _bridge
from devicehub._torch import private

__all__ = [
    "_initialized",
    "_is_in_bad_fork",
    "_lazy_init",
    "can_device_access_peer",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "init",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "set_device",
    "synchronize",
]

DeviceLike = torch.device | str | int | None

#: Without this, activation checkpointing would not restore the device's random state.
_initialized = True

#: Other device types that stand for this one.
accepted_types: set[str] = set()


@dataclass(frozen=True)
class DeviceProperties:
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
    return DeviceProperties(*_bridge.describe(card_index(device)))


def get_device_name(device: DeviceLike = None) -> str:
    return get_device_properties(device).name


def can_device_access_peer(device: DeviceLike, peer_device: DeviceLike) -> bool:
    """No kernel reads another card's memory. Copies between cards work all the same."""
    for card in (device, peer_device):
        get_device_properties(card)
    return False


def ipc_collect() -> None:
    """There is nothing to collect: device memory is never shared between processes."""


def synchronize(device: DeviceLike = None) -> None:
    private.accelerator_synchronizeDevice(card_index(device))


def init() -> None:
    _bridge.start()


def is_initialized() -> bool:
    return _bridge.started()


def _lazy_init() -> None:
    """torch calls this early and often; each card starts by itself when first used."""


def _is_in_bad_fork() -> bool:
    return _bridge.forked()


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]
