"""Inference attention. A case starts from plain sequences, and lays them out for the operator.

Whatever the operator must not read is NaN, or for an int8 cache a large number.
"""

import itertools
import math

import torch
from serving.cases import Case

CASES = []
COMPRESSED = torch.ones(2048, 2048, dtype=torch.int8).triu(1)
RAGGED = [(5, 5), (1, 19), (7, 40), (2, 2)]  # each sequence's queries and keys
DECODING = [(1, 5), (1, 32), (1, 17)]
GENERATOR = torch.Generator().manual_seed(0)
FUSED = "npu_fused_infer_attention_score"
#: What each operator calls the arguments of the first.
RENAMED = {
    FUSED: {},
    f"{FUSED}_v2": {
        "actual_seq_lengths": "actual_seq_qlen",
        "actual_seq_lengths_kv": "actual_seq_kvlen",
        "num_heads": "num_query_heads",
        "scale": "softmax_scale",
        "softmax_lse_flag": "return_softmax_lse",
        "key_antiquant_scale": "dequant_scale_key",
        "value_antiquant_scale": "dequant_scale_value",
    },
    "npu_prompt_flash_attention": {"scale": "scale_value"},
    "npu_incre_flash_attention": {
        "scale": "scale_value",
        "actual_seq_lengths": None,
        "actual_seq_lengths_kv": "actual_seq_lengths",
    },
}
_, V2, PROMPT, INCRE = RENAMED


def random(*shape, dtype=torch.float16):
    if dtype == torch.int8:
        return torch.randint(-9, 10, shape, dtype=dtype, generator=GENERATOR)
    return torch.randn(shape, generator=GENERATOR).to(dtype)


def unread(like):
    return math.nan if like.is_floating_point() else 127


def laid_out(sequences, layout, padding=None):
    """From a [position, head, feature] for each sequence."""
    if "T" in layout:
        packed = torch.cat(sequences)
        return packed if layout == "TND" else packed.transpose(0, 1).contiguous()
    padding = unread(sequences[0]) if padding is None else padding
    x = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=padding)
    if layout == "BSH":
        return x.flatten(2)
    return x.permute(["BSND".index(axis) for axis in layout]).contiguous()


