"""The arithmetic of inference attention, for whichever of torch_npu's operators was called."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from devicehub_npu.fused.attention import attend
from devicehub_npu.fused.attention.paged_cache import read_tokens
from devicehub_npu.fused.common import check, widened

#: A letter for each axis: batch, head (N), position (S), feature (D). H is N and D in one, and T
#: is the positions of all sequences. After an underscore comes the output's layout.
LAYOUTS = (
    *("BSH", "BSND", "BNSD", "NSD", "TND", "NTD", "TND_NTD", "NTD_TND"),
    *("BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
)
COMPRESSED_MASK = (2048, 2048)
BY_CHANNEL, BY_TOKEN = 0, 1


class Scaling(NamedTuple):
    """An int8 cache holds ``x / scale - offset``."""

    scale: Tensor | None = None
    offset: Tensor | None = None
    mode: int = BY_CHANNEL


class Request(NamedTuple):
    name: str
    query: Tensor
    key: Tensor
    value: Tensor
    layouts: str
    heads: int
    key_heads: int
    scale: float = 1.0
    sparsity: attend.Sparsity = attend.Sparsity(attend.WHOLE_MASK, 0, 0)
    bias: Tensor | None = None
    mask: Tensor | None = None
    query_lengths: Sequence[int] | None = None
    key_lengths: Sequence[int] | None = None
    table: Tensor | None = None
    block_size: int = 0
    ropes: tuple[Any, Any] = (None, None)
    sinks: Tensor | None = None
    scalings: tuple[Scaling, Scaling] = (Scaling(), Scaling())
    zeroes_empty_rows: bool = False
    #: Whether a sequence of one query counts as a step of decoding.
    may_decode: bool = True

    @property
    def layout(self) -> str:
        return self.layouts.partition("_")[0]

    @property
    def packed(self) -> bool:
        return "T" in self.layout

    def check(self, holds: Any, problem: str) -> None:
        check(self.name, holds, problem)

    def by_heads(self, x: Tensor, layout: str, heads: int) -> Tensor:
        """A view with the axes BNSD. A packed layout is a single batch."""
        self.check(x.dim() == len(layout), f"{list(x.shape)} is not in layout {layout}")
        if layout[-1] == "H" and x.shape[-1] % heads == 0:
            x, layout = x.unflatten(-1, (heads, x.shape[-1] // heads)), "BSND"
        self.check(
            "N" in layout and x.shape[layout.index("N")] == heads,
            f"{list(x.shape)} in layout {layout} does not have {heads} heads",
        )
        if "B" not in layout:
            x, layout = x[None], "B" + layout.replace("T", "S")
        return x.permute([layout.index(axis) for axis in "BNSD"])

    def key_sizes(self, x: Tensor) -> Sequence[int]:
        """As BNSD. A cache's batch is its blocks."""
        if self.table is None:
            return self.by_heads(x, self.layout, self.key_heads).shape
        pieces = x.shape[2] if x.dim() == 5 else 1
        x = x[:, :, 0] if x.dim() == 5 else x
        *others, size = self.by_heads(x, "BSH" if x.dim() == 3 else "BNSD", self.key_heads).shape
        return [*others, size * pieces]


def outline(r: Request) -> tuple[list[int], list[int]]:
    """The shapes of the output and the logsumexp."""
    r.check(r.layouts in LAYOUTS, f"there is no layout {r.layouts}")
    r.check(
        r.heads > 0 and r.key_heads > 0 and r.heads % r.key_heads == 0,
        "the number of the key's heads must divide the query's",
    )
    batch, heads, rows, _ = r.by_heads(r.query, r.layout, r.heads).shape
    size = r.key_sizes(r.value)[3]
    sizes = {"B": batch, "N": heads, "S": rows, "T": rows, "D": size, "H": heads * size}
    of_lse = [rows, heads, 1] if r.packed else [batch, heads, rows, 1]
    return [sizes[axis] for axis in r.layouts.rpartition("_")[2]], of_lse


