"""Attention to chosen keys, and the indexer that chooses them."""

import itertools
import math

import torch
from serving.attention_cases import block_table, laid_out, paged, random, softmax_attention
from serving.cases import Case

CASES = []
ROWS, COLUMNS = [3, 1, 2], [9, 21, 2]


def lying(layout, key_layout):
    """How to lay out the keys, and the options that go with that."""
    table = block_table(COLUMNS, 16) if key_layout == "PA_BSND" else None

    def as_keys(parts):
        if table is None:
            return laid_out(parts, key_layout)
        return paged(parts, table, 16, "BSH").unflatten(2, (1, -1)).contiguous()

    def lengths(counts, layout):
        return torch.tensor([*itertools.accumulate(counts)] if layout == "TND" else counts).int()

    options = {"layout_query": layout, "block_table": table}
    options["actual_seq_lengths_query"] = lengths(ROWS, layout)
    return as_keys, lengths(COLUMNS, key_layout), options


def visible(batch, row, mode):
    return COLUMNS[batch] - (ROWS[batch] - 1 - row if mode == 3 else 0)


def attention(name, layout, key_layout, run=1, mode=3, statistics=False):
    queries, keys = [random(n, 2, 576) for n in ROWS], [random(n, 1, 576) for n in COLUMNS]
    lists = [[[4, 0, 2, -1], [0, 1, -1, 3], [3, 2, 1, 0]], [[5, 1, 3, 0]], [[0, -1, -1, -1]] * 2]
    as_keys, key_lengths, options = lying(layout, key_layout)
    options |= {"layout_kv": key_layout, "actual_seq_lengths_kv": key_lengths}
    options |= {"sparse_block_size": run, "sparse_mode": mode, "return_softmax_lse": statistics}
    options["query_rope"] = laid_out([x[..., 512:] for x in queries], layout)
    options["key_rope"] = as_keys([x[..., 512:] for x in keys])

    def call(torch_npu, query, key, indices, options):
        out, largest, total = torch_npu.npu_sparse_flash_attention(
            query, key, key, indices, 0.04, attention_mode=2, **options
        )
        return (out, (largest + total.log())[0, :, :, None]) if statistics else out

    def plain(*_):
        found = []
        for batch, (q, k) in enumerate(zip(queries, keys, strict=True)):

            def sees(row, column, batch=batch):
                listed = itertools.takewhile(lambda index: index >= 0, lists[batch][row])
                return column // run in listed and column < visible(batch, row, mode)

            wide = q.double(), k.double(), k[..., :512].double()
            found.append(softmax_attention(*wide, 0.04, sees, None, None))
        out, lse = (laid_out(parts, layout, 0) for parts in zip(*found, strict=True))
        return (out.half(), lse.float()) if statistics else out.half()

    indices = laid_out([torch.tensor(each).int()[:, None] for each in lists], layout, -1)
    query, key = laid_out([x[..., :512] for x in queries], layout), [x[..., :512] for x in keys]
    CASES.append(Case(f"sparse.{name}", call, plain, (query, as_keys(key), indices, options)))


attention("attention_paged", "TND", "PA_BSND", run=2)
attention("attention_statistics", "TND", "TND", run=4, mode=0, statistics=True)
attention("attention_padded", "BSND", "BSND")


def indexer(name, layout, key_layout, mode=3, with_values=False):
    queries, keys = [random(n, 16, 128) for n in ROWS], [random(n, 1, 128) for n in COLUMNS]
    weights = [random(n, 16) for n in ROWS]
    as_keys, key_lengths, options = lying(layout, key_layout)
    options |= {"layout_key": key_layout, "actual_seq_lengths_key": key_lengths}
    options |= {"sparse_count": 8, "sparse_mode": mode, "return_value": with_values}

    def call(torch_npu, query, key, weights, options):
        return torch_npu.npu_lightning_indexer(query, key, weights, **options)[: 1 + with_values]

    def plain(*_):
        indices = [torch.full((n, 1, 8), -1, dtype=torch.int32) for n in ROWS]
        values = [torch.full((n, 1, 8), -math.inf).half() for n in ROWS]
        for batch, (q, k, w) in enumerate(zip(queries, keys, weights, strict=True)):
            for row in range(len(q)):
                seen = k[: visible(batch, row, mode), 0].double()
                scores = [w[row].double() @ (q[row].double() @ key).relu() for key in seen]
                best = torch.stack(scores).topk(min(8, len(seen)))
                values[batch][row, 0, : len(best[0])], indices[batch][row, 0, : len(best[0])] = best
        found = laid_out(indices, layout, -1), laid_out(values, layout, -math.inf)
        return found[: 1 + with_values]

    arguments = laid_out(queries, layout), as_keys(keys)
    by_head = laid_out([w[..., None] for w in weights], layout)[..., 0]
    CASES.append(Case(f"sparse.{name}", call, plain, (*arguments, by_head, options)))


indexer("indexer_paged", "TND", "PA_BSND")
indexer("indexer_scores", "BSND", "BSND", mode=0, with_values=True)
