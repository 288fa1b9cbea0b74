"""Reductions and scans, over whole dimensions or consecutive segments of one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import (
    EVERY,
    FLOATS,
    INEXACT,
    INTEGERS,
    ORDERED,
    dims_of,
    positions,
    require,
    resized,
    scan,
    wide,
)
from devicehub.decompositions.machinery.table import decomposes, in_float32

Dims = int | list[int] | None


def _count(x: Tensor, dims: list[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def _accumulator(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """``x`` in the dtype of its sum or product."""
    inexact = x.is_floating_point() or x.is_complex()
    require(dtype != torch.bool and (x.dtype in INEXACT or not inexact))
    return x.to(dtype or (x.dtype if inexact else torch.int64))


@decomposes("mean.dim")
def mean(x: Tensor, dims: Dims, keepdim: bool, *, dtype: torch.dtype | None) -> Tensor:
    dims = dims_of(x, dims)
    dtype = dtype or x.dtype
    working = torch.promote_types(dtype, torch.float32)
    return (x.sum(dims, keepdim, dtype=working) / _count(x, dims)).to(dtype)


@decomposes("count_nonzero.dim_IntList", dtypes=EVERY)
def count_nonzero(x: Tensor, dims: list[int]) -> Tensor:
    return (x != 0).sum(dims)


@decomposes("trace", dtypes=INEXACT | INTEGERS)
def trace(x: Tensor) -> Tensor:
    require(x.dim() == 2)
    return x.diagonal().sum()


@decomposes("prod", "prod.dim_int")
def prod(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any) -> Tensor:
    x = x.bool() if dtype == torch.bool else _accumulator(x, dtype)
    if dim is None or x.dim() == 0:
        x, dim, keepdim = x.reshape(-1), 0, False
    factors = wide(x).movedim(dim, 0)
    if len(factors) == 0:
        factors = factors.new_ones((1, *factors.shape[1:]))
    while len(factors) > 1:
        half = len(factors) // 2
        products = factors[:half] * factors[-half:]
        factors = torch.cat([products, factors[half:-half]]) if len(factors) % 2 else products
    return (factors.movedim(0, dim) if keepdim else factors[0]).to(x.dtype)


@decomposes("any", "any.dim", "any.dims")
def any_true(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    truth = x.bool()
    if dims == []:
        return truth
    dims = dims_of(x, dims)
    return truth.amax(dims, keepdim) if x.numel() else truth.sum(dims, keepdim).bool()


@decomposes("all", "all.dim", "all.dims")
def all_true(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return ~any_true(x.logical_not(), dims, keepdim)


@decomposes("amin", dtypes=ORDERED)
def amin(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    reverse = torch.neg if x.is_floating_point() else torch.bitwise_not
    return reverse(reverse(x).amax(dims, keepdim))


decomposes("max")(torch.amax)
decomposes("min")(torch.amin)


def _extreme(name: str, reduce: Callable[..., Tensor]) -> None:
    @decomposes(f"{name}.dim", dtypes=ORDERED)
    def with_first_index(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
        if x.dim() == 0:
            return x, x.new_zeros((), dtype=torch.int64)
        value = reduce(x, dim, True)
        found = (x == value) | x.isnan()
        index = positions(x, dim).where(found, x.shape[dim]).amin(dim, keepdim)
        return value if keepdim else value.squeeze(dim), index

    @decomposes(f"arg{name}", dtypes=FLOATS | INTEGERS)
    def first_index(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        if dim is None:
            return with_first_index(x.reshape(-1), 0, False)[1].view([1] * (x.dim() * keepdim))
        return with_first_index(x, dim, keepdim)[1]


_extreme("max", torch.amax)
_extreme("min", torch.amin)


@decomposes("var_mean.correction", dtypes=INEXACT)
def var_mean(x: Tensor, dims: Dims, *, correction: Any, keepdim: bool) -> tuple[Tensor, Tensor]:
    dims, x = dims_of(x, dims), wide(x)
    center = x.mean(dims, True)
    deviation = (x - center).abs() if x.is_complex() else x - center
    count = _count(x, dims)
    freedom = max(count - (1 if correction is None else correction), 0) if count else 0
    variance = (deviation * deviation).sum(dims, keepdim) / freedom
    return variance, center.view(variance.shape)


@decomposes("var.correction", dtypes=INEXACT)
def var(x: Tensor, dims: Dims, **options: Any) -> Tensor:
    return var_mean(x, dims, **options)[0]


@decomposes("linalg_vector_norm", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype")
def norm(x: Tensor, order: Any, dims: Dims, keepdim: bool, *, dtype: Any = None) -> Tensor:
    dims, size = dims_of(x, dims), wide(x.to(dtype or x.dtype)).abs()
    order = 2 if order is None else order
    if order == 0:
        return (size != 0).sum(dims, keepdim, dtype=size.dtype)
    if math.isinf(order):
        return size.amax(dims, keepdim) if order > 0 else size.amin(dims, keepdim)
    if _count(x, dims) == 1:
        return size.sum(dims, keepdim)
    return size.pow(order).sum(dims, keepdim).pow(1 / order)


@decomposes("cumsum")
def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None) -> Tensor:
    return scan(lambda a, b: [a + b], dim, wide(_accumulator(x, dtype)))[0]


@decomposes("cumprod")
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None) -> Tensor:
    return scan(lambda a, b: [a * b], dim, wide(_accumulator(x, dtype)))[0]


@decomposes("_logcumsumexp", dtypes=FLOATS)
@in_float32
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    require(-max(x.dim(), 1) <= dim < max(x.dim(), 1))
    return scan(lambda a, b: [a.logaddexp(b)], dim, x)[0]


def _running_extreme(name: str, wins: Callable[[Tensor, Tensor], Tensor]) -> None:
    def combine(best: Tensor, where: Tensor, value: Tensor, index: Tensor) -> list[Tensor]:
        replaces = wins(value, best) | value.isnan()
        return [value.where(replaces, best), index.where(replaces, where)]

    @decomposes(name, dtypes=ORDERED)
    def running(x: Tensor, values: Tensor, indices: Tensor, dim: int) -> None:
        best, where = scan(combine, dim, x, positions(x, dim).expand_as(x))
        values.copy_(best)
        indices.copy_(where)


_running_extreme("_cummax_helper", torch.ge)
_running_extreme("_cummin_helper", torch.le)


def _segment_of_each(data: Tensor, axis: int, options: dict[str, Any]) -> tuple[Tensor, int]:
    """Each element's segment, and how many there are. One more holds the elements left over."""
    lengths, offsets = options["lengths"], options["offsets"]
    bounds = offsets if offsets is not None else lengths
    require(bounds is not None and bounds.dim() == axis + 1)
    require(bounds.shape[:-1] == data.shape[:axis] and not bounds.is_floating_point())
    if offsets is None:
        if not options.get("unsafe", True):
            require((lengths >= 0).all() & (lengths.sum(-1) == data.shape[axis]).all())
        offsets = torch.constant_pad_nd(lengths.cumsum(-1), (1, 0))
    count = offsets.shape[-1] - 1
    places = torch.arange(data.shape[axis], device=data.device).expand(data.shape[: axis + 1])
    segments = torch.searchsorted(offsets.long().contiguous(), places.contiguous(), right=True) - 1
    segments = segments.where(segments >= 0, count)
    return segments.view(segments.shape + (1,) * (data.dim() - axis - 1)).expand_as(data), count