def _check_tensors(r: Request) -> None:
    query = r.by_heads(r.query, r.layout, r.heads).shape
    key, value = r.key_sizes(r.key), r.key_sizes(r.value)
    r.check(list(key[:3]) == list(value[:3]), "key and value differ in more than a head's size")
    for x, scaling in zip((r.key, r.value), r.scalings, strict=True):
        due = r.query.dtype if scaling.scale is None else torch.int8
        r.check(x.dtype == due, "key and value must have the query's dtype, or be int8 with scales")
        if scaling.mode not in (BY_CHANNEL, BY_TOKEN):
            raise NotImplementedError(f"devicehub's {r.name} has no antiquant mode {scaling.mode}.")
    r.check(key[3] == query[3], "the heads of query and key differ in size")
    r.check((r.ropes[0] is None) == (r.ropes[1] is None), "query_rope and key_rope come together")
    r.check(r.sinks is None or r.sinks.shape == (r.heads,), "there must be a sink for each head")
    r.check(r.query_lengths or not r.packed, f"layout {r.layout} needs the queries' lengths")
    r.check(r.key_lengths or (r.table is None and not r.packed), "the keys' lengths are missing")
    if r.table is None:
        r.check(key[0] == query[0], "query and key differ in batch size")
    else:
        r.check(r.table.dim() == 2, "block_table must be a matrix")
        r.check(key[2] == r.block_size, f"the cache's blocks have {key[2]} tokens, not block_size")


def _check_mode(r: Request) -> None:
    mode, before, after = r.sparsity
    if mode not in range(attend.BAND_FROM_END + 1):
        raise NotImplementedError(f"devicehub's {r.name} does not have sparse_mode {mode}.")
    r.check(r.mask is not None or mode == attend.BANDED_MASK, f"sparse_mode {mode} needs a mask")
    if r.mask is None:
        return
    r.check(not r.mask.is_floating_point(), "atten_mask must be bool, int8 or uint8")
    r.check(
        mode < attend.CAUSAL_FROM_START or r.mask.squeeze().shape == COMPRESSED_MASK,
        f"sparse_mode {mode} takes a mask of 2048 by 2048",
    )
    r.check(
        mode not in (attend.BANDED_MASK, attend.BAND_FROM_END) or before >= -after,
        "pre_tokens and next_tokens leave no key to attend to",
    )


def _spans(r: Request, given: Any, count: int, room: int, packed: bool) -> list[slice]:
    """Packed sequences are given by their ends. A single length serves all the others."""
    ends = list(given or [room])
    ends = ends * count if len(ends) == 1 and not packed else ends
    r.check(len(ends) >= count, f"there are {len(ends)} lengths for {count} sequences")
    spans = attend.spans(ends[:count]) if packed else [(0, end) for end in ends[:count]]
    r.check(
        all(start <= end <= room for start, end in spans),
        f"the lengths {ends} {'decrease or ' * packed}do not fit into {room} tokens",
    )
    return [slice(*span) for span in spans]


def _keys(r: Request, x: Tensor, index: int, span: slice) -> Tensor:
    """One sequence's, as NSD."""
    if r.table is None:
        return r.by_heads(x, r.layout, r.key_heads)[0 if r.packed else index, :, span]
    # In each of a cache's layouts here, the token is the last axis but one.
    tokens = read_tokens(x.movedim(-2, 1), r.table[index], span.stop)
    return tokens.reshape(span.stop, r.key_heads, -1).transpose(0, 1)


def _dequantized(r: Request, x: Tensor, scaling: Scaling, index: int, count: int) -> Tensor:
    if scaling.scale is None:
        return widened(x)

    def spread(factor: Tensor) -> Tensor:
        if scaling.mode == BY_TOKEN:
            return factor.reshape(count, -1, 1)[index, : x.shape[1]].float()
        r.check(factor.numel() in (1, x[:, 0].numel()), "a scale is single, or by channel")
        return factor.reshape(r.key_heads if factor.numel() > 1 else 1, 1, -1).float()

    return (x if scaling.offset is None else x + spread(scaling.offset)) * spread(scaling.scale)


def _part_of(r: Request, x: Tensor, index: int, count: int, rows: int, columns: int) -> Tensor:
    """A sequence's corner of a bias or a mask."""
    r.check(
        x.dim() == 4 and len(x) in (1, count) and x.shape[2] >= rows and x.shape[3] >= columns,
        f"a bias or mask of shape {list(x.shape)} does not cover {count} sequences"
        f" of {rows} queries and {columns} keys",
    )
    return x[index % len(x), :, :rows, :columns]


