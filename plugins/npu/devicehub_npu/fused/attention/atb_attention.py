"""The attention operators of Huawei's ATB library, in terms of CANN's. Their lengths are read on
the host, so they are best given as CPU tensors.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.attention.attend import spans
from devicehub_npu.fused.common import check

npu = torch.ops.npu


def _attend(query: Tensor, key: Tensor, value: Tensor, out: Tensor, **options: Any) -> None:
    npu._fused_infer_attention_score_into(query, key, value, out, out.new_empty(0), **options)


def _by_heads(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, heads: int, key_heads: int
) -> list[Tensor]:
    pairs = (query, heads), (key, key_heads), (value, key_heads), (out, heads)
    return [x if x.dim() == 3 else x.unflatten(-1, (count, -1)) for x, count in pairs]


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
    *,
    workspace: Tensor | None = None,
    **ropes: Tensor,
) -> None:
    """One query a sequence. The plugin needs no workspace of the caller's."""
    _attend(
        *(query[:, None], key_cache.flatten(2), value_cache.flatten(2), out[:, None]),
        input_layout="BSND",
        num_heads=num_heads,
        num_key_value_heads=num_kv_heads,
        scale=scale_value,
        block_table=block_table,
        block_size=key_cache.shape[1],
        actual_seq_lengths_kv=context_lens.tolist(),
        **ropes,
    )


def paged_attention_workspace(query: Tensor, *_: Any, **__: Any) -> Tensor:
    return query.new_empty(0, dtype=torch.uint8)


def paged_attention_mla(
    query: Tensor,
    key_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    mla_vheadsize: int,
    out: Tensor,
) -> None:
    """A value is the start of its key. CANN wants it apart, so the blocks in use are copied."""
    size, sequences = key_cache.shape[1], len(query)
    used = max(-(-max(context_lens.tolist(), default=0) // size), 1)
    blocks = block_table[:sequences, :used].clamp(0, len(key_cache) - 1)
    cache = key_cache.index_select(0, blocks.flatten())
    table = torch.arange(len(cache), dtype=torch.int32, device=cache.device).view_as(blocks)
    values = cache[..., :mla_vheadsize].contiguous()
    paged_attention(
        *(query[..., :mla_vheadsize], values, values, num_kv_heads, num_heads, scale_value),
        *(table, context_lens, out),
        query_rope=query[:, None, :, mla_vheadsize:],
        key_rope=cache[..., mla_vheadsize:].flatten(2),
    )


def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    # It loads the bridge, which parity must not do beside Huawei's torch_npu.
    from devicehub_npu import formats

    in_pieces = key_cache.device.type == "npu" and all(
        formats.get_npu_format(cache) == formats.Format.FRACTAL_NZ
        for cache in (key_cache, value_cache)
    )
    mode = "PA_NZ" if in_pieces else "Norm"
    npu.npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_indices, cache_mode=mode)


def flash_attention_unpad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
) -> None:
    """Each of the packed sequences attends to all of itself."""
    ends, key_heads = list(itertools.accumulate(seq_len.tolist())), num_kv_heads or num_heads
    _attend(
        *_by_heads(query, key, value, out, num_heads, key_heads),
        input_layout="TND",
        num_heads=num_heads,
        num_key_value_heads=key_heads,
        scale=scale_value,
        actual_seq_lengths=ends,
        actual_seq_lengths_kv=ends,
    )


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
) -> None:
    """A float16 mask is added to the scores. Any other leaves a key out where it is not 0."""
    ends, key_heads = list(itertools.accumulate(seq_len.tolist())), num_kv_heads or num_heads
    check(
        "_npu_flash_attention",
        mask.dim() == 2 or (mask.dim() in (3, 4) and len(mask) in (1, len(ends))),
        "the mask must be one matrix, or have one for each sequence",
    )
    tensors = _by_heads(query, key, value, out, num_heads, key_heads)
    for index, (start, end) in enumerate(spans(ends)):
        bias = mask if mask.dim() == 2 else mask[index % len(mask)]
        bias = bias[..., : end - start, : end - start]
        if mask.dtype != torch.float16:
            bias = query.new_zeros(bias.shape).masked_fill(bias != 0, torch.finfo(query.dtype).min)
        _attend(
            *(x[None, start:end] for x in tensors),
            input_layout="BSND",
            num_heads=num_heads,
            num_key_value_heads=key_heads,
            scale=scale_value,
            pse_shift=bias.to(query.dtype).expand(1, num_heads, -1, -1),
        )


HEADS = (
    "int num_kv_heads, int num_heads, float scale_value, Tensor block_table, Tensor context_lens"
)
PAGED = f"Tensor query, Tensor key_cache, Tensor value_cache, {HEADS}, Tensor(a!) out"
PACKED = "Tensor seq_len, float scale_value, int num_heads, int num_kv_heads, Tensor(a!) out) -> ()"
INPUTS = "Tensor query, Tensor key, Tensor value"
DEFINITIONS: dict[str, Any] = {
    f"_npu_paged_attention({PAGED}, *, Tensor? workspace=None) -> ()": paged_attention,
    f"_npu_paged_attention_get_workspace({PAGED}) -> Tensor": paged_attention_workspace,
    f"_npu_paged_attention_mla(Tensor query, Tensor key_cache, {HEADS}, int mla_vheadsize,"
    " Tensor(a!) out) -> ()": paged_attention_mla,
    "_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache,"
    " Tensor slot_indices) -> ()": reshape_and_cache,
    f"_npu_flash_attention({INPUTS}, Tensor mask, {PACKED}": flash_attention,
    f"_npu_flash_attention_unpad({INPUTS}, {PACKED}": flash_attention_unpad,
}
OPERATORS = [
    VendorOperator(f"atb::{schema}", definition, composite=True)
    for schema, definition in DEFINITIONS.items()
]
