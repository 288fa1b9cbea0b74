"""Attention to a few chosen keys, and the indexer that chooses them. The key has a single head."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.attention.attend import CAUSAL_FROM_END, spans
from devicehub_npu.fused.attention.paged_cache import read_tokens
from devicehub_npu.fused.common import check, refuse_options, widened

ATTENTION, INDEXER = "npu_sparse_flash_attention", "npu_lightning_indexer"
UNLIMITED = 2**63 - 1
LATENT = 2  # the one attention_mode

#: Takes a sequence's part of a tensor that lies as the query does, or as the key does.
Cut = Callable[[Tensor], Tensor]


def _check(name: str, query: Tensor, key: Tensor, key_layout: str, options: Any) -> None:
    layout, paged = options["layout_query"], key_layout == "PA_BSND"
    check(
        name,
        layout in ("BSND", "TND") and (paged or key_layout == layout),
        f"layouts {layout} and {key_layout} do not go together",
    )
    check(
        name,
        query.dim() == len(layout)
        and key.dim() == (4 if paged else len(layout))
        and key.shape[-2:] == (1, query.shape[-1])
        and key.dtype == query.dtype,
        "the key must have one head, of the size and dtype of the query's",
    )
    check(name, (options["block_table"] is not None) == paged, "PA_BSND alone takes a block table")
    check(
        name,
        options["sparse_mode"] in (0, CAUSAL_FROM_END)
        and options["pre_tokens"] == options["next_tokens"] == UNLIMITED,
        "it has only sparse_mode 0 and 3, and no band",
    )


def _cuts(name: str, x: Tensor, layout: str, lengths: Any, table: Any = None) -> list[Cut]:
    check(name, lengths is not None or layout == "BSND", f"layout {layout} needs the lengths")
    ends = [x.shape[1]] * len(x) if lengths is None else lengths.tolist()
    ranges = spans(ends) if layout == "TND" else [(0, end) for end in ends]
    room = len(x) if layout == "TND" else x.shape[1] * (1 if table is None else table.shape[1])
    check(name, all(a <= b <= room for a, b in ranges), f"the lengths {ends} do not fit")

    def cut(index: int, start: int, end: int, x: Tensor) -> Tensor:
        if table is not None:
            return read_tokens(x, table[index], end)
        return (x if layout == "TND" else x[index])[start:end]

    return [functools.partial(cut, index, *span) for index, span in enumerate(ranges)]


def _sequences(
    name: str, query: Tensor, key: Tensor, key_layout: str, key_lengths: Any, options: Any
) -> Iterator[tuple[Cut, Cut, Tensor]]:
    """Those with queries and keys, each with the column of how many keys its queries can see."""
    of_queries = _cuts(name, query, options["layout_query"], options["actual_seq_lengths_query"])
    of_keys = _cuts(name, key, key_layout, key_lengths, options["block_table"])
    check(name, len(of_queries) == len(of_keys), "queries and keys differ in their sequences")
    for queries, keys in zip(of_queries, of_keys, strict=True):
        rows, columns = len(queries(query)), len(keys(key))
        later = torch.arange(rows - 1, -1, -1, device=query.device)[:, None]
        if rows and columns:
            yield queries, keys, columns - later * (options["sparse_mode"] == CAUSAL_FROM_END)


def _attention_outputs(
    query: Tensor, key: Tensor, value: Any, indices: Tensor, scale: float, **options: Any
) -> tuple[Tensor, ...]:
    refuse_options(ATTENTION, sinks=options["sinks"])
    _check(ATTENTION, query, key, options["layout_kv"], options)
    check(
        ATTENTION,
        options["attention_mode"] == LATENT
        and options["query_rope"] is not None
        and options["key_rope"] is not None,
        "it takes only attention_mode 2, with query_rope and key_rope",
    )
    check(ATTENTION, value is None or value.shape == key.shape, "key and value differ in shape")
    *batch, rows, heads, _ = query.shape
    check(
        ATTENTION,
        indices.shape[:-1] == (*batch, rows, 1) and indices.shape[-1],
        "sparse_indices must have a list for each query",
    )
    statistics = (*batch, 1, rows, heads) if options["return_softmax_lse"] else (0,)
    largest = query.new_zeros(statistics, dtype=torch.float32)
    return query.new_zeros(query.shape), largest, largest.clone()


def sparse_attention(
    query: Tensor, key: Tensor, value: Any, indices: Tensor, scale: float, **options: Any
) -> tuple[Tensor, ...]:
    """An index stands for a run of keys, and the first negative one ends a query's list."""
    out, *statistics = _attention_outputs(query, key, value, indices, scale, **options)
    run = options["sparse_block_size"]
    lying = options["layout_kv"], options["actual_seq_lengths_kv"]
    for queries, keys, visible in _sequences(ATTENTION, query, key, *lying, options):
        q = widened(torch.cat([queries(query), queries(options["query_rope"])], -1))
        k = widened(torch.cat([keys(key), keys(options["key_rope"])], -1))[:, 0]
        lists = queries(indices)[:, 0].long()
        chosen = (lists[..., None] * run + torch.arange(run, device=query.device)).flatten(1)
        used = ((lists < 0).cumsum(1) == 0).repeat_interleave(run, 1) & (chosen < visible)
        chosen, has_keys = chosen * used, used.any(1)[:, None, None]
        scores = (q @ k[chosen].mT * scale).masked_fill(~used[:, None], -math.inf)
        largest = scores.amax(-1, keepdim=True).where(has_keys, 0)
        powers = (scores - largest).exp()
        total = powers.sum(-1, keepdim=True)
        v = widened(keys(key if value is None else value))[:, 0]
        queries(out).copy_(powers / total.where(has_keys, 1) @ v[chosen])
        if options["return_softmax_lse"]:
            for whole, part in zip(statistics, (largest, total), strict=True):
                queries(whole.squeeze(-3)).copy_(part[..., 0])
    return out, *statistics


