"""Embeddings and bags of them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import FLOATS, positions, require, wide
from devicehub.decompositions.machinery.table import decomposes, in_float32

_SUM, _MEAN, _MAX = range(3)


def _occurrences(indices: Tensor, rows: int) -> Tensor:
    return indices.new_zeros(rows).index_add(0, indices, torch.ones_like(indices))


@decomposes("embedding_dense_backward", dtypes=FLOATS)
@in_float32
def embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    indices, width = indices.reshape(-1), grad.shape[-1]
    result = grad.new_zeros(rows, width).index_add_(0, indices, grad.reshape(len(indices), width))
    if 0 <= padding < rows:
        result[padding].zero_()
    return result / _occurrences(indices, rows).clamp_min(1)[:, None] if by_frequency else result


@decomposes("embedding_renorm_", dtypes=FLOATS)
def embedding_renorm(weight: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    require(weight.dim() == 2 and indices.dtype in (torch.int64, torch.int32))
    indices = indices.reshape(-1).long()
    rows = wide(weight[indices])
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    shrunk = torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    return weight.index_put_((indices,), shrunk.to(weight.dtype))


def _bag_of_each(indices: Tensor, offsets: Tensor) -> Tensor:
    starts = _occurrences(offsets[1:].long(), len(indices) + 1)
    return starts[:-1].cumsum(0)


def _largest_in_bags(rows: Tensor, bags: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The maxima and their rows. As on the CPU, a NaN counts only in a bag's first row."""
    spread, places = bags[:, None].expand_as(rows), positions(rows, 0)
    nowhere = places.new_full((count, rows.shape[1]), len(rows))
    firsts = nowhere.new_zeros(count, 1).scatter_reduce(
        0, bags[:, None], places, "amin", include_self=False
    )
    later = places != firsts.index_select(0, bags)
    rows = rows.masked_fill(later & rows.isnan(), -math.inf)
    largest = rows.new_zeros(nowhere.shape).scatter_reduce(
        0, spread, rows, "amax", include_self=False
    )
    wins = (rows == largest.index_select(0, bags)) | rows.isnan()
    return largest, nowhere.scatter_reduce(0, spread, places.where(wins, len(rows)), "amin")


@decomposes("_embedding_bag", "_embedding_bag_forward_only", dtypes=FLOATS)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    has_last_offset: bool,
    padding: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    index_dtype = torch.promote_types(indices.dtype, offsets.dtype)
    require(weight.dim() == 2 and indices.dim() == offsets.dim() == 1)
    require(index_dtype in (torch.int64, torch.int32) and len(offsets) > has_last_offset)
    require(factors is None or (mode == _SUM and factors.shape == indices.shape))
    require(factors is None or factors.dtype == weight.dtype)
    require((offsets[0] == 0) & (offsets[-1] <= len(indices)))
    count, width = len(offsets) - has_last_offset, weight.shape[1]
    bags = _bag_of_each(indices, offsets)
    # Padding goes to a spare bag, as do the indices after a last offset.
    kept = bags.masked_fill(indices == padding, count)
    sizes = _occurrences(kept, count + 1)
    rows = wide(weight.index_select(0, indices))
    result, winners = rows.new_zeros(count + 1, width), sizes
    if mode == _MAX:
        result, places = _largest_in_bags(rows, kept, count + 1)
        winners = torch.constant_pad_nd(indices, (0, 1)).take(places)
    else:
        result.index_add_(0, kept, rows if factors is None else rows * factors[:, None])
        if mode == _MEAN:
            result = result / sizes.clamp_min(1)[:, None]
    bags, sizes, winners = (x.to(index_dtype) for x in (bags, sizes[:count], winners[:count]))
    return result[:count].to(weight.dtype), bags, sizes, winners


def _gradient_of_each(grad: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """The bags are found again, since a forward kernel may leave them out."""
    spare = torch.constant_pad_nd(grad, (0, 0, 0, 1))
    return spare.index_select(0, _bag_of_each(indices, offsets))


@decomposes("_embedding_bag_backward", dtypes=FLOATS)
@in_float32
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    padding: int,
) -> Tensor:
    # The CPU scales by the frequency of another index than the one at hand, and is left to do so.
    require(not sparse and not by_frequency)
    sizes = sizes[: len(grad), None]
    if mode == _MAX:
        used = grad.masked_fill(sizes == 0, 0)
        return grad.new_zeros(rows, grad.shape[1]).scatter_add(0, winners.long(), used)
    if mode == _MEAN:
        grad = grad / sizes.clamp_min(1)
    each = _gradient_of_each(grad, indices, offsets)
    scaled = each if factors is None else each * factors[:, None]
    return embedding_backward(scaled, indices, rows, padding, False)


@decomposes("_embedding_bag_per_sample_weights_backward", dtypes=FLOATS)
def embedding_bag_factors_backward(
    grad: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    mode: int,
    padding: int,
) -> Tensor:
    products = _gradient_of_each(wide(grad), indices, offsets) * weight.index_select(0, indices)
    return products.sum(1).masked_fill(indices == padding, 0).to(grad.dtype)