@decomposes("segment_reduce", dtypes=FLOATS)
def segment_reduce(data: Tensor, reduce: str, *, axis: int, initial: Any, **options: Any) -> Tensor:
    neutral = {"sum": 0.0, "mean": 0.0, "prod": 1.0, "max": -math.inf, "min": math.inf}
    require(reduce in neutral and options["indices"] is None)
    require(-data.dim() <= axis < data.dim())
    axis %= data.dim()
    segments, count = _segment_of_each(data, axis, options)
    values, start = wide(data), neutral[reduce] if initial is None else initial
    result = values.new_full(resized(data.shape, axis, count + 1), start)
    kind = {"mean": "sum", "max": "amax", "min": "amin"}.get(reduce, reduce)
    result = result.scatter_reduce(axis, segments, values, kind)
    if reduce == "mean":
        sizes = torch.zeros_like(result).scatter_add(axis, segments, torch.ones_like(values))
        result = result / (sizes if initial is None else sizes.clamp_min(1))
    return result.narrow(axis, 0, count).to(data.dtype)


@decomposes("_segment_reduce_backward", dtypes=FLOATS)
@in_float32
def segment_reduce_backward(
    grad: Tensor,
    result: Tensor,
    data: Tensor,
    reduce: str,
    *,
    axis: int,
    initial: Any,
    **options: Any,
) -> Tensor:
    axis %= data.dim()
    segments, count = _segment_of_each(data, axis, options)
    spare = grad.new_zeros(resized(grad.shape, axis, count + 1))

    def of_own_segment(values: Tensor) -> Tensor:
        return spare.slice_scatter(values, axis, 0, count).gather(axis, segments)

    def in_own_segment(chosen: Tensor) -> Tensor:
        return spare.scatter_add(axis, segments, chosen.to(spare.dtype)).gather(axis, segments)

    grad = of_own_segment(grad)
    if reduce == "sum":
        return grad
    if reduce == "mean":
        return grad / in_own_segment(torch.ones_like(data))
    if reduce == "prod":
        require(((data != 0) & ~data.isnan()).all())
        return (grad * of_own_segment(result) / data).masked_fill(segments == count, 0)
    # The CPU shares out only positive gradients among tied winners.
    wins = (data == of_own_segment(result)) | data.isnan()
    return grad.where(grad <= 0, grad / in_own_segment(wins)).where(wins, 0.0)
