"""``npu_fusion_attention``. Its mask is true where a key is left out, the reverse of torch's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import refuse_options, widened

npu = torch.ops.npu

ALL_TOKENS = 2**31 - 1
#: The sparse modes from 2 on take a causal mask of this size, whatever the sequences' lengths.
COMPRESSED_MASK = 2048
#: CANN repeats each row's softmax maximum and sum this often.
STATISTICS_WIDTH = 8
DROPOUT_BLOCK_BITS = 128

BANDED_MASK, WHOLE_MASK, CAUSAL_FROM_START, CAUSAL_FROM_END, BAND_FROM_END = range(5)
ZERO_EMPTY_ROWS = 2  # a value of inner_precise

#: Where the batch and the sequence are, and the rank.
LAYOUTS = {"BSH": (0, 1, 3), "SBH": (1, 0, 3), "BSND": (0, 1, 4), "BNSD": (0, 2, 4)}


class Options(NamedTuple):
    """The arguments of the two inner operators that follow their tensors."""

    pse: Tensor | None
    mask: Tensor | None
    dropout_mask: Tensor | None
    query_ends: list[int]
    key_ends: list[int]
    heads: int
    layout: str
    scale: float
    keep_prob: float
    before: int
    after: int
    inner_precise: int
    sparse_mode: int


OPTIONS = (
    "Tensor? pse, Tensor? mask, Tensor? dropout_mask, int[] query_ends, int[] key_ends, int heads,"
    " str layout, float scale, float keep_prob, int before, int after, int inner_precise,"
    " int sparse_mode"
)


def _spans(ends: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise([0, *ends]))


def _sequences(x: Tensor, layout: str, heads: int, ends: list[int]) -> list[Tensor]:
    """Batches of equally long sequences, as [batch, head, position, feature]."""
    if layout == "TND":
        return [widened(x[start:end]).transpose(0, 1)[None] for start, end in _spans(ends)]
    x = widened(x.unflatten(2, (heads, -1)) if x.dim() == 3 else x)
    return [x if layout == "BNSD" else x.permute(*LAYOUTS[layout][:2], 2, 3).transpose(1, 2)]


def _in_layout(parts: list[Tensor], like: Tensor, layout: str) -> Tensor:
    """The inverse of ``_sequences``. Tokens after the last sequence get zeros."""
    if layout == "TND":
        joined = torch.cat([part[0].transpose(0, 1) for part in parts])
        rest = joined.new_zeros(like.shape[0] - joined.shape[0], *joined.shape[1:])
        return torch.cat([joined, rest]).to(like.dtype)
    x = parts[0].to(like.dtype)
    if layout == "BNSD":
        return x
    x = x.transpose(1, 2).permute(*LAYOUTS[layout][:2], 2, 3)
    return x.flatten(2) if like.dim() == 3 else x


def _key_heads(query: Tensor, key: Tensor, heads: int, layout: str) -> int:
    if layout in ("BSH", "SBH"):
        return key.shape[2] * heads // query.shape[2]
    return key.shape[2 if layout == "BSND" else 1]


def _band(rows: int, columns: int, options: Options) -> tuple[int, int]:
    """The keys that query ``i`` may attend to lie from ``i - before`` to ``i + after``."""
    mode = options.sparse_mode
    if mode == WHOLE_MASK:
        return rows, columns
    diagonal = columns - rows if mode >= CAUSAL_FROM_END else 0
    if mode in (CAUSAL_FROM_START, CAUSAL_FROM_END):
        return rows, diagonal
    return options.before - diagonal, options.after + diagonal


def _forbidden(mask: Tensor, rows: int, columns: int, options: Options) -> Tensor:
    before, after = _band(rows, columns, options)
    row, column = (torch.arange(count, device=mask.device) for count in (rows, columns))
    ahead = column - row[:, None]
    outside = (ahead > after) | (-ahead > before)
    if options.sparse_mode >= CAUSAL_FROM_START:
        return outside
    return mask[..., :rows, :columns].bool() | outside


def _zeroes_empty_rows(rows: int, columns: int, options: Options) -> bool:
    """CANN also does so unasked, where the sparse mode alone leaves a row empty."""
    before, after = _band(rows, columns, options)
    return options.inner_precise == ZERO_EMPTY_ROWS or after < 0 or before < rows - columns


class _Part(NamedTuple):
    query: Tensor
    key: Tensor  # with a head for each of the query's
    value: Tensor
    weights: Tensor
    kept: Tensor | float  # what dropout multiplies the weights by
    largest: Tensor
    total: Tensor


def _parts(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Iterator[_Part]:
    heads, layout = options.heads, options.layout
    key_heads = _key_heads(query, key, heads, layout)
    kept_bits, used = None, 0
    if options.dropout_mask is not None:
        bit_values = (2 ** torch.arange(8, device=query.device)).to(torch.uint8)
        kept_bits = (options.dropout_mask[:, None] & bit_values).flatten() != 0
    for q, k, v in zip(
        _sequences(query, layout, heads, options.query_ends),
        _sequences(key, layout, key_heads, options.key_ends),
        _sequences(value, layout, key_heads, options.key_ends),
        strict=True,
    ):
        k, v = (x.repeat_interleave(heads // key_heads, 1) for x in (k, v))
        scores = q @ k.mT
        scores = (scores if options.pse is None else scores + options.pse) * options.scale
        attends: Tensor | bool = True
        if options.mask is not None:
            forbidden = _forbidden(options.mask, q.shape[2], k.shape[2], options)
            scores = scores.masked_fill(forbidden, torch.finfo(scores.dtype).min)
            if _zeroes_empty_rows(q.shape[2], k.shape[2], options):
                attends = ~forbidden.all(-1, keepdim=True)
        largest = scores.amax(-1, keepdim=True) if k.shape[2] else scores.sum(-1, keepdim=True)
        powers = (scores - largest.detach()).exp()
        total = powers.sum(-1, keepdim=True)
        kept: Tensor | float = 1.0
        if kept_bits is not None:
            kept = kept_bits[used : used + scores.numel()].view(scores.shape).to(scores.dtype)
            kept, used = kept / options.keep_prob, used + scores.numel()
        yield _Part(q, k, v, powers / total * attends, kept, largest, total)


def _statistics(rows: list[Tensor], query: Tensor, layout: str) -> Tensor:
    """In layout TND, each sequence has a block of its own, head after head."""
    if layout != "TND":
        return rows[0].expand(-1, -1, -1, STATISTICS_WIDTH)
    blocks = [block.reshape(1, -1, query.shape[1], 1).transpose(1, 2) for block in rows]
    return _in_layout(blocks, widened(query), layout).expand(-1, -1, STATISTICS_WIDTH)


def attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    options = Options(*rest)
    parts = list(_parts(query, key, value, options))
    return (
        _in_layout([(p.weights * p.kept) @ p.value for p in parts], query, options.layout),
        _statistics([part.largest for part in parts], query, options.layout),
        _statistics([part.total for part in parts], query, options.layout),
    )


def attend_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    *rest: Any,
    uses_out: bool = False,
) -> tuple[Tensor, ...]:
    """CANN starts from the three saved results; this computes them afresh, but for ``uses_out``."""
    options = Options(*rest)
    layout, key_heads = options.layout, _key_heads(query, key, options.heads, options.layout)
    of_query, of_key, of_value = [], [], []
    incoming = _sequences(grad, layout, options.heads, options.query_ends)
    saved = _sequences(out, layout, options.heads, options.query_ends) if uses_out else incoming
    for part, dy, y in zip(_parts(query, key, value, options), incoming, saved, strict=True):
        of_weights = (dy @ part.value.mT) * part.kept
        along = (dy * y if uses_out else of_weights * part.weights).sum(-1, keepdim=True)
        of_scores = part.weights * (of_weights - along) * options.scale
        of_query.append(of_scores @ part.key)
        of_key.append((of_scores.mT @ part.query).unflatten(1, (key_heads, -1)).sum(2))
        of_value.append(((part.weights * part.kept).mT @ dy).unflatten(1, (key_heads, -1)).sum(2))
    return (
        _in_layout(of_query, query, layout),
        _in_layout(of_key, key, layout),
        _in_layout(of_value, value, layout),
    )


def _attend_gradients(gradients: Any, call: Any, *results: Tensor) -> dict[str, Tensor]:
    if call.pse is not None and call.pse.requires_grad:
        return NotImplemented  # CANN gives the bias no gradient
    options = (getattr(call, name) for name in Options._fields)
    found = npu._attend_backward(gradients[0], call.query, call.key, call.value, *results, *options)
    return dict(zip(("query", "key", "value"), found, strict=True))


def draw_dropout_mask(like: Tensor, count: int, keep_prob: float) -> Tensor:
    """A bit for each of ``count`` weights, set where it is kept, in whole blocks."""
    length = -(-count // DROPOUT_BLOCK_BITS) * DROPOUT_BLOCK_BITS // 8
    kept = torch.rand(length, 8, device=like.device) < keep_prob
    return (kept * 2 ** torch.arange(8, device=like.device)).sum(1).to(torch.uint8)


def _check(holds: Any, problem: str) -> None:
    if not holds:
        raise RuntimeError(f"npu_fusion_attention: {problem}.")


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str) -> None:
    _check(layout == "TND" or layout in LAYOUTS, "input_layout is BSH, SBH, BSND, BNSD or TND")
    batch, _, rank = LAYOUTS.get(layout, (2, 0, 3))
    q, k, v = query.shape, key.shape, value.shape
    _check(len(q) == len(k) == len(v) == rank, "the tensors' ranks do not suit input_layout")
    _check(query.dtype == key.dtype == value.dtype, "query, key and value differ in dtype")
    _check(k[:-1] == v[:-1] and q[batch] == k[batch], "query, key and value differ in shape")
    _check(heads > 0 and q[-1] > 0, "head_num and the size of a head must be positive")
    key_heads = _key_heads(query, key, heads, layout)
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
    rows, columns = ([end - start for start, end in _spans(e)] for e in (query_ends, key_ends))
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
    actual_seq_qlen: Sequence[int] | None,
    actual_seq_kvlen: Sequence[int] | None,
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
        "softmax_layout": softmax_layout,
        "sink": sink,
        "pse in layout TND": pse if packed else None,
        "of a sparse_mode past 4": not BANDED_MASK <= sparse_mode <= BAND_FROM_END,
    }
    refuse_options("npu_fusion_attention", **refused)
    _check(0 < keep_prob <= 1, "keep_prob must be above 0 and at most 1")
    _check_tensors(query, key, value, head_num, layout)
    if atten_mask is None:
        pre_tockens, next_tockens, sparse_mode = ALL_TOKENS, ALL_TOKENS, BANDED_MASK
    query_ends, key_ends = (
        list(ends) if packed and ends is not None else []
        for ends in (actual_seq_qlen, actual_seq_kvlen)
    )
    options = Options(
        *(pse, atten_mask, None, query_ends, key_ends, head_num, layout, scale, keep_prob),
        *(pre_tockens, next_tockens, inner_precise, sparse_mode),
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
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    options, count = options_of(
        *(
            query,
            key,
            value,
            head_num,
            input_layout,
            pse,
            padding_mask,
            atten_mask,
            scale,
            keep_prob,
        ),
        *(pre_tockens, next_tockens, inner_precise, prefix, actual_seq_qlen, actual_seq_kvlen),
        *(sparse_mode, softmax_layout, sink),
    )
    if keep_prob < 1:
        options = options._replace(dropout_mask=npu._dropout_mask(query.detach(), count, keep_prob))
    out, softmax_max, softmax_sum = npu._attend(query, key, value, *options)
    return out, softmax_max, softmax_sum, query.new_empty(0), 0, 0, count


OPERATORS = [
    VendorOperator(
        "npu::npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num,"
        " str input_layout, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,"
        f" float scale=1., float keep_prob=1., int pre_tockens={ALL_TOKENS},"
        f" int next_tockens={ALL_TOKENS}, int inner_precise=0, int[]? prefix=None,"
        " int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0,"
        " bool gen_mask_parallel=True, bool sync=False, str softmax_layout='', Tensor? sink=None)"
        " -> (Tensor, Tensor, Tensor, Tensor, int, int, SymInt)",
        npu_fusion_attention,
        composite=True,
    ),
    VendorOperator(
        f"npu::_attend(Tensor query, Tensor key, Tensor value, {OPTIONS})"
        " -> (Tensor, Tensor, Tensor)",
        attend,
        _attend_gradients,
        saved_results=(0, 1, 2),
        side_results=(1, 2),
    ),
    VendorOperator(
        "npu::_attend_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor out,"
        f" Tensor softmax_max, Tensor softmax_sum, {OPTIONS}) -> (Tensor, Tensor, Tensor)",
        attend_backward,
    ),
    VendorOperator(
        "npu::_dropout_mask(Tensor like, SymInt count, float keep_prob) -> Tensor",
        draw_dropout_mask,
        random=True,
    ),
]
