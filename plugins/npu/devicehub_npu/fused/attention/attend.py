"""The operators inside fused attention. A mask is true where a key is left out, unlike torch's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from devicehub.plugin import BackwardCall, VendorOperator
from devicehub_npu.fused.common import widened

npu = torch.ops.npu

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
    by_token: bool  # in layout TND, the softmax's statistics lie as the queries do


OPTIONS = (
    "Tensor? pse, Tensor? mask, Tensor? dropout_mask, int[] query_ends, int[] key_ends, int heads,"
    " str layout, float scale, float keep_prob, int before, int after, int inner_precise,"
    " int sparse_mode, bool by_token=False"
)


def spans(ends: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise([0, *ends]))


def _sequences(x: Tensor, layout: str, heads: int, ends: list[int]) -> list[Tensor]:
    """Batches of equally long sequences, as [batch, head, position, feature]."""
    if layout == "TND":
        return [widened(x[start:end]).transpose(0, 1)[None] for start, end in spans(ends)]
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


def key_head_count(query: Tensor, key: Tensor, heads: int, layout: str) -> int:
    if layout in ("BSH", "SBH"):
        return key.shape[2] * heads // query.shape[2]
    return key.shape[2 if layout == "BSND" else 1]


class Sparsity(NamedTuple):
    mode: int
    before: int
    after: int

    def band(self, rows: int, columns: int) -> tuple[int, int]:
        """The keys that query ``i`` may attend to lie from ``i - before`` to ``i + after``."""
        if self.mode == WHOLE_MASK:
            return rows, columns
        diagonal = columns - rows if self.mode >= CAUSAL_FROM_END else 0
        if self.mode in (CAUSAL_FROM_START, CAUSAL_FROM_END):
            return rows, diagonal
        return min(self.before - diagonal, rows), min(self.after + diagonal, columns)

    def forbidden(self, mask: Tensor, rows: int, columns: int) -> Tensor:
        before, after = self.band(rows, columns)
        row, column = (torch.arange(count, device=mask.device) for count in (rows, columns))
        ahead = column - row[:, None]
        outside = (ahead > after) | (-ahead > before)
        if self.mode >= CAUSAL_FROM_START:
            return outside
        return mask[..., :rows, :columns].bool() | outside

    def empties_rows(self, rows: int, columns: int) -> bool:
        """Whether the mode alone leaves a query no key. CANN then zeroes such rows unasked."""
        before, after = self.band(rows, columns)
        return after < 0 or before < rows - columns


class _Part(NamedTuple):
    query: Tensor
    key: Tensor  # with a head for each of the query's
    value: Tensor
    weights: Tensor
    kept: Tensor | float  # what dropout multiplies the weights by
    largest: Tensor
    total: Tensor


def _parts(
    query: Tensor, key: Tensor, value: Tensor, options: Options, saved: Iterator[Any] | None = None
) -> Iterator[_Part]:
    """``saved`` gives each part's softmax maximum and sum, in place of those of its own keys."""
    heads, layout = options.heads, options.layout
    key_heads = key_head_count(query, key, heads, layout)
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
            sparsity = Sparsity(options.sparse_mode, options.before, options.after)
            rows, columns = q.shape[2], k.shape[2]
            forbidden = sparsity.forbidden(options.mask, rows, columns)
            scores = scores.masked_fill(forbidden, torch.finfo(torch.float32).min)
            if options.inner_precise == ZERO_EMPTY_ROWS or sparsity.empties_rows(rows, columns):
                attends = ~forbidden.all(-1, keepdim=True)
        if saved:
            largest, total = next(saved)
            powers = (scores - largest).exp()
        else:
            largest = scores.amax(-1, keepdim=True) if k.shape[2] else scores.sum(-1, keepdim=True)
            powers = (scores - largest.detach()).exp()
            total = powers.sum(-1, keepdim=True)
        kept: Tensor | float = 1.0
        if kept_bits is not None:
            kept = kept_bits[used : used + scores.numel()].view(scores.shape).to(scores.dtype)
            kept, used = kept / options.keep_prob, used + scores.numel()
        yield _Part(q, k, v, powers / total * attends, kept, largest, total)


