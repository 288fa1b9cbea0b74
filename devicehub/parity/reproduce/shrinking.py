"""Makes a call smaller and plainer, for as long as it keeps failing."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from devicehub.parity.calls.call import Call, convert, unobserved
from devicehub.parity.calls.check import Finding, require_valid
from devicehub.verdict import traits
from devicehub.verdict.snapshot import Memory, View
from devicehub.verdict.tensors import extent, is_plain

SECONDS = 20
#: More values than this are not worth reading.
READABLE = 64
#: Arguments that repeat a tensor's sizes.
SIZES = re.compile(r"\w*(size|sizes|shape)|num_weights|N|C|groups")


def shrink(call: Call, fails: Callable[[Call], Finding | None]) -> tuple[Call, Finding] | None:
    """The simplest failing call found in time; None if the call does not fail on its own."""
    smallest = _descend(call, fails, lambda same: same)
    if smallest and any(m.data.numel() > READABLE and not m.recipe for m in smallest[0].memories):
        # A larger call on random numbers makes a shorter script than a small one on its own data.
        return _descend(call, fails, on_random_numbers) or smallest
    return smallest


def on_random_numbers(call: Call) -> Call:
    def stand_in(position: int, memory: Memory) -> Memory:
        data = memory.data
        many = is_plain(data) and data.is_floating_point() and data.numel() > READABLE
        return next(_stand_ins(memory, position)) if many and not memory.recipe else memory

    with unobserved():
        return replace(call, memories=list(itertools.starmap(stand_in, enumerate(call.memories))))


def _descend(
    call: Call, fails: Callable[[Call], Finding | None], dress: Callable[[Call], Call]
) -> tuple[Call, Finding] | None:
    call = dress(call)
    if (finding := fails(call)) is None:
        return None
    deadline = time.monotonic() + SECONDS
    smaller = (_halves, _halves_of_one_dimension)
    # A part in which the fault hardly shows would make a poor example.
    evident = min(finding.verdict.error, 1.0) / 4 if finding.verdict.kind == "value" else 0.0
    for simplify in (_portable, _one_of_each_list, *smaller, _plainer_layouts, _plainer_values):
        candidates = map(dress, simplify(call))
        while time.monotonic() < deadline:
            with unobserved():
                candidate = next(candidates, None)
            if candidate is None:
                break
            found = fails(candidate)
            clear = found and (simplify not in smaller or found.verdict.error >= evident)
            if found and clear and fails(_followed_by_zeros(candidate)):
                call, finding, candidates = candidate, found, map(dress, simplify(candidate))
    return call, finding


def _followed_by_zeros(call: Call) -> Call:
    """A kernel that reads past the end may fail only by what this process left there."""

    def pad(memory: Memory) -> Memory:
        if memory.packing or not is_plain(memory.data):
            return memory
        return replace(memory, data=torch.cat([memory.data, memory.data.new_zeros(READABLE)]))

    with unobserved():
        return replace(call, memories=list(map(pad, call.memories)))


def crop(call: Call, size: int) -> Call | None:
    """A valid part of the call that takes at most ``size`` bytes, if one can be found."""
    if call.size > size and _list_length(call) > 1:
        call = _element(call, 0)
    if call.size > size:
        call = _laid_out(call)
    stuck: set[int] = set()
    while call.size > size:
        length = next((n for n in _lengths(call) if n not in stuck), None)
        if length is None:
            return None
        shorter = max(length * size // call.size, length // 8, 1)
        candidate = _laid_out(_cut(call, length, 0, shorter), like=call)
        try:
            require_valid(candidate)
            call = candidate
        except Exception:
            stuck.add(length)
    return call


def _portable(call: Call) -> Iterator[Call]:
    if call.operator.portable and not call.portable and not call.operator.has_kernel("CPU"):
        yield replace(call, portable=True)


def _list_length(call: Call) -> int:
    parallel = call.operator.name in traits.OVER_LISTS
    return len(call.args[0]) if parallel and isinstance(call.args[0], list) else 0


def _element(call: Call, position: int) -> Call:
    length = _list_length(call)
    args = [[a[position]] if isinstance(a, list) and len(a) == length else a for a in call.args]
    return _without_unused_memory(replace(call, args=args))


def _one_of_each_list(call: Call) -> Iterator[Call]:
    if _list_length(call) > 1:
        sizes = [torch.Size(view.shape).numel() for view in call.args[0]]
        for position in sorted(range(len(sizes)), key=sizes.__getitem__):
            yield _element(call, position)


def _lengths(call: Call) -> list[int]:
    """The sizes that may be cut, longest first."""
    views = [view for _, view in call.views]
    if call.operator.name in traits.TRUSTS_INDICES or any(view.strides is None for view in views):
        return []
    lengths = {size for view in views for size in view.shape if size > 1}
    if call.operator.name in traits.POOL_BACKWARD:
        lengths -= {size for view in views for size in view.shape[min(2, len(view.shape) - 2) :]}
    return sorted(lengths, reverse=True)


def _halves(call: Call) -> Iterator[Call]:
    for length in _lengths(call):
        half = (length + 1) // 2
        parts = [(0, half), (length - half, half)]
        for start, kept in [(0, 2), *parts] if length > 4 else parts:
            cut = _cut(call, length, start, kept)
            yield _laid_out(cut, like=call)
            if len({view for _, view in call.views}) > len(call.memories):
                yield cut  # The fault may need the aliasing that a new layout loses.


def _halves_of_one_dimension(call: Call) -> Iterator[Call]:
    """Equal lengths need not stay equal in an elementwise operator, or in a lone tensor."""
    views = {view for _, view in call.views}
    if _lengths(call) and (call.operator.pointwise or len(views) == 1):
        for dim, length in sorted({(-d, n) for v in views for d, n in enumerate(v.shape[::-1], 1)}):
            half = (length + 1) // 2
            for start in (0, length - half) if length > 1 else ():
                yield _laid_out(_cut(call, length, start, half, dim), like=call)


def _map_views(call: Call, change: Callable[[View], View], memories: list[Memory]) -> Call:
    def leaf(value: Any) -> Any:
        return change(value) if isinstance(value, View) else value

    args, kwargs = convert(call.args, leaf), convert(call.kwargs, leaf)
    return replace(call, args=args, kwargs=kwargs, memories=memories)


def _without_unused_memory(call: Call) -> Call:
    used = sorted({view.memory for _, view in call.views})
    memories = [call.memories[position] for position in used]
    return _map_views(call, lambda view: replace(view, memory=used.index(view.memory)), memories)


def _cut(call: Call, length: int, start: int, kept: int, only: int | None = None) -> Call:
    """Narrow every dimension of one length, or ``only`` one of them, counted from the end."""

    def narrow(view: View) -> View:
        shape, offset = list(view.shape), view.offset
        for dim, stride in enumerate(view.strides or (), -len(shape)):
            if shape[dim] == length and only in (None, dim):
                shape[dim], offset = kept, offset + start * stride
        return replace(view, shape=tuple(shape), offset=offset)

    def resize(name: str, value: Any) -> Any:
        if not SIZES.fullmatch(name) or name == "kernel_size":
            return value
        return convert(value, lambda n: kept if isinstance(n, int) and n == length else n)

    def reindex(memory: Memory) -> Memory:
        data = memory.data
        indexes = call.operator.name in traits.TAKES_INDICES
        integers = data.dtype in (torch.int32, torch.int64) and data.numel()
        if indexes and integers and kept <= data.max() < length:
            return replace(memory, data=torch.where(data < 0, data, data % kept))
        return memory

    args = list(map(resize, call.operator.parameters, call.args))
    kwargs = {name: resize(name, value) for name, value in call.kwargs.items()}
    resized = replace(call, args=args, kwargs=kwargs)
    return _map_views(resized, narrow, list(map(reindex, call.memories)))


def _laid_out(call: Call, like: Call | None = None, plain: View | None = None) -> Call:
    """Give each tensor a small memory of its own, with the traits that it has in ``like``.

    The traits are the order of strides, broadcasting, gaps, an offset, and memory after the end.
    ``plain`` loses them all.
    """
    models = {v: m for (_, v), (_, m) in zip(call.views, (like or call).views, strict=True)}
    buffers = [memory.data for memory in call.memories]
    memories: list[Memory] = []
    moved: dict[View, View] = {}
    for view, model in models.items():
        memory = call.memories[view.memory]
        if view.strides is None:
            moved[view] = replace(view, memory=len(memories))
            memories.append(memory)
            continue
        values = view.of(buffers)
        if view == plain:
            new, tail = View(0, view.shape, torch.empty(view.shape, device="meta").stride()), 0
        else:
            new = replace(view, memory=0, strides=_strides(view, model))
            new = replace(new, offset=model.offset and (model.offset % 8 or 8))
            tail = min(memory.data.numel() - extent(model.of(buffers)), 8) if values.numel() else 0
        steps = zip(new.shape, new.strides or (), strict=True)
        size = new.offset + sum(max(n - 1, 0) * step for n, step in steps) + 1 + tail
        data = torch.full((size,), 7 if memory.data.is_floating_point() else 0).to(values.dtype)
        distinct = tuple(slice(None if step else 1) for step in new.strides or ())
        new.of([data])[distinct].copy_(values[distinct])
        whole = memory.packing and view != plain and new.contiguous and size == values.numel()
        packing = (memory.packing[0], new.shape) if whole and memory.packing else None
        moved[view] = replace(new, memory=len(memories))
        memories.append(Memory(data, memory.on_host, packing))
    return _map_views(call, moved.__getitem__, memories)


def _strides(view: View, model: View) -> tuple[int, ...]:
    old = model.strides or ()
    order = sorted(range(len(old)), key=lambda dim: (old[dim], -dim))
    strides, step, model_step = [0] * len(order), 1, 1
    for dim in order:
        if old[dim] == 0:
            continue
        if old[dim] > model_step and model.shape[dim] > 1:
            step += 1
        strides[dim] = step
        if model.shape[dim] > 1:
            step *= max(view.shape[dim], 1)
            model_step = old[dim] * model.shape[dim]
    return tuple(strides)


def _plainer_layouts(call: Call) -> Iterator[Call]:
    for _, view in call.views:
        memory = call.memories[view.memory]
        spare = memory.data.numel() > max(torch.Size(view.shape).numel(), 1)
        if view.strides is not None and (spare or memory.packing or not view.contiguous):
            yield _laid_out(call, plain=view)
    if (tight := _laid_out(call)).size < call.size:
        yield tight


def _plainer_values(call: Call) -> Iterator[Call]:
    for position, memory in enumerate(call.memories):
        data = memory.data
        trusted = call.operator.name in traits.TRUSTS_INDICES and not data.is_floating_point()
        if memory.recipe or trusted or not is_plain(data):
            continue
        for plainer in _stand_ins(memory, position):
            if plainer.recipe or not torch.equal(*(t.nan_to_num() for t in (plainer.data, data))):
                memories = [*call.memories[:position], plainer, *call.memories[position + 1 :]]
                yield replace(call, memories=memories)


def _stand_ins(memory: Memory, seed: int) -> Iterator[Memory]:
    data, count = memory.data, memory.data.numel()
    if count <= READABLE:
        if data.is_floating_point():
            rounded = [float(f"{value:.2g}") for value in data.tolist()]
            yield replace(memory, data=torch.tensor(rounded, dtype=data.dtype))
    elif data.is_floating_point() or data.is_complex():
        for draw in (torch.randn, torch.rand):
            values = draw(count, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
            values = values.to(data.dtype)
            generator = f"torch.Generator().manual_seed({seed})"
            recipe = f"torch.{draw.__name__}({count}, generator={generator})"
            cast = "" if data.dtype == torch.float32 else f".to({data.dtype})"
            yield replace(memory, data=values, recipe=recipe + cast)
    elif (bound := int(data.max()) + 1) > 0:
        recipe = f"(torch.arange({count}) % {bound}).to({data.dtype})"
        yield replace(memory, data=(torch.arange(count) % bound).to(data.dtype), recipe=recipe)
