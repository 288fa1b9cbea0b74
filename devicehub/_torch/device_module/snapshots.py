"""Snapshots of the allocator, in the form that torch's memory viewer opens."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from devicehub import _bridge
from devicehub._torch.device_module.cards import DeviceLike, device_count

#: Each also keeps the tracebacks of those before it.
CONTEXTS = (None, "state", "alloc", "all")


def _choose(name: str, value: object, choices: tuple[str | None, ...]) -> int:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}.")
    return choices.index(value)


def _record(
    enabled: str | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    device: DeviceLike = None,
    clear_history: bool = False,
    compile_context: bool = False,
    global_record_annotations: bool = False,
    skip_actions: list[str] | None = None,
) -> None:
    if compile_context or global_record_annotations:
        raise NotImplementedError("A snapshot holds no compile contexts or annotations.")
    _choose("enabled", enabled, (None, "state", "all"))
    _bridge.record_history(
        enabled is not None,
        _choose("context", context, CONTEXTS),
        bool(_choose("stacks", stacks, ("python", "all"))),
        skip_actions or [],
        max_entries if enabled == "all" else 0,
        clear_history,
    )


def _record_in_older_form(
    enabled: bool,
    record_context: bool = True,
    trace_alloc_max_entries: int = 1,
    trace_alloc_record_context: bool = False,
    device: DeviceLike = None,
    record_context_cpp: bool = False,
    *args: Any,
    **kwargs: Any,
) -> None:
    context = "alloc" if trace_alloc_record_context else "state" if record_context else None
    stacks = "all" if record_context_cpp else "python"
    mode = "all" if enabled else None
    _record(mode, context, stacks, trace_alloc_max_entries, device, *args, **kwargs)


def _record_memory_history(enabled: str | bool | None = "all", *args: Any, **kwargs: Any) -> None:
    """Keep a trace of all cards' allocators, and the traceback of each allocation."""
    record: Callable[..., None] = _record_in_older_form if isinstance(enabled, bool) else _record
    record(enabled, *args, **kwargs)


def _take(with_traces: bool) -> dict[str, Any]:
    cards = [_bridge.snapshot(card, with_traces) for card in range(device_count())]
    segments = [segment for of_card, _ in cards for segment in of_card]
    segments.sort(key=lambda segment: (segment["device"], segment["address"]))
    return {"segments": segments, "device_traces": [trace for _, trace in cards]}


def _snapshot(device: DeviceLike = None, augment_with_fx_traces: bool = False) -> dict[str, Any]:
    """The segments and traces of all cards, as on CUDA. A ``stream`` is a ``stream_id``."""
    if augment_with_fx_traces:
        raise NotImplementedError("A snapshot's frames cannot be mapped back from FX graphs.")
    return _take(with_traces=True)


def _dump_snapshot(
    filename: str | os.PathLike[str] = "dump_snapshot.pickle", augment_with_fx_traces: bool = False
) -> None:
    snapshot = _snapshot(augment_with_fx_traces=augment_with_fx_traces)
    with open(filename, "wb") as file:
        pickle.dump(snapshot, file)


def memory_snapshot(
    mempool_id: tuple[int, int] | None = None, include_traces: bool = True
) -> list[dict[str, Any]]:
    """The segments of all pools, or of one. The result never holds traces."""
    segments = _take(with_traces=False)["segments"]
    return [each for each in segments if mempool_id in (None, (0, 0), each["segment_pool_id"])]


def attach_out_of_memory_observer(observer: Callable[[int, int, int, int], object]) -> None:
    """Call ``observer(card, requested, allowed, free)`` before each OutOfMemoryError is raised."""
    _bridge.observe_out_of_memory(observer)
