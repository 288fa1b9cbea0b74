"""The caching allocator's statistics and limits."""

from __future__ import annotations

import functools
import io
from typing import Any

import torch

from devicehub import _bridge
from devicehub._torch.device_module.cards import (
    DeviceLike,
    card_device,
    card_index,
    get_device_properties,
)

__all__ = [
    "empty_cache",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
]

SUMMARY_ROWS = {
    "allocated_bytes": "Allocated memory (MiB)",
    "requested_bytes": "Requested memory (MiB)",
    "reserved_bytes": "Reserved memory (MiB)",
    "allocation": "Allocations",
    "segment": "Segments",
}
SUMMARY_COLUMNS = ("current", "peak", "allocated", "freed")

_fractions: dict[int, float] = {}


def get_allocator_backend() -> str:
    return "native"


def empty_cache() -> None:
    torch.accelerator.empty_cache()


def memory_stats(device: DeviceLike = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(card_index(device))


def memory_stats_as_nested_dict(device: DeviceLike = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in memory_stats(device).items():
        *path, last = key.split(".")
        functools.reduce(lambda level, part: level.setdefault(part, {}), path, nested)[last] = value
    return nested


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    """The statistics as a table; ``abbreviated`` leaves out the rows of the two pools."""
    from rich.console import Console
    from rich.table import Table

    stats = memory_stats(device)
    title = f"Memory of {card_device(device)}; {stats.get('num_ooms', 0)} requests failed"
    table = Table("", *SUMMARY_COLUMNS, title=title)
    for key, label in SUMMARY_ROWS.items():
        pools = {} if abbreviated else {"large_pool": "  large", "small_pool": "  small"}
        for pool, heading in {"all": label, **pools}.items():
            values = (stats.get(f"{key}.{pool}.{column}", 0) for column in SUMMARY_COLUMNS)
            in_bytes = key.endswith("bytes")
            table.add_row(heading, *(f"{v / 2**20:.2f}" if in_bytes else str(v) for v in values))
    text = io.StringIO()
    Console(file=text, width=100, color_system=None).print(table)
    return text.getvalue()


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
    _fractions[card_index(device)] = fraction


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    return _fractions.get(card_index(device), 1.0)


# Older names, which CUDA and torch_npu still have.
memory_cached = memory_reserved
max_memory_cached = max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats
