"""A call's tensors as plain data, from which they can be made again on any device.

Tensors are taken apart into memories and views of them, which keeps strides, offsets and aliasing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from devicehub._core import activation
from devicehub._torch import private
from devicehub._torch.private import pytree
from devicehub.verdict.tensors import extent, identical, is_plain, tensors_in

#: Elements kept on each side of a small view of a large storage. A power of two keeps alignment.
MARGIN = 4096


@dataclass(frozen=True)
class Memory:
    """A stretch of a storage as a contiguous tensor, or a whole tensor that has no strides.

    ``packing`` is the plugin's format and the shape that it packed. ``recipe`` is an expression
    that makes the data, where there is one.
    """

    data: torch.Tensor
    on_host: bool = False
    packing: tuple[int, tuple[int, ...]] | None = None
    recipe: str | None = None


@dataclass(frozen=True)
class View:
    """A tensor argument, by its place in one of the memories."""

    memory: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    offset: int = 0
    conjugate: bool = False
    negative: bool = False

    def of(self, buffers: Sequence[torch.Tensor]) -> torch.Tensor:
        if self.strides is None:
            return buffers[self.memory]
        tensor = buffers[self.memory].as_strided(self.shape, self.strides, self.offset)
        return _with_flags(tensor, self.conjugate, self.negative)

    @property
    def contiguous(self) -> bool:
        step = 1
        for size, stride in zip(self.shape[::-1], (self.strides or ())[::-1], strict=False):
            if size > 1 and stride != step:
                return False
            step *= size
        return True


def _with_flags(tensor: torch.Tensor, conjugate: bool, negative: bool) -> torch.Tensor:
    private.set_conj(tensor, conjugate)
    private.set_neg(tensor, negative)
    return tensor


def take_apart(
    tensors: Iterable[torch.Tensor], whole: bool = True
) -> tuple[list[Memory], dict[int, View]]:
    """The memories, where they lie, and each tensor's view by ``id``.

    Unless ``whole``, a memory leaves out what is far from all of its tensors.
    """
    groups: dict[object, list[torch.Tensor]] = {}
    for t in tensors:
        groups.setdefault((t.untyped_storage(), t.dtype) if is_plain(t) else id(t), []).append(t)
    memories: list[Memory] = []
    views: dict[int, View] = {}
    for position, group in enumerate(groups.values()):
        first = group[0]
        if not is_plain(first):
            views[id(first)] = View(position, () if first.is_nested else tuple(first.shape), None)
            memories.append(Memory(first))
            continue
        packing = _packing(first)
        start, stop = (0, torch.Size(packing[1]).numel()) if packing else _stretch(group, whole)
        for t in group:
            place = tuple(t.shape), t.stride(), int(t.storage_offset()) - start if t.numel() else 0
            views[id(t)] = View(position, *place, t.is_conj(), t.is_neg())
        data = first.detach()
        if data.numel() != stop - start or not data.is_contiguous():
            data = data.as_strided((stop - start,), (1,), start)
        memories.append(Memory(_with_flags(data, False, False), packing=packing))
    return memories, views


def _packing(tensor: torch.Tensor) -> tuple[int, tuple[int, ...]] | None:
    plugin = activation.active()
    if not (plugin and plugin.formats and plugin.name == tensor.device.type):
        return None
    from devicehub import formats

    packing = formats.packing(tensor)
    # A view in another dtype, as torch.save makes of a storage, sees base-format bytes.
    fits = packing and packing.dtype == tensor.dtype
    return (packing.format, tuple(packing.shape)) if packing and fits else None


def _stretch(tensors: list[torch.Tensor], whole: bool) -> tuple[int, int]:
    first, stop = tensors[0], max(map(extent, tensors))
    if stop == 0:
        return 0, 0
    limit = first.untyped_storage().nbytes() // first.element_size()
    if not first.is_cpu:
        # Another package's device may count padding that is no element of any tensor.
        bases = [b for b in map(private.base, tensors) if b is not None and b.dtype == first.dtype]
        limit = min(limit, max([stop, *map(extent, bases)]))
    if whole:
        return 0, limit
    start = min(int(t.storage_offset()) for t in tensors if t.numel())
    return max(start // MARGIN - 1, 0) * MARGIN, min(stop + MARGIN, limit)


def mirror(
    tree: Any,
    device: torch.device | str = "cpu",
    retype: Callable[[torch.dtype], torch.dtype] = lambda dtype: dtype,
) -> Any:
    """Copy every tensor in nested lists, tuples and dicts, with its strides, offset and aliasing.

    The copies are leaves, and require gradients where the originals do. ``retype`` changes their
    dtypes, and any dtypes among the values.
    """
    tensors = tensors_in(tree)
    memories, views = take_apart(tensors)
    buffers = [m.data.detach().to(device, retype(m.data.dtype), copy=True) for m in memories]
    twins = {id(t): views[id(t)].of(buffers) for t in tensors}
    twins |= {id(t): twins[id(t)].detach().requires_grad_() for t in tensors if t.requires_grad}
    return pytree.tree_map(
        lambda leaf: retype(leaf) if isinstance(leaf, torch.dtype) else twins.get(id(leaf), leaf),
        tree,
    )


def stray_writes(before: torch.Tensor, after: torch.Tensor, views: Iterable[View]) -> int:
    """How many elements of one memory have changed, though they lie in none of the views."""
    before, after = before.reshape(-1), after.reshape(-1)
    if identical(before, after):
        return 0
    # As bytes, since NaN differs from itself and torch cannot compare every dtype.
    changed = (before.view(torch.uint8) != after.view(torch.uint8)).view(len(before), -1).any(1)
    for view in views:
        changed.as_strided(view.shape, view.strides or (), view.offset).fill_(False)
    return int(changed.sum())
