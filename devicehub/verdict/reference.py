"""The reference against which devices are judged, and faithful copies of a call's arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from devicehub import registry
from devicehub.plugin import ActivationError

Reference = Callable[[Any, tuple[Any, ...], Mapping[str, Any]], Any]

#: Elements kept on each side of a small view of a large storage. A power of two keeps alignment.
MARGIN = 4096


@functools.cache
def find_reference() -> Reference:
    """The ``devicehub_reference`` of the first installed plugin that has one."""
    broken = []
    for name in registry.installed():
        try:
            reference: Reference | None = registry.load(name).devicehub_reference()
        except ActivationError as error:
            broken.append(f" {error}")
            continue
        if reference is not None:
            return reference
    raise ActivationError("No installed plugin has the hook devicehub_reference." + "".join(broken))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether sizes, strides and an offset into one storage describe the tensor."""
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def extent(tensor: torch.Tensor) -> int:
    """One past the last element of its storage that the tensor reaches."""
    if tensor.numel() == 0:
        return 0
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + reach + 1


def with_flags(tensor: torch.Tensor, conjugate: bool, negative: bool) -> torch.Tensor:
    torch._C._set_conj(tensor, conjugate)
    torch._C._set_neg(tensor, negative)
    return tensor


@dataclass
class Window:
    """A stretch of one storage, and the tensors that lie in it."""

    tensors: list[torch.Tensor]
    start: int
    stop: int

    @classmethod
    def around(cls, tensors: list[torch.Tensor], whole: bool) -> Window:
        first = tensors[0]
        stop = max(map(extent, tensors))
        if stop == 0:
            return cls(tensors, 0, 0)
        # A storage in a device's own format has padding that is no element of any tensor.
        limit = first.untyped_storage().nbytes() // first.element_size()
        if not first.is_cpu:
            bases = [t._base for t in tensors if t._base is not None and t._base.dtype == t.dtype]
            limit = min(limit, max([stop, *map(extent, bases)]))
        if whole:
            return cls(tensors, 0, limit)
        start = min(int(t.storage_offset()) for t in tensors if t.numel())
        return cls(tensors, max(start // MARGIN - 1, 0) * MARGIN, min(stop + MARGIN, limit))

    def flat(self) -> torch.Tensor:
        """The stretch as a contiguous tensor, of any shape, on the storage itself."""
        first, size = self.tensors[0].detach(), self.stop - self.start
        if first.numel() != size or not first.is_contiguous():
            first = first.as_strided((size,), (1,), self.start)
        return with_flags(first, False, False)

    def views(self, buffer: torch.Tensor) -> dict[int, torch.Tensor]:
        """By ``id``, each tensor's twin in a copy of the stretch."""
        twins = {}
        for tensor in self.tensors:
            offset = int(tensor.storage_offset()) - self.start if tensor.numel() else 0
            twin = buffer.as_strided(tensor.shape, tensor.stride(), offset)
            twins[id(tensor)] = with_flags(twin, tensor.is_conj(), tensor.is_neg())
        return twins


def windows(tensors: Iterable[torch.Tensor], whole: bool) -> list[Window]:
    """Group plain tensors by storage and dtype. Unless ``whole``, leave out distant elements."""
    groups: dict[tuple[int, torch.dtype], list[torch.Tensor]] = {}
    for tensor in filter(is_plain, tensors):
        groups.setdefault((tensor.untyped_storage()._cdata, tensor.dtype), []).append(tensor)
    return [Window.around(group, whole) for group in groups.values()]


def mirror(
    tree: Any,
    device: torch.device | str = "cpu",
    retype: Callable[[torch.dtype], torch.dtype] = lambda dtype: dtype,
) -> Any:
    """Copy every tensor in nested lists, tuples and dicts, with its strides, offset and aliasing.

    The copies are leaves, and require gradients where the originals do.
    """
    tensors = tensors_in(tree)
    twins: dict[int, torch.Tensor] = {}
    for window in windows(tensors, whole=True):
        flat = window.flat()
        twins |= window.views(flat.to(device, retype(flat.dtype), copy=True))
    for tensor in tensors:
        if id(tensor) not in twins:
            twins[id(tensor)] = tensor.detach().to(device, retype(tensor.dtype), copy=True)
        if tensor.requires_grad and not twins[id(tensor)].requires_grad:
            twins[id(tensor)] = twins[id(tensor)].detach().requires_grad_()
    return pytree.tree_map_only(torch.Tensor, lambda tensor: twins[id(tensor)], tree)
