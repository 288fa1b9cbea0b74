"""Reductions over consecutive segments of a dimension."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.common import FLOATS, require, resized, wide
from devicehub.decompositions.table import decomposes, in_float32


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