def _indexer_outputs(
    query: Tensor, key: Tensor, weights: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    _check(INDEXER, query, key, options["layout_key"], options)
    check(INDEXER, weights.shape == query.shape[:-1], "each head of each query needs a weight")
    check(INDEXER, options["sparse_count"] > 0, "sparse_count must be positive")
    shape = (*query.shape[:-2], 1, options["sparse_count"])
    values = query.new_full(shape if options["return_value"] else (0,), -math.inf)
    return query.new_full(shape, -1, dtype=torch.int32), values


def indexer(query: Tensor, key: Tensor, weights: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """The best keys come first. Where a query sees too few, the rest are -1."""
    indices, values = _indexer_outputs(query, key, weights, **options)
    lying = options["layout_key"], options["actual_seq_lengths_key"]
    for queries, keys, visible in _sequences(INDEXER, query, key, *lying, options):
        products = (widened(queries(query)) @ widened(keys(key))[:, 0].T).relu()
        scores = (products * widened(queries(weights))[..., None]).sum(1)
        hidden = torch.arange(scores.shape[1], device=query.device) >= visible
        best, order = scores.masked_fill(hidden, -math.inf).sort(descending=True, stable=True)
        kept = min(options["sparse_count"], scores.shape[1])
        queries(indices)[:, 0, :kept] = order.masked_fill(hidden, -1)[:, :kept]
        if options["return_value"]:
            queries(values)[:, 0, :kept] = best[:, :kept]
    return indices, values


MODE = f"int sparse_mode=3, int pre_tokens={UNLIMITED}, int next_tokens={UNLIMITED}"
OPERATORS = [
    VendorOperator(
        f"npu::{ATTENTION}(Tensor query, Tensor key, Tensor? value, Tensor sparse_indices,"
        " float scale_value, *, Tensor? block_table=None, Tensor? actual_seq_lengths_query=None,"
        " Tensor? actual_seq_lengths_kv=None, Tensor? query_rope=None, Tensor? key_rope=None,"
        f' int sparse_block_size=1, str layout_query="BSND", str layout_kv="BSND", {MODE},'
        " int attention_mode=0, bool return_softmax_lse=False, Tensor? sinks=None)"
        " -> (Tensor, Tensor, Tensor)",
        sparse_attention,
        side_results=(1, 2),
        fake=_attention_outputs,
    ),
    VendorOperator(
        f"npu::{INDEXER}(Tensor query, Tensor key, Tensor weights, *,"
        " Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None,"
        ' Tensor? block_table=None, str layout_query="BSND", str layout_key="BSND",'
        f" int sparse_count=2048, {MODE}, bool return_value=False) -> (Tensor, Tensor)",
        indexer,
        side_results=(0, 1),
        fake=_indexer_outputs,
    ),
]