def _statistics(rows: list[Tensor], query: Tensor, options: Options) -> Tensor:
    """In layout TND, unless they lie by token, each sequence has a block, head after head."""
    if options.layout != "TND":
        return rows[0].expand(-1, -1, -1, STATISTICS_WIDTH)
    if not options.by_token:
        rows = [block.reshape(1, -1, options.heads, 1).transpose(1, 2) for block in rows]
    return _in_layout(rows, widened(query), "TND").expand(-1, -1, STATISTICS_WIDTH)


def _rows(statistics: Tensor, options: Options) -> list[Tensor]:
    """The inverse of ``_statistics``."""
    first = statistics[..., :1]
    if options.layout != "TND":
        return [first]
    blocks = _sequences(first, "TND", options.heads, options.query_ends)
    return blocks if options.by_token else [x.transpose(1, 2).reshape(x.shape) for x in blocks]


def attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    options = Options(*rest)
    parts = list(_parts(query, key, value, options))
    return (
        _in_layout([(p.weights * p.kept) @ p.value for p in parts], query, options.layout),
        _statistics([part.largest for part in parts], query, options),
        _statistics([part.total for part in parts], query, options),
    )


def _fake_attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Tracing the definition is slow, and would tie a compiled graph to the lengths."""
    options = Options(*rest)
    if options.layout == "TND":
        by_row = [query.shape[0], options.heads]
    else:
        batch, position, _ = LAYOUTS[options.layout]
        by_row = [query.shape[batch], options.heads, query.shape[position]]
    out = query.new_empty(*query.shape[:-1], query.shape[-1] * value.shape[-1] // key.shape[-1])
    largest = widened(query).new_empty(*by_row, STATISTICS_WIDTH)
    return out, largest, torch.empty_like(largest)


def attend_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    *rest: Any,
) -> tuple[Tensor, ...]:
    """The three saved results may cover more keys than these, as in ring attention."""
    options = Options(*rest)
    layout, key_heads = options.layout, key_head_count(query, key, options.heads, options.layout)
    of_query, of_key, of_value = [], [], []
    incoming = _sequences(grad, layout, options.heads, options.query_ends)
    results = _sequences(out, layout, options.heads, options.query_ends)
    saved = zip(_rows(softmax_max, options), _rows(softmax_sum, options), strict=True)
    parts = _parts(query, key, value, options, saved)
    for part, dy, y in zip(parts, incoming, results, strict=True):
        of_weights = (dy @ part.value.mT) * part.kept
        along = (dy * y).sum(-1, keepdim=True)
        of_scores = part.weights * (of_weights - along) * options.scale
        of_query.append(of_scores @ part.key)
        of_key.append((of_scores.mT @ part.query).unflatten(1, (key_heads, -1)).sum(2))
        of_value.append(((part.weights * part.kept).mT @ dy).unflatten(1, (key_heads, -1)).sum(2))
    return (
        _in_layout(of_query, query, layout),
        _in_layout(of_key, key, layout),
        _in_layout(of_value, value, layout),
    )


def draw_dropout_mask(like: Tensor, count: int, keep_prob: float) -> Tensor:
    """A bit for each of ``count`` weights, set where it is kept, in whole blocks."""
    length = -(-count // DROPOUT_BLOCK_BITS) * DROPOUT_BLOCK_BITS // 8
    kept = torch.rand(length, 8, device=like.device) < keep_prob
    return (kept * 2 ** torch.arange(8, device=like.device)).sum(1).to(torch.uint8)


OPERATORS = [
    VendorOperator(
        f"npu::_attend(Tensor query, Tensor key, Tensor value, {OPTIONS})"
        " -> (Tensor, Tensor, Tensor)",
        attend,
        side_results=(1, 2),
        fake=_fake_attend,
        # CANN gives the bias no gradient. If it needs one, the definition is differentiated.
        backward_call=BackwardCall(
            "npu::_attend_backward",
            ("grad", "query", "key", "value", "result0", "result1", "result2", *Options._fields),
            ("query", "key", "value"),
        ),
    ),
    VendorOperator(
        "npu::_attend_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor out,"
        f" Tensor softmax_max, Tensor softmax_sum, {OPTIONS}) -> (Tensor, Tensor, Tensor)",
        attend_backward,
        fake=lambda _, *tensors: tuple(x.new_empty(x.shape) for x in tensors[:3]),
    ),
    VendorOperator(
        "npu::_dropout_mask(Tensor like, SymInt count, float keep_prob) -> Tensor",
        draw_dropout_mask,
        random=True,
    ),
]
