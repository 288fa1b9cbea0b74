"""The caching allocator's statistics and limits."""

from __future__ import annotations

from typing import Any

import torch

from devicehub import _bridge
from devicehub.device_module.cards import DeviceLike, card_index, get_device_properties

__all__ = [
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
]


def empty_cache() -> None:
    torch.accelerator.empty_cache()


def memory_stats(device: DeviceLike = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(card_index(device))


def memory_allocated(device: DeviceLike = None) -> int:
    return torch.accelerator.memory_allocated(card_index(device))


def max_memory_allocated(device: DeviceLike = None) -> int:
    return torch.accelerator.max_memory_allocated(card_index(device))


def memory_reserved(device: DeviceLike = None) -> int:
    return torch.accelerator.memory_reserved(card_index(device))


def max_memory_reserved(device: DeviceLike = None) -> int:
    return torch.accelerator.max_memory_reserved(card_index(device))


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    torch.accelerator.reset_peak_memory_stats(card_index(device))


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(card_index(device))


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The card's free and total memory, in bytes."""
    return _bridge.memory_info(card_index(device))


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    """Limit what the allocator reserves to a share of the card's memory."""
    if not 0 <= fraction <= 1:
        raise ValueError(f"The fraction must be between 0 and 1, not {fraction}.")
    total = get_device_properties(device).total_memory
    _bridge.set_memory_limit(card_index(device), int(fraction * total))
