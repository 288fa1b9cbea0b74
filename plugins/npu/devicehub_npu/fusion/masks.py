"""A program's attention mask in the terms of CANN's flash attention.

A *blind* row is a query that may see no key. Each way to write a mask gives it another result.
These functions run once for all the layers that share a mask.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from devicehub.fx import same
from devicehub_npu.fused.attention import attend
from devicehub_npu.fused.attention.training import ALL_TOKENS, COMPRESSED_MASK

#: A score is lost in the rounding of its sum with anything below this, in float32.
ABSORBING = -1e30


class Masking(NamedTuple):
    scale: float
    bias: Tensor | None = None  # which CANN adds before it scales
    discard: Tensor | None = None
    of_queries: Tensor | None = None  # a factor for each row, in float32 if it holds the scale
    undefined: Tensor | None = None  # the rows of the result that are NaN
    after: int = ALL_TOKENS
    sparse_mode: int = attend.BANDED_MASK
    inner_precise: int = 0


def _spelled_out(mask: Tensor, query: Tensor, key: Tensor, each_head: bool = False) -> Tensor:
    """CANN broadcasts a mask only over batch and heads, and a bias only over the batch."""
    mask = mask[(None,) * (query.dim() - mask.dim())]
    if query.dim() == 3:
        mask, query = mask[:, None], query[:, None]
    per_head = not same(mask.shape[1], 1)
    batch = 1 if same(mask.shape[0], 1) and not per_head else query.shape[0]
    heads = query.shape[1] if per_head or each_head else 1
    return mask.expand(batch, heads, query.shape[2], key.shape[-2])


def unmasked(query: Tensor, key: Tensor, scale: float) -> Masking:
    return Masking(scale)


def causal(query: Tensor, key: Tensor, scale: float) -> Masking:
    rows, columns, mode = query.shape[-2], key.shape[-2], attend.BANDED_MASK
    if not statically_known_true(rows * columns <= COMPRESSED_MASK**2):
        rows, columns, mode = COMPRESSED_MASK, COMPRESSED_MASK, attend.CAUSAL_FROM_START
    later = query.new_ones(rows, columns, dtype=torch.bool).triu(1)
    return Masking(scale, discard=later, after=0, sparse_mode=mode)


def allowed(query: Tensor, key: Tensor, scale: float, mask: Tensor) -> Masking:
    """That of ``scaled_dot_product_attention``, whose blind rows are zero."""
    discard = _spelled_out(mask, query, key).logical_not().contiguous()
    return Masking(scale, discard=discard, inner_precise=attend.ZERO_EMPTY_ROWS)


def _discarded(mask: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """The mask, in which the blind rows now see every key, and those rows."""
    mask = _spelled_out(mask, query, key)
    blind = mask.all(-1, keepdim=True)
    return (mask & ~blind).contiguous(), blind


def filled(query: Tensor, key: Tensor, scale: float, mask: Tensor, infinite: bool) -> Masking:
    """That of ``masked_fill``. A blind row is NaN, or else the mean, as for a query of zeros."""
    discard, blind = _discarded(mask, query, key)
    if infinite:
        return Masking(scale, discard=discard, undefined=blind)
    return Masking(scale, discard=discard, of_queries=(~blind).to(query.dtype))


def added(query: Tensor, key: Tensor, scale: float, mask: Tensor) -> Masking:
    """CANN's bias must be finite, and above the lowest number, which a discarded key gets."""
    mask = mask.detach().to(query.dtype)
    infinite = mask == -math.inf
    if mask.dtype != torch.float16:
        mask = torch.where(mask < ABSORBING, mask * 0.5, mask)
    bias = _spelled_out(mask.masked_fill(infinite, 0), query, key, each_head=True).contiguous()
    discard, blind = _discarded(infinite, query, key)
    factors = query.new_full(blind.shape, scale, dtype=torch.float32).masked_fill(blind, math.nan)
    return Masking(1.0, bias, discard, factors)


def zero_or_lowest(query: Tensor, key: Tensor, scale: float, mask: Tensor) -> Masking:
    """Such a bias does the same whether or not it is scaled, in bfloat16 too."""
    bias = mask.clamp(min=ABSORBING).to(query.dtype)
    return Masking(scale, _spelled_out(bias, query, key, each_head=True).contiguous())
