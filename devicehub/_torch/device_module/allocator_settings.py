"""The allocator's options, in the syntax of ``PYTORCH_CUDA_ALLOC_CONF``."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from typing import Any

from devicehub import _bridge

MIB = 1 << 20
UNLIMITED = 2**64 - 1

#: Options that change nothing here, and why. A plugin may add its vendor's.
OPTIONS_WITHOUT_EFFECT = {
    "expandable_segments": "a plugin cannot grow a segment, so the allocator trades outgrown "
    "segments for larger ones instead",
    "graph_capture_record_stream_reuse": "a capture never reuses memory that other streams used",
    **dict.fromkeys(
        (
            "pinned_use_background_threads",
            "pinned_use_cuda_host_register",
            "pinned_num_register_threads",
            "pinned_reserve_segment_size_mb",
        ),
        "the plugin decides how memory is pinned",
    ),
}


#: In the order of ``_bridge.configure_allocator``; csrc/runtime/block_pool.h explains them.
DEFAULTS: dict[str, Any] = {
    "caching": True,
    "largest_split": UNLIMITED,
    "most_unsplit_waste": 20 * MIB,
    "large_segment": 20 * MIB,
    "segment_step": 2 * MIB,
    "collect_above": 0,
    "divisions": (0,) * 64,
}
_settings = DEFAULTS.copy()


def _change(**changes: Any) -> None:
    _settings.update(changes)
    _bridge.configure_allocator(*_settings.values())


def _mebibytes(value: str, least: int = 20) -> int:
    if int(value) < least:
        raise ValueError(f"it must be at least {least}")
    return min(int(value), 1 << 40) * MIB


def _share(value: str) -> float:
    if not 0 < float(value) <= 1:
        raise ValueError("it must be above 0, and at most 1")
    return float(value)


def _power_of_two(value: str) -> int:
    if not 0 <= int(value) < 2**32 or int(value).bit_count() > 1:
        raise ValueError(f"{value} is no power of two")
    return int(value)


def _divisions(value: str) -> tuple[int, ...]:
    """One number, or as in ``[256:1,512:2,>:4]``: each for sizes below twice that many MiB."""
    table: list[int] = []
    for entry in value[1:-1].split(",") if value.startswith("[") else [f">:{value}"]:
        size, _, count = entry.partition(":")
        end = 64 if size == ">" else (_power_of_two(size) * MIB).bit_length()
        table += [_power_of_two(count)] * (end - len(table))
    return (*table, *[0] * (64 - len(table)))


#: What each option changes.
OPTIONS: dict[str, Callable[[str], dict[str, Any]]] = {
    "max_split_size_mb": lambda value: {"largest_split": _mebibytes(value)},
    "max_non_split_rounding_mb": lambda value: {"most_unsplit_waste": _mebibytes(value)},
    "large_segment_size_mb": lambda value: {"large_segment": _mebibytes(value, 10)},
    "segment_size_mb": lambda value: dict.fromkeys(
        ("large_segment", "segment_step"), _mebibytes(value)
    ),
    "garbage_collection_threshold": lambda value: {"collect_above": _share(value)},
    "roundup_power2_divisions": lambda value: {"divisions": _divisions(value)},
    "per_process_memory_fraction": lambda value: {"fraction": _share(value)},
}


def apply(text: str) -> float | None:
    """Applies all of it or none, but for the memory fraction, which it returns."""
    # As in torch, these three go back to their defaults unless they are named again.
    changes = {key: DEFAULTS[key] for key in ("largest_split", "collect_above", "divisions")}
    for option in re.findall(r"(?:\[.*?\]|[^,])+", "".join(text.split())):
        name, _, value = option.partition(":")
        if name in OPTIONS:
            try:
                changes |= OPTIONS[name](value)
            except ValueError as error:
                raise ValueError(f"The allocator cannot take {option!r}: {error}.") from None
        elif name in OPTIONS_WITHOUT_EFFECT:
            if value != "False":
                reason = OPTIONS_WITHOUT_EFFECT[name]
                warnings.warn(f"{option} has no effect: {reason}.", stacklevel=3)
        elif option != "backend:native":
            raise ValueError(
                f"The allocator has no option {option!r}. It has {', '.join(OPTIONS)}."
            )
    fraction: float | None = changes.pop("fraction", None)
    _change(**changes)
    return fraction


def caching_allocator_enable(value: bool = True) -> None:
    """Without caching, a tensor's memory goes back to the plugin at once, unless it is a pool's."""
    _change(caching=bool(value))
