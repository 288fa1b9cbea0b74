"""Reading and writing by indices and masks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import (
    EVERY,
    ORDERED,
    REALS,
    along,
    positions,
    require,
    resized,
    scan,
)
from devicehub.decompositions.machinery.table import decomposes, in_float32

_MASKS = (torch.bool, torch.uint8)
_COMBINERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "prod": torch.mul,
    "amax": torch.maximum,
    "amin": torch.minimum,
}


def _wrapped(index: Tensor, size: int) -> Tensor:
    """Negative indices count from the end. One that is out of range stays so."""
    index = index.long()
    return torch.where(index < 0, index + size, index)


def _spread(index: Tensor, dim: int, shape: Sequence[int]) -> Tensor:
    """A list of slices as the index of each element in them, for gather and scatter."""
    if not shape:
        return index.long().reshape(())
    return along(index.long(), dim, len(shape)).expand(resized(shape, dim, index.numel()))


@decomposes("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.gather(dim, _spread(index, dim, x.shape))


@decomposes("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.reshape(-1).gather(0, _wrapped(index, x.numel()).reshape(-1)).view(index.shape)


@decomposes("put_")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    write = torch.scatter_add if accumulate else torch.scatter
    flat = write(x.reshape(-1), 0, _wrapped(index, x.numel()).reshape(-1), source.reshape(-1))
    return x.copy_(flat.view(x.shape))


@decomposes("index_add")
@in_float32
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any) -> Tensor:
    scaled = source if alpha == 1 else source * source.new_full((), alpha)
    return x.scatter_add(dim, _spread(index, dim, source.shape), scaled)


@decomposes("index_copy")
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x.scatter(dim, _spread(index, dim, source.shape), source)


@decomposes("index_fill_.int_Scalar", "index_fill_.int_Tensor")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    require(index.dtype == torch.int64 and index.dim() <= 1)
    slices = torch.atleast_1d(x)
    size = slices.shape[dim]
    is_alike = isinstance(value, Tensor) and (value.dtype, value.device) == (x.dtype, x.device)
    if is_alike and value.dim() == 0 and x.numel():
        places = _spread(_wrapped(index, size), dim, slices.shape)
        slices.scatter_(dim, places, value.clone().expand(places.shape))
        return x
    chosen = x.new_zeros(size, dtype=torch.int64).scatter(0, _wrapped(index, size).view(-1), 1)
    slices.masked_fill_(along(chosen.bool(), dim, slices.dim()), value)
    return x


@decomposes("scatter.value")
def scatter_number(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    return x.scatter(dim, index, x.new_full((), value).expand(index.shape))


@decomposes("scatter.reduce", "scatter.value_reduce")
def scatter_combining(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    if not isinstance(source, Tensor):
        source = x.new_full((), source).expand(index.shape)
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


def _counts(index: Tensor, dim: int, shape: Sequence[int]) -> Tensor:
    counts = index.new_zeros(shape, dtype=torch.int64)
    return counts.scatter_add(dim, index, counts.new_ones(()).expand(index.shape))


def _combine_by_index(
    combine: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    include_self: bool,
) -> Tensor:
    """It sorts, so needs no atomics. An index that moves whole rows is sorted only once."""

    def within_runs(value: Tensor, key: Tensor, later: Tensor, later_key: Tensor) -> list[Tensor]:
        return [torch.where(key == later_key, combine(value, later), later)]

    dim, size = dim % x.dim(), x.shape[dim]
    varies = [bool(stride) or axis == dim for axis, stride in enumerate(index.stride())]
    lines = index[tuple(slice(None if each else 1) for each in varies)].long()
    counts = _counts(lines, dim, resized(lines.shape, dim, size))
    keys, order = lines.sort(dim=dim, stable=True)
    running = scan(within_runs, dim, source.gather(dim, order.expand_as(index)), keys)[0]
    result = x.clone()
    reached = result[tuple(map(slice, resized(index.shape, dim, size)))]
    found = running.gather(dim, (counts.cumsum(dim) - 1).clamp_min(0).expand_as(reached))
    reached.copy_((combine(reached, found) if include_self else found).where(counts > 0, reached))
    return result


@decomposes("scatter_reduce.two", dtypes=EVERY)
@in_float32
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    if index.numel() == 0:
        return x
    require(x.numel() > 0)
    if reduce == "sum" and include_self:
        return x.scatter_add(dim, index, source)
    require(x.dtype in ORDERED or reduce not in ("amax", "amin"))
    require(x.dtype != torch.bool or reduce != "mean")
    shape = x.shape
    x, index, source = torch.atleast_1d(x, index, source)
    if combine := _COMBINERS.get(reduce):
        return _combine_by_index(combine, x, dim, index, source, include_self).view(shape)
    counts = _counts(index, dim, x.shape)
    result = (x if include_self else torch.zeros_like(x)).scatter_add(dim, index, source)
    if reduce == "mean":
        terms = (counts + include_self).clamp_min(1)
        result = result / terms if x.is_floating_point() or x.is_complex() else result // terms
    return torch.where(counts > 0, result, x).view(shape)


@decomposes("index_reduce", dtypes=REALS)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    index = _spread(index, dim, source.shape)
    return x.scatter_reduce(dim, index, source, reduce, include_self=include_self)


class _Rows(NamedTuple):
    """An advanced index, as rows of the tensor with its indexed dimensions merged in front."""

    order: list[int]  # the indexed dimensions, then the others
    indexed: int
    rows: Tensor
    place: int  # of the rows' dimensions in the result

    @classmethod
    def of(cls, x: Tensor, indices: Sequence[Tensor | None]) -> _Rows:
        by_dim: list[Tensor | None] = []
        for index in indices:
            if index is not None and index.dtype in _MASKS:
                require(index.dim() and index.shape == x.shape[len(by_dim) :][: index.dim()])
                by_dim += index.nonzero().unbind(1)
            else:
                require(index is None or index.dtype in (torch.int64, torch.int32))
                by_dim.append(index)
        given = {dim: index for dim, index in enumerate(by_dim) if index is not None}
        require(given and len(by_dim) <= x.dim())
        dims = list(given)
        first, *later = (_wrapped(given[dim].to(x.device), x.shape[dim]) for dim in dims)
        rows = first
        for dim, index in zip(dims[1:], later, strict=True):
            # An index beyond its own dimension must not land in the next row.
            valid = (index >= 0) & (index < x.shape[dim])
            rows = torch.where(valid, rows * x.shape[dim] + index, -1)
        require(rows.numel() == 0 or all(x.shape[dim] for dim in dims))
        adjacent = dims[-1] - dims[0] == len(dims) - 1
        order = dims + [dim for dim in range(x.dim()) if dim not in given]
        return cls(order, len(dims), rows, dims[0] if adjacent else 0)

    def table(self, x: Tensor) -> Tensor:
        return x.permute(self.order).flatten(0, self.indexed - 1)

    def to_result(self, selected: Tensor) -> Tensor:
        shaped = selected.view(self.rows.shape + selected.shape[1:])
        own = range(self.rows.dim())
        return shaped.movedim(tuple(own), tuple(self.place + dim for dim in own))


@decomposes("index.Tensor")
def index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    selection = _Rows.of(x, indices)
    return selection.to_result(selection.table(x).index_select(0, selection.rows.reshape(-1)))


@decomposes("_index_put_impl_")
def index_put(
    x: Tensor, indices: list[Tensor | None], values: Any, accumulate: bool, unsafe: bool
) -> Tensor:
    require(isinstance(values, Tensor) and values.dtype == x.dtype)
    mask = indices[0] if len(indices) == 1 else None
    is_mask = mask is not None and mask.dtype == torch.bool and mask.shape == x.shape
    if mask is not None and is_mask and values.dim() == 0 and not accumulate:
        return x.masked_fill_(mask.to(x.device), values)
    selection = _Rows.of(x, indices)
    table, rows = selection.table(x), selection.rows.reshape(-1)
    source = x.new_empty((len(rows), *table.shape[1:]))
    selection.to_result(source).copy_(values)
    (table.index_add_ if accumulate else table.index_copy_)(0, rows, source)
    if table.untyped_storage() is not x.untyped_storage():
        permuted = x.permute(selection.order)
        permuted.copy_(table.view(permuted.shape))
    return x


@decomposes("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    require(mask.dtype == torch.bool)
    if isinstance(value, Tensor):
        require(value.dim() == 0 and (x.is_complex() or not value.is_complex()))
        return torch.where(mask, value.to(x.device, x.dtype), x)
    return torch.where(mask, x.new_full((), value), x)


def _ranks(mask: Tensor) -> Tensor:
    """For each element of a flat mask, how many true ones come before it."""
    return mask.cumsum(0) - mask.long()


@decomposes("masked_scatter_")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    flat = mask.expand(x.shape).reshape(-1)
    require(int(flat.sum()) <= source.numel())
    if source.numel() == 0:
        return x
    values = source.reshape(-1).gather(0, _ranks(flat) * flat).view(x.shape)
    return x.copy_(torch.where(mask, values, x))


@decomposes("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    require(mask.dtype == torch.bool)
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1).index_select(0, mask.reshape(-1).nonzero().view(-1))


@decomposes("nonzero_static", dtypes=EVERY)
def nonzero_static(x: Tensor, *, size: int, fill_value: int) -> Tensor:
    require(size >= 0)
    if x.dim() == 0 or x.numel() == 0:
        return x.new_full((size, x.dim()), fill_value, dtype=torch.int64)
    mask = x.bool().reshape(-1)
    slots = _ranks(mask).where(mask, size).clamp_max(size)
    flat = slots.new_full((size + 1,), -1).scatter(0, slots, positions(mask, 0))[:size, None]
    steps = [math.prod(x.shape[dim + 1 :]) for dim in range(x.dim())]
    found = (flat // flat.new_tensor(steps)).fmod(flat.new_tensor(x.shape))
    return found.masked_fill(flat < 0, fill_value)


@decomposes("nonzero", dtypes=EVERY)
def nonzero(x: Tensor) -> Tensor:
    return nonzero_static(x, size=int(x.count_nonzero()), fill_value=0)


@decomposes("repeat_interleave.Tensor", dtypes={torch.int64, torch.int32})
def repeat_interleave(repeats: Tensor, *, output_size: int | None) -> Tensor:
    require(repeats.dim() == 1 and not (repeats < 0).any())
    total = int(repeats.sum())
    require(output_size in (None, total))
    ends = repeats.cumsum(0)
    marks = ends.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends))
    return marks[:total].cumsum(0).to(repeats.dtype)
