"""Operators that torch has only for CUDA, and that libraries call on any accelerator.

They have no CPU kernel to leave an invalid call to, so they check their own arguments.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions import attention
from devicehub.decompositions.machinery.common import HALVES, aten, positions, wide
from devicehub.decompositions.machinery.table import decomposes

#: The memory-efficient attention pads each row of its logsumexp to a multiple of this.
_ALIGNMENT = 32


def _check(holds: bool, problem: str) -> None:
    if not holds:
        raise RuntimeError(problem)


def _factors(left: Tensor, right: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    _check(left.dtype == right.dtype, f"The factors are {left.dtype} and {right.dtype}.")
    _check(
        dtype == left.dtype or (dtype == torch.float32 and left.dtype in HALVES),
        "out_dtype must be the dtype of the factors, or float32 for half precision.",
    )
    return left.to(dtype), right.to(dtype)


def _product(op: Any, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return op(*_factors(left, right, dtype))


def _sum_with_product(
    op: Any, addend: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype, **weights: Any
) -> Tensor:
    _check(addend.dtype in (left.dtype, dtype), f"The addend is {addend.dtype}, not {dtype}.")
    return op(addend.to(dtype), *_factors(left, right, dtype), **weights)


for _name in ("mm", "bmm"):
    decomposes(f"{_name}.dtype")(functools.partial(_product, getattr(torch, _name)))
for _name in ("addmm", "baddbmm"):
    decomposes(f"{_name}.dtype")(functools.partial(_sum_with_product, getattr(torch, _name)))


@decomposes("_fused_dropout")
def fused_dropout(x: Tensor, keep: float, generator: Any) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(x, dtype=torch.uint8).bernoulli_(keep, generator=generator)
    return masked_scale(x, mask, 1 / keep if keep else 0.0), mask


@decomposes("_masked_scale")
def masked_scale(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    _check(mask.dtype == torch.uint8, f"The mask must be uint8, not {mask.dtype}.")
    return x * mask * scale


@decomposes("_conv_depthwise2d", "conv_depthwise3d")
def depthwise(x: Tensor, weight: Tensor, size: Any, bias: Tensor | None, *steps: Any) -> Tensor:
    return aten.convolution(x, weight, bias, *steps, False, [0], x.shape[1])


@decomposes("_convert_weight_to_int4pack")
def pack_int4(pairs: Tensor, tiles: int) -> Tensor:
    """The packed order is each device's own. Here the bytes stay as they are, in CUDA's shape."""
    _check(pairs.dtype == torch.uint8 and pairs.dim() == 2, "The weight must be a uint8 matrix.")
    _check(tiles in (2, 4, 8), "innerKTiles must be 2, 4 or 8.")
    _check(pairs.shape[1] % (8 * tiles) == 0, "A row must be a multiple of 16 * innerKTiles long.")
    rows = torch.constant_pad_nd(pairs, (0, 0, 0, -len(pairs) % 8)).contiguous()
    return rows.view(torch.int32).view(len(rows) // 8, -1, 32, tiles // 2)


@decomposes("_weight_int4pack_mm")
def int4_product(x: Tensor, packed: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    pairs = packed.reshape(len(packed) * 8, -1).view(torch.uint8).int()
    numbers = torch.stack([pairs // 16, pairs % 16], -1).view(len(pairs), -1, group) - 8
    scales, zeros = wide(scales_and_zeros).permute(2, 1, 0)[..., None]
    return x @ (numbers * scales + zeros).flatten(1).to(x.dtype).T


def _attend(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool, **options: Any
) -> tuple[Tensor, Tensor]:
    if dropout:
        raise NotImplementedError("For dropout, call scaled_dot_product_attention.")
    fits = key.shape == value.shape
    fused = aten._scaled_dot_product_flash_attention_for_cpu if fits else attention.attention
    return fused(query.contiguous(), key.contiguous(), value.contiguous(), 0.0, causal, **options)


def _attend_backward(*tensors: Tensor, causal: bool, **options: Any) -> tuple[Tensor, ...]:
    fits = tensors[2].shape == tensors[3].shape
    cpus = aten._scaled_dot_product_flash_attention_for_cpu_backward
    fused: Any = cpus if fits else attention.attention_backward
    gradients = fused(*(each.contiguous() for each in tensors), 0.0, causal, **options)
    return tuple(each.to(tensors[0].dtype) for each in gradients)


def _flash_masking(query: Tensor, key: Tensor, causal: bool) -> dict[str, Any]:
    """Flash attention aligns its causal mask with the last key, where the others use the first."""
    rows, columns = query.shape[2], key.shape[2]
    if not causal or rows == columns:
        return {"causal": causal, "attn_mask": None}
    mask = query.new_zeros(rows, columns)
    later = positions(mask, 1) > positions(mask, 0) + (columns - rows)
    return {"causal": False, "attn_mask": mask.masked_fill(later, -math.inf)}


def _unused(like: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


@decomposes("_scaled_dot_product_flash_attention")
def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool, *_: Any, scale: Any
) -> tuple[Any, ...]:
    results = _attend(query, key, value, dropout, scale=scale, **_flash_masking(query, key, causal))
    random_state = _unused(query, torch.uint64, 2), _unused(query, torch.uint64)
    lengths = query.shape[2], key.shape[2]
    return *results, None, None, *lengths, *random_state, _unused(query, query.dtype, 0)


@decomposes("_scaled_dot_product_flash_attention_backward")
def flash_attention_backward(*args: Any, scale: float | None) -> tuple[Tensor, ...]:
    masking = _flash_masking(args[1], args[2], causal=args[11])
    return _attend_backward(*args[:6], scale=scale, **masking)


@decomposes("_scaled_dot_product_efficient_attention")
def efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    wants_totals: bool,
    dropout: float,
    causal: bool,
    *,
    scale: float | None,
) -> tuple[Tensor, ...]:
    result, totals = _attend(query, key, value, dropout, causal, attn_mask=bias, scale=scale)
    padded = torch.constant_pad_nd(totals, (0, -totals.shape[2] % _ALIGNMENT), math.inf)
    random_state = [_unused(query, torch.int64) for _ in range(2)]
    return result, padded if wants_totals else totals[..., :0], *random_state


@decomposes("_scaled_dot_product_efficient_attention_backward")
def efficient_attention_backward(*args: Any, scale: float | None) -> tuple[Tensor | None, ...]:
    grad, query, key, value, bias, result, totals = args[:7]
    wanted, causal = args[10:]
    totals = totals[..., : query.shape[2]]
    tensors = grad, query, key, value, result, totals
    gradients = _attend_backward(*tensors, causal=causal, attn_mask=bias, scale=scale)
    if bias is None or not wanted[3]:
        return *gradients, None
    grad, query, key, value, result = map(wide, tensors[:5])
    scale = query.shape[3] ** -0.5 if scale is None else scale
    scores = attention.scores_of(query, key, slice(0, None), causal, bias, scale)
    of_weights = grad @ value.mT - (grad * result).sum(3, True)
    of_bias = (scores - totals[..., None]).exp() * of_weights
    return *gradients, of_bias.sum_to_size(bias.shape).to(bias.dtype)
