"""Reading and writing a view of a flat buffer, in any dtype and at any offset."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from devicehub._torch.compiling.values import Values, aten, position_dtype


class View(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def span(self) -> int:
        """The elements from its first to its last. It fills them if it can be written."""
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def in_bytes(self) -> View:
        size = self.dtype.itemsize
        return View(torch.uint8, (*self.shape, size), (*(each * size for each in self.strides), 1))


def contiguous(dtype: torch.dtype, shape: tuple[int, ...]) -> View:
    return View(dtype, shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))))


def dtype_of(node: Node) -> torch.dtype:
    return node.meta["val"].dtype


def _reshape(values: Values, x: Node, shape: Sequence[int] | None = None) -> Node:
    flat = [x.meta["val"].numel()]
    return values.apply(x, aten.view.default, flat if shape is None else list(shape))


def _reinterpret(values: Values, x: Node, dtype: torch.dtype) -> Node:
    """The same bytes, flat, as another dtype. A bool is a byte that is 0 or 1."""
    flat, given = _reshape(values, x), dtype_of(x)
    if given == dtype:
        return flat
    if given == torch.bool:
        return _reinterpret(values, values.cast(flat, torch.uint8), dtype)
    if dtype == torch.bool:
        return values.cast(_reinterpret(values, flat, torch.uint8), dtype)
    length = flat.meta["val"].nbytes // dtype.itemsize
    return values.add(aten.view.dtype, [length], dtype, flat, dtype)


def _storage(values: Values, flat: Node) -> Tensor:
    """A tensor without memory that holds the buffer, so that it can be viewed."""
    whole = torch.empty(flat.meta["val"].shape, dtype=dtype_of(flat), device="meta")
    values.write(whole, flat)
    return whole


def _positions(values: Values, flat: Node, view: View, offset: Node) -> Node:
    span, dtype = view.span, position_dtype(flat.meta["val"].numel())
    steps = values.add(aten.arange.start_step, [span], dtype, 0, span, 1, dtype=dtype)
    index = _reshape(values, read(values, steps, view._replace(dtype=dtype), 0))
    start = values.full([], offset, dtype)
    return values.add(aten.add.Tensor, [view.numel], dtype, index, start, alpha=1)


def _is_aligned(flat: Node, view: View, offset: int) -> bool:
    return not (flat.meta["val"].nbytes | offset) % view.dtype.itemsize


def read(values: Values, flat: Node, view: View, offset: int | Node) -> Node:
    """An offset counts bytes, unless it is an input: that counts elements of the buffer's dtype."""
    if isinstance(offset, Node):
        arguments = flat, 0, _positions(values, flat, view, offset)
        x = values.add(aten.gather.default, [view.numel], view.dtype, *arguments, sparse_grad=False)
    elif _is_aligned(flat, view, offset):
        whole = _storage(values, _reinterpret(values, flat, view.dtype))
        return values.read(whole.as_strided(view.shape, view.strides, offset // whole.itemsize))
    else:
        x = _reinterpret(values, read(values, flat, view.in_bytes(), offset), view.dtype)
    return _reshape(values, x, view.shape)


def write(values: Values, flat: Node, view: View, offset: int | Node, x: Node) -> Node:
    """The buffer with ``x`` in the view's place."""
    if isinstance(offset, Node):
        flat = _reinterpret(values, flat, view.dtype)  # another result may have made it bytes
        arguments = flat, 0, _positions(values, flat, view, offset), _reshape(values, x)
        return values.add(aten.scatter.src, flat.meta["val"].shape, view.dtype, *arguments)
    if dtype_of(flat) != view.dtype or not _is_aligned(flat, view, offset):
        # A storage of several dtypes is kept as bytes, since a float may lose the bits of a NaN.
        view, flat = view.in_bytes(), _reinterpret(values, flat, torch.uint8)
        x = _reshape(values, _reinterpret(values, x, torch.uint8), view.shape)
    whole = _storage(values, flat)
    values.write(whole.as_strided(view.shape, view.strides, offset // whole.itemsize), x)
    return values.read(whole)