def block_table(lengths, size):
    """Blocks out of order, and -1 where a sequence needs no more."""
    counts = [-(-length // size) for length in lengths]
    blocks = torch.randperm(sum(counts) + 2, generator=GENERATOR).int()[2:].split(counts)
    return torch.nn.utils.rnn.pad_sequence(blocks, batch_first=True, padding_value=-1)


def paged(sequences, table, size, layout):
    """As vLLM's are, the cache is every other block of its storage."""
    like = sequences[0]
    cache = like.new_full((int(table.max()) + 2, 2, size, *like.shape[1:]), unread(like))
    for blocks, sequence in zip(table, sequences, strict=True):
        for position, token in enumerate(sequence):
            cache[blocks[position // size], 1, position % size] = token
    if layout == "NZ":
        cache = cache.unflatten(-1, (-1, 32 // like.itemsize))
    return (cache.flatten(3) if layout == "BSH" else cache.movedim(2, -2).contiguous())[:, 1]


def softmax_attention(query, key, value, scale, sees, bias, sinks):
    """The output and the logsumexp of one sequence, a query at a time."""
    out = query.new_zeros(*query.shape[:2], value.shape[2])
    lse = query.new_full((*query.shape[:2], 1), math.inf)
    shared = torch.arange(query.shape[1]) // (query.shape[1] // key.shape[1])
    for row in range(len(query)):
        if not (seen := [column for column in range(len(key)) if sees(row, column)]):
            continue
        scores = (key[seen][:, shared] * query[row]).sum(-1) * scale
        powers = (scores if bias is None else scores + bias[:, row, seen].T).exp()
        total = powers.sum(0) + (0 if sinks is None else sinks.double().exp())
        out[row] = ((powers / total)[..., None] * value[seen][:, shared]).sum(0)
        lse[row, :, 0] = total.log()
    return out, lse


def attention(
    name,
    layout,
    lengths,
    *,
    operator=FUSED,
    heads=(4, 2),
    sizes=(16, 16),
    dtype=torch.float16,
    pages=None,
    rope=False,
    sees=lambda batch, row, column, ahead: True,
    dequantize=None,
    into=False,
    **options,
):
    """``sees`` gets how far a key is ahead of a query, when both are counted from the end."""
    of_input, of_output = layout.split("_")[0], layout.split("_")[-1]
    rows, columns = zip(*lengths, strict=True)
    stored = torch.int8 if dequantize else dtype
    queries = [random(count, heads[0], sizes[0] + 64 * rope, dtype=dtype) for count in rows]
    keys = [random(count, heads[1], sizes[0] + 64 * rope, dtype=stored) for count in columns]
    values = [random(count, heads[1], sizes[1], dtype=stored) for count in columns]
    packed, scale = "T" in layout, sizes[0] ** -0.5
    options |= {
        "actual_seq_lengths": list(itertools.accumulate(rows) if packed else rows),
        "actual_seq_lengths_kv": list(
            itertools.accumulate(columns) if packed and not pages else columns
        ),
        **{"num_heads": heads[0], "num_key_value_heads": heads[1]},
        **{"input_layout": layout, "scale": scale},
    }
    if pages:
        options |= {"block_table": block_table(columns, pages[1]), "block_size": pages[1]}

    def as_keys(parts):
        if pages:
            return paged(parts, options["block_table"], pages[1], pages[0])
        return laid_out(parts, of_input)

    query, key = laid_out([x[..., : sizes[0]] for x in queries], of_input, 0), keys
    if rope:
        options["query_rope"] = laid_out([x[..., sizes[0] :] for x in queries], of_input, 0)
        options["key_rope"] = as_keys([x[..., sizes[0] :] for x in keys])
        key = [x[..., : sizes[0]] for x in keys]
    named = {RENAMED[operator].get(each, each): given for each, given in options.items()}
    named.pop(None, None)

    def plain(*_):
        found, bias = [], options.get("pse_shift")
        for batch, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
            k, v = dequantize(batch, k, v) if dequantize else (k, v)

            def visible(row, column, batch=batch):
                return sees(batch, row, column, column - columns[batch] - row + rows[batch])

            mine = None if bias is None else bias[batch % len(bias)]
            wide = q.double(), k.double(), v.double()
            found.append(
                softmax_attention(*wide, scale, visible, mine, named.get("learnable_sink"))
            )
        outs, lses = zip(*found, strict=True)
        out = laid_out(outs, of_output, 0).to(dtype)
        lse = laid_out(lses, "TND" if packed else "BNSD", math.inf).float()
        return (out, lse) if options.get("softmax_lse_flag") else out

    def call(torch_npu, query, key, value, named):
        function = getattr(torch_npu, operator)
        if into:
            largest = getattr(torch_npu, f"_{operator}_get_max_workspace")
            workspace = largest(query, key, value, **named)
            # vLLM passes such a placeholder for a logsumexp that it does not want.
            lse = query.new_empty(*query.shape[:2], 1, dtype=torch.float32)
            found = [torch.empty_like(query), lse if into == "both" else query.new_empty(1)]
            function.out(query, key, value, **named, workspace=workspace, out=found)
        else:
            found = function(query, key, value, **named)
        return found if options.get("softmax_lse_flag") or operator in (PROMPT, INCRE) else found[0]

    CASES.append(Case(f"infer.{name}", call, plain, (query, as_keys(key), as_keys(values), named)))


def band(before, after, mode=4):
    return {
        "sees": lambda batch, row, column, ahead: -before <= ahead <= after,
        **{"atten_mask": COMPRESSED, "sparse_mode": mode},
        **({"pre_tokens": before, "next_tokens": after} if mode == 4 else {}),
    }


def masked(*shape, batch_axis=True, empty_row=None):
    mask = random(*shape) > 0.5
    mask[..., 0] = False
    if empty_row is not None:
        mask[..., empty_row, :] = True
    by_batch = mask.reshape(shape[0] if batch_axis else 1, -1, shape[-1])
    return {
        "sees": lambda batch, row, column, _: not by_batch[batch % len(by_batch), row, column],
        "atten_mask": mask,
    }


CAUSAL, LSE, BF16 = band(math.inf, 0, mode=3), {"softmax_lse_flag": True}, torch.bfloat16

# As vLLM calls it.
attention("prefill", "TND", [(5, 5), (9, 9)], **CAUSAL, block_size=128)
attention("chunked", "TND", RAGGED, pages=("BSH", 16), **CAUSAL, **LSE)
attention("decode", "TND", DECODING, pages=("BSH", 16), dtype=BF16)
attention("window", "TND", RAGGED, pages=("BNSD", 16), **band(3, 0))
attention("window_both_ways", "TND", RAGGED, **band(2, 1))
attention("padded_requests", "TND", [(2, 9), (0, 4), (3, 0), (4, 2)], **CAUSAL, **LSE)
attention("into", "TND", RAGGED, pages=("BSH", 16), **CAUSAL, into=True)
attention("v2_into", "TND", RAGGED, operator=V2, pages=("NZ", 16), **LSE, into="both")
SINKS = {"operator": V2, "learnable_sink": random(4, dtype=BF16) + 2, "dtype": BF16}
attention("sinks", "TND", RAGGED, pages=("BSH", 16), **band(6, 0), **SINKS, **LSE)

# Latent attention: the prefill, and the decoding with one wide head for all.
attention("latent_prefill", "TND", RAGGED, sizes=(128, 128), rope=True, **CAUSAL, **LSE)
attention("narrower_values", "NTD_TND", RAGGED, sizes=(192, 128), **LSE)
LATENT = {"operator": V2, "heads": (4, 1), "sizes": (512, 512), "rope": True}
attention("latent_decode", "BNSD_NBSD", DECODING, pages=("BNSD", 16), **LATENT)
attention("latent_pieces", "BSND_NBSD", DECODING, pages=("NZ", 16), **LATENT)
attention("latent_drafts", "TND_NTD", RAGGED, pages=("BSH", 32), **LATENT, **CAUSAL, **LSE)

# Padded layouts.
attention("bias", "BSH", RAGGED, pse_shift=random(4, 4, 8, 48), **masked(4, 1, 8, 48), **LSE)
attention("turned", "BNSD_BSND", RAGGED, **masked(7, 40, batch_axis=False))
attention("turned_back", "BSH_BNSD", RAGGED, sizes=(64, 64), **masked(1, 7, 40))
attention("empty_row", "BSND", RAGGED, **masked(4, 7, 40, empty_row=1), inner_precise=2, **LSE)
FROM_START = {"atten_mask": COMPRESSED.bool()[None], "sparse_mode": 2}
attention("from_start", "BNSD", RAGGED, sees=lambda _, row, column, __: column <= row, **FROM_START)
attention(
    *("banded_mask", "BNSD", RAGGED),
    sees=lambda _, row, column, __: -2 <= column - row <= 1,
    **{"atten_mask": torch.zeros(7, 40, dtype=torch.uint8), "pre_tokens": 2, "next_tokens": 1},
)
# With one query a sequence, a matrix has a row for each, and the band counts for nothing.
attention("lone_queries", "BNSD", DECODING, sizes=(20, 20), **masked(3, 32), next_tokens=0)

attention("prompt", "BNSD", RAGGED, operator=PROMPT, sizes=(20, 20), pse_shift=random(1, 4, 7, 40))
attention("prompt_precise", "BSH", RAGGED, operator=PROMPT, **CAUSAL | {"sparse_mode": 13})
attention(
    *("prompt_default_band", "BSND", DECODING),
    operator=PROMPT,
    sees=lambda _, row, column, __: column <= row,
    atten_mask=torch.zeros(1, 32, dtype=torch.bool),
)
attention("incre", "BSH", DECODING, operator=INCRE, pse_shift=random(3, 4, 1, 32), **masked(3, 32))
attention("incre_paged", "BNSD", DECODING, operator=INCRE, pages=("BNSD", 16))

# An int8 cache.
BY_CHANNEL, OFFSETS = random(2, 2, 1, 32).abs() / 8, random(2, 2, 1, 32)
BY_TOKEN, WIDE = random(2, 3, 32).abs().float() / 8, random(2, 2, 1, 128, dtype=BF16).abs() / 8
attention(
    *("int8_offsets", "BNSD", DECODING),
    dequantize=lambda _, *pair: [
        (x.double() + OFFSETS[i, :, 0]) * BY_CHANNEL[i, :, 0] for i, x in enumerate(pair)
    ],
    **{"operator": INCRE, "sizes": (32, 32)},
    **{"antiquant_scale": BY_CHANNEL, "antiquant_offset": OFFSETS},
)
attention(
    *("int8_by_token", "BSH", DECODING),
    dequantize=lambda batch, *pair: [
        x * BY_TOKEN[i, batch, : len(x), None, None] for i, x in enumerate(pair)
    ],
    **{"sizes": (32, 32), "key_antiquant_mode": 1, "value_antiquant_mode": 1},
    **{"key_antiquant_scale": BY_TOKEN[:1], "value_antiquant_scale": BY_TOKEN[1:]},
)
attention(
    *("int8_pieces", "BNSD", DECODING),
    dequantize=lambda _, *pair: [x.double() * WIDE[i, :, 0] for i, x in enumerate(pair)],
    **{"operator": V2, "sizes": (128, 128), "dtype": BF16, "pages": ("NZ", 128)},
    **{"key_antiquant_scale": WIDE[0], "value_antiquant_scale": WIDE[1], "inner_precise": 1},
)


def merging(name, dtype, with_lse):
    """Attention to three parts of the keys, one of them empty, merges into attention to all."""
    query, key, value = (random(count, 2, 16).double() for count in (3, 9, 9))

    def part(first, end):
        found = softmax_attention(
            query, key, value, 0.25, lambda _, j: first <= j < end, None, None
        )
        return found[0].flatten(0, 1).to(dtype), found[1].flatten().float()

    def call(torch_npu, outs, lses):
        return torch_npu.npu_attention_update(lses, outs, int(with_lse))[: 1 + with_lse]

    parts = tuple(zip(part(0, 2), part(2, 2), part(2, 9), strict=True))
    CASES.append(Case(f"infer.{name}", call, lambda *_: part(0, 9)[: 1 + with_lse], parts))


merging("merge", torch.float32, with_lse=True)
merging("merge_output", torch.float16, with_lse=False)