def _sequence(r: Request, index: int, count: int, rows: slice, columns: slice) -> list[Tensor]:
    """The output and the logsumexp, as NSD."""

    def products(query: Tensor, key: Tensor) -> Tensor:
        query = widened(r.by_heads(query, r.layout, r.heads)[0 if r.packed else index, :, rows])
        return (query.unflatten(0, (r.key_heads, -1)) @ key[:, None].mT.to(query)).flatten(0, 1)

    key, value = (
        _dequantized(r, _keys(r, x, index, columns), scaling, index, count)
        for x, scaling in zip((r.key, r.value), r.scalings, strict=True)
    )
    scores = products(r.query, key)
    if r.ropes[0] is not None:
        scores = scores + products(r.ropes[0], _keys(r, r.ropes[1], index, columns))
    scores, (_, height, width), empty = scores * r.scale, scores.shape, None
    if r.bias is not None:
        scores = scores + _part_of(r, r.bias, index, count, height, width)
    if (mask := r.mask) is not None:
        if r.sparsity.mode < attend.CAUSAL_FROM_START:
            mask = _part_of(r, mask, index, count, height, width)
        forbidden = r.sparsity.forbidden(mask, height, width)
        scores = scores.masked_fill(forbidden, torch.finfo(torch.float32).min)
        if r.zeroes_empty_rows or r.sparsity.empties_rows(height, width):
            empty = forbidden.all(-1, keepdim=True)
    if r.sinks is not None:  # a sink takes a share of the weight, and has no value
        scores = torch.cat([scores, r.sinks.to(scores).view(-1, 1, 1).expand(-1, height, 1)], -1)
    weights = scores.softmax(-1)[..., :width].unflatten(0, (r.key_heads, -1))
    out, lse = (weights @ value[:, None].to(weights)).flatten(0, 1), scores.logsumexp(-1, True)
    if empty is None:
        return [out, lse]
    return [out.masked_fill(empty, 0), lse.masked_fill(empty, math.inf)]


def compute(r: Request) -> tuple[Tensor, Tensor]:
    """A query that has no keys, or is only padding, gets zeros and an infinite logsumexp."""
    of_out, of_lse = outline(r)
    _check_tensors(r)
    out = r.query.new_zeros(of_out)
    lse = r.query.new_full(of_lse, math.inf, dtype=torch.float32)
    batch, _, height, size = r.by_heads(r.query, r.layout, r.heads).shape
    lone = r.may_decode and height == 1
    plain = r.layouts in ("BSH", "BSND", "BNSD") and r.ropes[0] is None
    if lone and plain and size == r.key_sizes(r.value)[3]:
        # For a step of decoding, CANN ignores these.
        whole = attend.Sparsity(attend.WHOLE_MASK, 0, 0)
        r = r._replace(sparsity=whole, query_lengths=None, zeroes_empty_rows=False)
        r.check(r.mask is None or not r.mask.is_floating_point(), "atten_mask must be bool or int8")
    else:
        _check_mode(r)
    if r.mask is not None and r.mask.dim() < 4:
        # With one query a sequence, a matrix has a row for each of them.
        mask = r.mask if r.mask.dim() == 3 else r.mask.unsqueeze(int(lone))
        r = r._replace(mask=mask[:, None])
    if not r.query.numel() or not r.key.numel():
        return out, lse

    count = len(r.query_lengths or ()) if r.packed else batch
    room = r.key_sizes(r.key)[2] * (1 if r.table is None else r.table.shape[1])
    r.check(r.table is None or len(r.table) >= count, "block_table lacks a row for a sequence")
    all_rows = _spans(r, r.query_lengths, count, height, r.packed)
    all_columns = _spans(r, r.key_lengths, count, room, r.packed and r.table is None)
    results = (out, r.layouts.rpartition("_")[2]), (lse, "TND" if r.packed else "BNSD")
    for index, (rows, columns) in enumerate(zip(all_rows, all_columns, strict=True)):
        if rows.start == rows.stop or columns.start == columns.stop:
            continue
        parts = _sequence(r, index, count, rows, columns)
        for (result, layout), part in zip(results, parts, strict=True):
            r.by_heads(result, layout, r.heads)[0 if r.packed else index, :, rows] = part
    return out, lse
