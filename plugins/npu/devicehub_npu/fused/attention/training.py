"""``npu_fusion_attention`` and its kin, which check a call and pass it to ``attend.py``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.attention.attend import (
    BAND_FROM_END,
    BANDED_MASK,
    CAUSAL_FROM_START,
    LAYOUTS,
    STATISTICS_WIDTH,
    Options,
    key_head_count,
    spans,
)
from devicehub_npu.fused.common import check, refuse_options

npu = torch.ops.npu

ALL_TOKENS = 2**31 - 1
#: The sparse modes from 2 on take a causal mask of this size, whatever the sequences' lengths.
COMPRESSED_MASK = 2048

Ends = Sequence[int] | Tensor | None


def _check(holds: Any, problem: str) -> None:
    check("npu_fusion_attention", holds, problem)


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str) -> None:
    _check(layout == "TND" or layout in LAYOUTS, "input_layout is BSH, SBH, BSND, BNSD or TND")
    batch, _, rank = LAYOUTS.get(layout, (2, 0, 3))
    q, k, v = query.shape, key.shape, value.shape
    _check(len(q) == len(k) == len(v) == rank, "the tensors' ranks do not suit input_layout")
    _check(query.dtype == key.dtype == value.dtype, "query, key and value differ in dtype")
    _check(k[:-1] == v[:-1] and q[batch] == k[batch], "query, key and value differ in shape")
    _check(heads > 0 and q[-1] > 0, "head_num and the size of a head must be positive")
    key_heads = key_head_count(query, key, heads, layout)
    _check(key_heads > 0 and heads % key_heads == 0, "the key's heads must divide head_num")
    if layout in ("BSH", "SBH"):
        whole = q[2] % heads == 0 and q[2] * key_heads == k[2] * heads and v[2] % key_heads == 0
    else:
        whole = q[2 if layout == "BSND" else 1] == heads and q[-1] == k[-1]
    _check(whole, "query and key do not have head_num heads of one size")


def _score_sizes(query: Tensor, key: Tensor, options: Options) -> list[tuple[int, int, int]]:
    """The batch, rows and columns of each part."""
    if options.layout != "TND":
        batch, position, _ = LAYOUTS[options.layout]
        return [(query.shape[batch], query.shape[position], key.shape[position])]
    query_ends, key_ends = options.query_ends, options.key_ends
    _check(0 < len(query_ends) == len(key_ends), "TND needs actual_seq_qlen and actual_seq_kvlen")
    rows, columns = ([end - start for start, end in spans(e)] for e in (query_ends, key_ends))
    _check(
        min(rows + columns) >= 0 and query_ends[-1] <= len(query) and key_ends[-1] <= len(key),
        "actual_seq_qlen and actual_seq_kvlen are running totals, up to the number of tokens",
    )
    return [(1, *size) for size in zip(rows, columns, strict=True)]


def _check_masks(sizes: list[tuple[int, int, int]], options: Options) -> None:
    if options.pse is None and options.mask is None:
        return
    batch, rows, columns = map(max, zip(*sizes, strict=True))
    if options.pse is not None:
        shape = options.pse.shape
        _check(
            len(shape) == 4
            and shape[0] in (1, batch)
            and shape[1:] in ((options.heads, rows, columns), (options.heads, 1, columns)),
            "pse must be [batch or 1, heads, query length or 1, key length]",
        )
    if options.mask is None:
        return
    shape = options.mask.shape
    _check(options.mask.dtype in (torch.bool, torch.uint8), "atten_mask must be bool or uint8")
    if options.sparse_mode >= CAUSAL_FROM_START:
        compressed = shape == (COMPRESSED_MASK, COMPRESSED_MASK)
        _check(compressed, "this sparse_mode takes a causal atten_mask of 2048 by 2048")
    elif options.layout == "TND":
        covers = len(shape) == 2 and shape[0] >= rows and shape[1] >= columns
        _check(covers, "atten_mask must be a matrix that covers the longest sequences")
    else:
        leading = ((), (1, 1), (batch, 1), (batch, options.heads))
        fits = shape[-2:] == (rows, columns) and shape[:-2] in leading
        _check(fits, "atten_mask must be [S, S], [1, 1, S, S], [B, 1, S, S] or [B, N, S, S]")


def _listed(ends: Ends) -> list[int]:
    return ends.tolist() if isinstance(ends, Tensor) else list(() if ends is None else ends)


def options_of(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None,
    padding_mask: Tensor | None,
    atten_mask: Tensor | None,
    scale: float,
    keep_prob: float,
    pre_tockens: int,
    next_tockens: int,
    inner_precise: int,
    prefix: Sequence[int] | None,
    actual_seq_qlen: Ends,
    actual_seq_kvlen: Ends,
    sparse_mode: int,
    softmax_layout: str,
    sink: Tensor | None,
) -> tuple[Options, int]:
    """Checks a call. Also returns the number of its attention weights."""
    layout = input_layout.upper()
    packed = layout == "TND"
    refused = {
        "padding_mask": padding_mask,
        "prefix": prefix,
        "sink": sink,
        "pse in layout TND": pse if packed else None,
        "of a sparse_mode past 4": not BANDED_MASK <= sparse_mode <= BAND_FROM_END,
    }
    refuse_options("npu_fusion_attention", **refused)
    _check(0 < keep_prob <= 1, "keep_prob must be above 0 and at most 1")
    by_token = packed and softmax_layout == "TND"
    _check(by_token or not softmax_layout, "softmax_layout is empty, or TND in layout TND")
    _check_tensors(query, key, value, head_num, layout)
    if atten_mask is None:
        pre_tockens, next_tockens, sparse_mode = ALL_TOKENS, ALL_TOKENS, BANDED_MASK
    query_ends, key_ends = (
        _listed(ends) if packed else [] for ends in (actual_seq_qlen, actual_seq_kvlen)
    )
    options = Options(
        *(pse, atten_mask, None, query_ends, key_ends, head_num, layout, scale, keep_prob),
        *(pre_tockens, next_tockens, inner_precise, sparse_mode, by_token),
    )
    sizes = _score_sizes(query, key, options)
    _check_masks(sizes, options)
    if packed and atten_mask is not None and sparse_mode < CAUSAL_FROM_START:
        # CANN refuses a larger mask, or reads it as one over all tokens.
        _, rows, columns = map(max, zip(*sizes, strict=True))
        options = options._replace(mask=atten_mask[:rows, :columns])
    count = head_num * sum(batch * rows * columns for batch, rows, columns in sizes)
    return options, count


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = ALL_TOKENS,
    next_tockens: int = ALL_TOKENS,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Ends = None,
    actual_seq_kvlen: Ends = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    options, count = options_of(
        *(query, key, value, head_num, input_layout, pse, padding_mask, atten_mask, scale),
        *(keep_prob, pre_tockens, next_tockens, inner_precise, prefix, actual_seq_qlen),
        *(actual_seq_kvlen, sparse_mode, softmax_layout, sink),
    )
    if keep_prob < 1:
        options = options._replace(dropout_mask=npu._dropout_mask(query.detach(), count, keep_prob))
    out, softmax_max, softmax_sum = npu._attend(query, key, value, *options)
    return out, softmax_max, softmax_sum, query.new_empty(0), 0, 0, count


def npu_fusion_attention_v3(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """It takes the sequences' ends as tensors, and gives the seed and the offset as tensors."""
    seed, offset = (torch.zeros(1, dtype=torch.int64, device="cpu") for _ in range(2))
    return *npu_fusion_attention(*args, **kwargs)[:4], seed, offset


