"""Tokens into and out of a paged cache.

A plain cache is [block, token, head, feature]. One in pieces (``PA_NZ``) has each token cut into
pieces of 32 bytes, and is [block, piece, token, 32 bytes].
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check, refuse_options

npu = torch.ops.npu
SCATTER, GATHER = "npu_scatter_pa_kv_cache", "npu_gather_pa_kv_cache"


def by_tokens(cache: Tensor, in_pieces: bool) -> Tensor:
    """A view whose first two axes are the block and the token."""
    return cache.movedim(-2, 1) if in_pieces else cache


def read_tokens(cache: Tensor, table: Tensor, count: int) -> Tensor:
    """The first tokens of the blocks that a sequence's table lists, from a cache ``by_tokens``."""
    return cache[table[: -(-count // cache.shape[1])].long()].flatten(0, 1)[:count]


def _checked(name: str, cache: Tensor, tokens: Tensor, in_pieces: bool) -> Tensor:
    check(name, cache.dtype == tokens.dtype, "a cache and its tokens differ in dtype")
    fits = cache.shape[2:] == tokens.shape[1:] and cache.dim() == 4
    if in_pieces:
        fits = cache.dim() in (4, 5) and cache.shape[-1] * cache.itemsize == 32
        fits = fits and math.prod(by_tokens(cache, True).shape[2:]) == math.prod(tokens.shape[1:])
    check(
        name,
        fits,
        f"tokens of shape {list(tokens.shape)} do not suit a cache of shape {list(cache.shape)}"
        f" in mode {'PA_NZ' if in_pieces else 'Norm'}",
    )
    return by_tokens(cache, in_pieces)


def _scatter_targets(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    cache_mode: str | None,
    **compression: Any,
) -> list[Tensor]:
    refuse_options(SCATTER, **compression)
    check(SCATTER, cache_mode in (None, "", "Norm", "PA_NZ"), f"there is no mode {cache_mode}")
    check(SCATTER, key.dim() == value.dim() == 3, "key and value must be [token, head, feature]")
    check(
        SCATTER,
        slots.dim() == 1 and slots.shape[0] >= key.shape[0] == value.shape[0],
        "each token needs a key, a value and a slot",
    )
    check(SCATTER, slots.dtype in (torch.int32, torch.int64), "slots must be int32 or int64")
    pairs = (key_cache, key), (value_cache, value)
    return [_checked(SCATTER, cache, tokens, cache_mode == "PA_NZ") for cache, tokens in pairs]


def scatter(key: Tensor, value: Tensor, *rest: Tensor, **options: Any) -> None:
    """A negative slot marks a token that is only padding."""
    caches, slots = _scatter_targets(key, value, *rest, **options), rest[-1][: len(key)]
    wanted = (slots >= 0).nonzero()[:, 0]
    places = slots[wanted].long()
    for cache, tokens in zip(caches, (key, value), strict=True):
        size = cache.shape[1]
        cache[places // size, places % size] = tokens[wanted].reshape(len(wanted), *cache.shape[2:])


def _check_scatter(*arguments: Tensor, **options: Any) -> None:
    _scatter_targets(*arguments, **options)


def scatter_functional(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    caches = [x.clone(memory_format=torch.contiguous_format) for x in (key_cache, value_cache)]
    npu.npu_scatter_pa_kv_cache(key, value, *caches, slot_mapping, **options)
    return tuple(caches)


def gather(
    key_cache: Tensor,
    value_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    seq_offset: Tensor | None,
    is_seq_lens_cumsum: bool,
) -> None:
    """An offset skips whole blocks only. Rows after the last sequence keep what they held."""
    pairs = (key_cache, key), (value_cache, value)
    caches = [_checked(GATHER, cache, out, out.dim() == 2) for cache, out in pairs]
    check(GATHER, key.shape[0] == value.shape[0], "key and value differ in their tokens")
    check(
        GATHER,
        table.dim() == 2 and lengths.shape == (table.shape[0] + is_seq_lens_cumsum,),
        "block_tables needs a row for each sequence of seq_lens",
    )
    lengths, size = (lengths.diff() if is_seq_lens_cumsum else lengths).long(), caches[0].shape[1]
    ends, row = lengths.cumsum(0), torch.arange(key.shape[0], device=key.device)
    used = row < ends[-1]
    sequence = (row[:, None] >= ends).sum(1) * used
    position = row - (ends - lengths)[sequence]
    skipped = 0 if seq_offset is None else seq_offset[sequence] // size
    block = table[sequence, (skipped + position // size) * used] * used
    found = [cache[block.long(), position % size] for cache in caches]
    for out, tokens in zip((key, value), found, strict=True):
        out.copy_(tokens.reshape(out.shape).where(used.view(-1, *[1] * (out.dim() - 1)), out))


def gather_functional(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    key: Tensor,
    value: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    outs = key.clone(), value.clone()
    npu.npu_gather_pa_kv_cache(key_cache, value_cache, block_tables, seq_lens, *outs, **options)
    return outs


SCATTER_OPTIONS = (
    "Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? compress_seq_offsets=None,"
    ' Tensor? seq_lens=None, str? cache_mode="PA_NZ"'
)
GATHER_INPUTS = "Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor seq_lens"
GATHER_OPTIONS = "*, Tensor? seq_offset=None, bool is_seq_lens_cumsum=False"

OPERATORS = [
    VendorOperator(
        f"npu::{SCATTER}(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache,"
        f" {SCATTER_OPTIONS}) -> ()",
        scatter,
        fake=_check_scatter,
    ),
    VendorOperator(
        f"npu::{SCATTER}_functional(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache,"
        f" {SCATTER_OPTIONS}) -> (Tensor, Tensor)",
        scatter_functional,
        composite=True,
    ),
    VendorOperator(
        f"npu::{GATHER}({GATHER_INPUTS}, Tensor(a!) key, Tensor(b!) value, {GATHER_OPTIONS}) -> ()",
        gather,
    ),
    VendorOperator(
        f"npu::{GATHER}_functional({GATHER_INPUTS}, Tensor key, Tensor value, {GATHER_OPTIONS})"
        " -> (Tensor, Tensor)",
        gather_functional,
        composite=True,
    ),
]
