"""Attention, and the fused layers that torch's transformer modules call for inference."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from devicehub.decompositions.machinery.common import (
    FLOATS,
    aten,
    in_chunks,
    joined,
    positions,
    require,
    wide,
)
from devicehub.decompositions.machinery.table import decomposes, in_float32

_PADDING_MASK = 1


def _per_query_head(x: Tensor, query: Tensor) -> Tensor:
    return (
        x.repeat_interleave(query.shape[1] // x.shape[1], 1) if x.shape[1] < query.shape[1] else x
    )


def _query_chunks(query: Tensor, key: Tensor) -> list[slice]:
    return in_chunks(query.shape[2], math.prod(key.shape[:3]))


def scores_of(
    query: Tensor, key: Tensor, rows: slice, causal: bool, mask: Tensor | None, scale: float
) -> Tensor:
    scores = query[:, :, rows] @ key.mT * scale
    if causal:
        later = positions(scores, 3) > positions(scores, 2) + rows.start
        scores = scores.masked_fill(later, -math.inf)
    if mask is None:
        return scores
    return scores + mask.expand(*query.shape[:3], key.shape[2])[:, :, rows]


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[3] ** -0.5 if scale is None else scale


@decomposes("_scaled_dot_product_flash_attention_for_cpu", dtypes=FLOATS)
@in_float32
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    require(dropout == 0 and key.numel() > 0)
    key, value = _per_query_head(key, query), _per_query_head(value, query)
    results, totals = [], []
    for rows in _query_chunks(query, key):
        scores = scores_of(query, key, rows, causal, attn_mask, _scale(query, scale))
        # A query that may see no key gives zeros.
        largest = scores.amax(3, True)
        blind = largest.isneginf()
        largest = largest.masked_fill(blind, 0)
        weights = (scores - largest).exp()
        total = weights.sum(3, True).masked_fill(blind, 1)
        results.append(weights @ value / total)
        totals.append((largest + total.log())[..., 0])
    return joined(results, 2), joined(totals, 2)


@decomposes("_scaled_dot_product_flash_attention_for_cpu_backward", dtypes=FLOATS)
@in_float32
def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_totals: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    require(dropout == 0)
    heads, scale = key.shape[1], _scale(query, scale)
    key, value = _per_query_head(key, query), _per_query_head(value, query)
    of_queries, of_key, of_value = [], torch.zeros_like(key), torch.zeros_like(value)
    for rows in _query_chunks(query, key):
        scores = scores_of(query, key, rows, causal, attn_mask, scale)
        weights, part = (scores - log_totals[:, :, rows, None]).exp(), grad[:, :, rows]
        of_scores = weights * (part @ value.mT - (part * result[:, :, rows]).sum(3, True)) * scale
        of_queries.append(of_scores @ key)
        of_key += of_scores.mT @ query[:, :, rows]
        of_value += weights.mT @ part
    of_key, of_value = (each.unflatten(1, (heads, -1)).sum(2) for each in (of_key, of_value))
    return joined(of_queries, 2), of_key, of_value


@decomposes("_native_multi_head_attention", dtypes=FLOATS)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    wants_weights: bool,
    averages: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    require(query.dim() == 3 and query.shape == key.shape == value.shape and query.numel() > 0)
    projections = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    query, key, value = (
        functional.linear(*each).unflatten(2, (heads, -1)).transpose(1, 2) for each in projections
    )
    if mask is not None:
        mask = mask.bool()[:, None, None] if mask_type == _PADDING_MASK else mask.bool()
    if wants_weights:
        scores = wide(query) @ wide(key).mT * _scale(query, None)
        scores = scores if mask is None else scores.masked_fill(mask, -math.inf)
        weights = scores.softmax(3).to(value.dtype)
        mixed, reported = weights @ value, weights.mean(1) if averages else weights
    else:
        allowed = None if mask is None else ~mask
        mixed, reported = functional.scaled_dot_product_attention(query, key, value, allowed), None
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), reported


@decomposes("_transformer_encoder_layer_fwd", dtypes=FLOATS)
def encoder_layer(x: Tensor, width: int, heads: int, *args: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps) = args[:4], args[4:7]
    norms, widen, narrow, (mask, mask_type) = args[7:11], args[11:13], args[13:15], args[15:]

    def attend(x: Tensor) -> Tensor:
        options: tuple[Any, ...] = (*projections, mask, False, False, mask_type)
        return multi_head_attention(x, x, x, width, heads, *options)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *widen)
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), *narrow)

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


# In inference, nn.TransformerEncoder makes a nested tensor of a padded batch: a batch of sequences
# of one width, whose lengths are on the CPU.


def _check_mask(x: Tensor, mask: Tensor) -> None:
    require(x.dim() == 3 and mask.dtype == torch.bool and mask.shape == x.shape[:2] and x.numel())


def _present(lengths: Tensor, longest: int) -> Tensor:
    return torch.arange(longest, device=lengths.device) < lengths[:, None]


def _rows(lengths: Tensor, padded: Tensor) -> Tensor:
    """Where each element of the sequences lies in the padded batch, once that is flattened."""
    return _present(lengths, padded.shape[1]).flatten().nonzero()[:, 0].to(padded.device)


def _nest(padded: Tensor, lengths: Tensor) -> Tensor:
    width = padded.shape[2]
    values = padded.flatten(0, 1).index_select(0, _rows(lengths, padded))
    sizes = torch.stack([lengths, torch.full_like(lengths, width)], 1)
    strides = sizes.new_tensor([width, 1]).repeat(len(lengths), 1)
    offsets = (lengths.cumsum(0) - lengths) * width
    return aten._nested_view_from_buffer(values.flatten(), sizes, strides, offsets)


def _lengths(x: Tensor) -> Tensor:
    require(x.is_nested and x.dim() == 3 and x.numel() > 0)
    lengths, widths = aten._nested_tensor_size(x).unbind(1)
    require((widths == widths[0]).all())
    return lengths


@decomposes("_nested_tensor_from_mask_left_aligned")
def is_left_aligned(x: Tensor, mask: Tensor) -> bool:
    _check_mask(x, mask)
    return torch.equal(mask, positions(mask, 1) < mask.sum(1, True))


@decomposes("_nested_tensor_from_mask")
def from_mask(x: Tensor, mask: Tensor, check: bool) -> Tensor:
    _check_mask(x, mask)
    require(not check or is_left_aligned(x, mask))
    # A sequence ends at its first gap.
    return _nest(x, mask.cpu().cumprod(1).sum(1))


@decomposes("to_padded_tensor", sparse=True)
def to_padded(x: Tensor, padding: float, size: list[int] | None) -> Tensor:
    lengths, width = _lengths(x), x.size(2)
    size = size or [len(lengths), int(lengths.max()), width]
    require(len(size) == 3 and size[::2] == [len(lengths), width] and size[1] >= lengths.max())
    values = x.contiguous().values().flatten()[: x.numel()].view(-1, width)
    padded = values.new_full(size, padding)
    padded.flatten(0, 1).index_copy_(0, _rows(lengths, padded), values)
    return padded


@decomposes("_transformer_encoder_layer_fwd", sparse=True)
def nested_encoder_layer(x: Tensor, *args: Any) -> Tensor:
    *options, mask, _ = args
    require(mask is None)
    lengths, padded = _lengths(x), to_padded(x, 0.0, None)
    absent = ~_present(lengths, padded.shape[1])
    return _nest(encoder_layer(padded, *options, absent.to(x.device), _PADDING_MASK), lengths)