def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = ALL_TOKENS,
    next_tockens: int = ALL_TOKENS,
    inner_precise: int = 0,
    seed: int | Tensor | None = 0,
    offset: int | Tensor | None = 0,
    numels: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Ends = None,
    actual_seq_kvlen: Ends = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """The gradients of query, key and value. CANN computes none for ``pse``."""
    if keep_prob < 1:
        raise NotImplementedError(
            "devicehub's npu_fusion_attention_grad cannot draw a dropout mask again from a seed. "
            "Use keep_prob=1, or let autograd differentiate npu_fusion_attention."
        )
    options, _ = options_of(
        *(query, key, value, head_num, input_layout, pse, padding_mask, atten_mask, scale_value),
        *(keep_prob, pre_tockens, next_tockens, inner_precise, prefix, actual_seq_qlen),
        *(actual_seq_kvlen, sparse_mode, softmax_layout, sink),
    )
    batch, rows, _ = _score_sizes(query, key, options)[0]
    by_row = (query.shape[0], head_num) if options.layout == "TND" else (batch, head_num, rows)
    attended = (*query.shape[:-1], query.shape[-1] * value.shape[-1] // key.shape[-1])
    for name, given, shape in (
        ("dy", dy, attended),
        ("attention_in", attention_in, attended),
        ("softmax_max", softmax_max, (*by_row, STATISTICS_WIDTH)),
        ("softmax_sum", softmax_sum, (*by_row, STATISTICS_WIDTH)),
    ):
        fits = given is not None and given.shape == shape
        _check(fits, f"the gradient needs {name}, in the shape that the forward call gives")
    saved = attention_in, softmax_max, softmax_sum
    found = npu._attend_backward(dy, query, key, value, *saved, *options)
    return *found, None, key.new_empty(0, dtype=torch.float32)


def _schemas(suffix: str, ends: str, draw: str, drawn: str) -> tuple[str, str]:
    """Of a version and of its gradient. The versions differ in the types of these."""
    masks = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
    band = (
        f"float keep_prob=1., int pre_tockens={ALL_TOKENS}, int next_tockens={ALL_TOKENS},"
        " int inner_precise=0"
    )
    last = (
        f"int[]? prefix=None, {ends}? actual_seq_qlen=None, {ends}? actual_seq_kvlen=None,"
        " int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout='',"
        " Tensor? sink=None"
    )
    return (
        f"npu::npu_fusion_attention{suffix}(Tensor query, Tensor key, Tensor value, int head_num,"
        f" str input_layout, {masks}, float scale=1., {band}, {last})"
        f" -> (Tensor, Tensor, Tensor, Tensor, {drawn})",
        f"npu::npu_fusion_attention_grad{suffix}(Tensor query, Tensor key, Tensor value, Tensor dy,"
        f" int head_num, str input_layout, *, {masks}, Tensor? softmax_max=None,"
        " Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None,"
        f" float scale_value=1., {band}, {draw}, {last})"
        " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    )


_FIRST = _schemas("", "int[]", "int seed=0, int offset=0, int numels=0", "int, int, SymInt")
_THIRD = _schemas("_v3", "Tensor", "Tensor? seed=None, Tensor? offset=None", "Tensor, Tensor")

OPERATORS = [
    VendorOperator(_FIRST[0], npu_fusion_attention, composite=True),
    VendorOperator(_FIRST[1], npu_fusion_attention_grad, composite=True),
    VendorOperator(_THIRD[0], npu_fusion_attention_v3, composite=True),
    VendorOperator(_THIRD[1], npu_fusion_attention_grad, composite=True),
]
