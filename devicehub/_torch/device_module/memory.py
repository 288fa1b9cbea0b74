"""The caching allocators' statistics and limits, with the rest of ``torch.cuda.memory``."""

from __future__ import annotations

import functools
import io
from typing import Any

import torch

from devicehub import _bridge
from devicehub._torch.device_module import allocator_settings, streams
from devicehub._torch.device_module.allocator_settings import (
    OPTIONS_WITHOUT_EFFECT as OPTIONS_WITHOUT_EFFECT,
)
from devicehub._torch.device_module.allocator_settings import caching_allocator_enable
from devicehub._torch.device_module.cards import (
    DeviceLike,
    card_device,
    card_index,
    device_count,
    get_device_properties,
)
from devicehub._torch.device_module.handles import rebuild_tensor as rebuild_tensor
from devicehub._torch.device_module.pools import MemPool, use_mem_pool
from devicehub._torch.device_module.snapshots import _dump_snapshot as _dump_snapshot
from devicehub._torch.device_module.snapshots import (
    _record_memory_history as _record_memory_history,
)
from devicehub._torch.device_module.snapshots import _snapshot as _snapshot
from devicehub._torch.device_module.snapshots import (
    attach_out_of_memory_observer as attach_out_of_memory_observer,
)
from devicehub._torch.device_module.snapshots import memory_snapshot

__all__ = [
    "MemPool",
    "caching_allocator_alloc",
    "caching_allocator_delete",
    "caching_allocator_enable",
    "empty_cache",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "host_empty_cache",
    "host_memory_stats",
    "host_memory_stats_as_nested_dict",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_host_memory_stats",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_host_memory_stats",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
    "use_mem_pool",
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
_bare_allocations: dict[int, torch.UntypedStorage] = {}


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


def _set_allocator_settings(env: str) -> None:
    """Takes options such as ``"max_split_size_mb:128,roundup_power2_divisions:4"``."""
    if fraction := allocator_settings.apply(env):
        for card in range(device_count()):
            set_per_process_memory_fraction(fraction, card)


def caching_allocator_alloc(
    size: int, device: DeviceLike = None, stream: torch.Stream | int | None = None
) -> int:
    """The address of memory for another library, until ``caching_allocator_delete`` gets it."""
    if size < 0:
        raise ValueError(f"Invalid memory size: {size}.")
    card = card_index(device)
    if isinstance(stream, int):
        stream = streams.with_id(card, _bridge.stream_with_handle(card, stream, False))
    if stream is not None and not (
        isinstance(stream, torch.Stream) and stream.device_index == card
    ):
        raise TypeError(f"Expected a stream of {card_device(card)} or its handle, not {stream!r}.")
    with streams.stream(stream):
        storage = torch.empty(size, dtype=torch.uint8, device=card_device(card)).untyped_storage()
    _bare_allocations[storage.data_ptr()] = storage
    return storage.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if _bare_allocations.pop(mem_ptr, None) is None and mem_ptr:
        raise RuntimeError(
            f"invalid device pointer: {mem_ptr:#x} is not from caching_allocator_alloc."
        )


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    return _bridge.host_statistics()


def host_memory_stats() -> dict[str, Any]:
    """The statistics of pinned memory. Times are in microseconds."""
    flat: dict[str, int] = {}
    for name, value in host_memory_stats_as_nested_dict().items():
        is_group = isinstance(value, dict)
        flat |= {f"{name}.{key}": value[key] for key in value} if is_group else {name: value}
    return dict(sorted(flat.items()))


def reset_peak_host_memory_stats() -> None:
    _bridge.reset_host_statistics(True)


def reset_accumulated_host_memory_stats() -> None:
    _bridge.reset_host_statistics(False)


def host_empty_cache() -> None:
    _bridge.empty_host_cache()


# Older names, which CUDA and torch_npu still have.
memory_cached = memory_reserved
max_memory_cached = max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats
