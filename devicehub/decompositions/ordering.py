"""Order statistics, searching and counting, mostly by way of a sort."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import (
    FLOATS,
    FULL_FLOATS,
    INTEGERS,
    ORDERED,
    REALS,
    aten,
    positions,
    require,
    resized,
    wide,
)
from devicehub.decompositions.machinery.table import decomposes

Pair = tuple[Tensor, Tensor]


@decomposes("topk", dtypes=REALS)
def topk(x: Tensor, count: int, dim: int, largest: bool, ordered: bool) -> Pair:
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    if x.dim() == 0:
        return values, indices
    return values.narrow(dim, 0, count), indices.narrow(dim, 0, count)


def _ranked(x: Tensor, dim: int, keepdim: bool, choose: Callable[[Tensor], Tensor]) -> Pair:
    """The element at the place that ``choose`` picks along the last dimension of the sorted."""
    if x.dim() == 0:
        return x, x.new_zeros((), dtype=torch.int64)
    values, indices = x.movedim(dim, -1).sort(stable=True)
    place = choose(values).expand(resized(values.shape, -1, 1))
    value, index = (each.gather(-1, place).movedim(-1, dim) for each in (values, indices))
    return (value, index) if keepdim else (value.squeeze(dim), index.squeeze(dim))


@decomposes("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> Pair:
    return _ranked(x, dim, keepdim, lambda _: x.new_full((), k - 1, dtype=torch.int64))


@decomposes("median.dim")
def median(x: Tensor, dim: int, keepdim: bool) -> Pair:
    def middle_or_first_nan(values: Tensor) -> Tensor:
        numbers, length = (values == values).sum(-1, True), values.shape[-1]
        return numbers.masked_fill(numbers == length, (length - 1) // 2)

    return _ranked(x, dim, keepdim, middle_or_first_nan)


@decomposes("nanmedian.dim")
def nanmedian(x: Tensor, dim: int, keepdim: bool) -> Pair:
    return _ranked(x, dim, keepdim, lambda v: ((v == v).sum(-1, True) - 1).clamp_min(0) // 2)


decomposes("median")(lambda x: median(x.reshape(-1), 0, False)[0])
decomposes("nanmedian")(lambda x: nanmedian(x.reshape(-1), 0, False)[0])


def _run_starts(values: Tensor) -> Tensor:
    """Where an element differs from the one before it in the last dimension."""
    return (values != values.roll(1, -1)) | (positions(values, -1) == 0)


@decomposes("mode", dtypes=ORDERED)
def mode(x: Tensor, dim: int, keepdim: bool) -> Pair:
    def end_of_longest_run(values: Tensor) -> Tensor:
        places = positions(values, -1)
        return (places - (places * _run_starts(values)).cummax(-1).values).argmax(-1, True)

    require(x.numel() > 0 and -max(x.dim(), 1) <= dim < max(x.dim(), 1))
    return _ranked(x, dim, keepdim, end_of_longest_run)


@decomposes("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    sequence: Tensor,
    values: Any,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A binary search for all values at once."""
    dtype = torch.result_type(sequence, values)
    require(dtype in REALS)
    values = torch.as_tensor(values, dtype=dtype, device=sequence.device)
    sequence = (sequence if sorter is None else sequence.gather(-1, sorter)).to(dtype)
    queries = values.reshape(-1) if sequence.dim() == 1 else values
    length = sequence.shape[-1]
    low, high = (queries.new_full(queries.shape, end, dtype=torch.int64) for end in (0, length))
    for _ in range(length.bit_length()):
        middle = (low + high) // 2
        probe = sequence.gather(-1, middle.clamp_max(length - 1))
        beyond = probe > queries if right or side == "right" else probe >= queries
        beyond |= low == high
        low, high = low.where(beyond, middle + 1), middle.where(beyond, high)
    return low.view(values.shape)


@decomposes("bucketize.Tensor", "bucketize.Scalar")
def bucketize(values: Any, boundaries: Tensor, **options: Any) -> Tensor:
    return searchsorted(boundaries, values, **options)


@decomposes("isin.Tensor_Tensor", "isin.Tensor_Scalar", "isin.Scalar_Tensor")
def isin(x: Any, candidates: Any, *, assume_unique: bool, invert: bool) -> Tensor:
    few = 16
    if not isinstance(candidates, Tensor):
        found = x == candidates
    elif not isinstance(x, Tensor):
        found = (candidates == x).any()
    elif candidates.numel() <= few:
        found = (x[..., None] == candidates.reshape(-1)).any(-1)
    else:
        dtype = torch.promote_types(x.dtype, candidates.dtype)
        x, known = x.to(dtype).contiguous(), candidates.reshape(-1).to(dtype).sort().values
        # NaN sorts last, where it would derail the search.
        ordered = known.masked_fill(known.isnan(), math.inf) if dtype in FLOATS else known
        found = known.take(torch.searchsorted(ordered, x).clamp_max(len(known) - 1)) == x
    return ~found if invert else found


def _runs(flat: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each run's value, each element's run, and each run's length."""
    starts = _run_starts(flat)
    first = starts.nonzero().view(-1)
    ends = torch.constant_pad_nd(first, (0, 1), len(flat))[1:]
    return flat.index_select(0, first), starts.cumsum(0) - 1, ends - first


def _if_wanted(wanted: bool, result: Tensor) -> Tensor:
    return result if wanted else result.new_empty(0)


@decomposes("unique_consecutive", dtypes=ORDERED)
def unique_consecutive(
    x: Tensor, inverse: bool, counts: bool, dim: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    require(dim is None or (dim in (0, -1) and x.dim() == 1))
    values, runs, lengths = _runs(x.reshape(-1))
    return values, _if_wanted(inverse, runs.view(x.shape)), _if_wanted(counts, lengths)


@decomposes("_unique2", dtypes=ORDERED)
def unique(x: Tensor, ordered: bool, inverse: bool, counts: bool) -> tuple[Tensor, Tensor, Tensor]:
    flat, order = x.reshape(-1).sort(stable=True)
    values, runs, lengths = _runs(flat)
    runs = runs.scatter(0, order, runs).view(x.shape)
    return values, _if_wanted(inverse, runs), _if_wanted(counts, lengths)


@decomposes("_unique")
def unique_without_counts(x: Tensor, ordered: bool, inverse: bool) -> Pair:
    return aten._unique2(x, ordered, inverse)[:2]


@decomposes("bincount", dtypes=INTEGERS)
def bincount(x: Tensor, weights: Tensor | None, least: int) -> Tensor:
    require(x.dim() == 1 and least >= 0 and (weights is None or weights.shape == x.shape))
    if x.numel() == 0:
        return x.new_zeros(least, dtype=torch.int64)
    require(x.amin() >= 0)
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(int(x.amax()) + 1, least)).scatter_add(0, x.long(), weights)


def _outer_edges(x: Tensor, given: list[float] | None, margin: float) -> tuple[float, float]:
    low, high = given or ((float(x.amin()), float(x.amax())) if x.numel() else (0.0, 1.0))
    require(math.isfinite(low) and math.isfinite(high) and low <= high)
    return (low - margin, high + margin) if low == high else (low, high)


def tally(bins: Tensor, inside: Tensor, count: int, weights: Tensor | None) -> Tensor:
    """The last bin includes its right edge."""
    slots = bins.clamp_max(count - 1).where(inside, count).reshape(-1)
    weights = torch.ones_like(slots) if weights is None else weights.reshape(-1)
    return weights.new_zeros(count + 1).scatter_add(0, slots, weights)[:count]


@decomposes("histc", dtypes=FLOATS)
def histc(x: Tensor, count: int, low: Any, high: Any) -> Tensor:
    low, high = _outer_edges(x, None if low == high and x.numel() else [low, high], 1.0)
    x = wide(x)
    inside = (x >= low) & (x <= high)
    bins = ((x - low) * count / (high - low)).where(inside, 0.0).long()
    return tally(bins, inside, count, None)


@decomposes("histogram.bins_tensor", dtypes=FULL_FLOATS)
def histogram(x: Tensor, edges: Tensor, *, weight: Tensor | None, density: bool) -> Pair:
    require(edges.dim() == 1 and len(edges) > 1 and edges.dtype == x.dtype)
    require(weight is None or (weight.shape == x.shape and weight.dtype == x.dtype))
    bins = torch.searchsorted(edges.contiguous(), x.contiguous(), right=True) - 1
    totals = tally(bins, (x >= edges[0]) & (x <= edges[-1]), len(edges) - 1, weight).to(x.dtype)
    return totals / totals.sum() / edges.diff() if density else totals, edges


@decomposes("histogram.bin_ct", dtypes=FULL_FLOATS)
def even_histogram(x: Tensor, count: int, *, range: list[float] | None, **options: Any) -> Pair:
    require(count > 0 and (range is None or len(range) == 2))
    edges = torch.linspace(*_outer_edges(x, range, 0.5), count + 1, dtype=x.dtype, device="cpu")
    return histogram(x, edges.to(x.device), **options)
