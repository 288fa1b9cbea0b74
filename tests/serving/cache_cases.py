"""Tokens into and out of a paged cache of 5 blocks of 16."""

import torch
from serving.attention_cases import random
from serving.cases import Case

CASES = []
SLOTS = [17, -1, 0, 79, 33, -1, 18]
NZ = 29


def token_at(cache, slot, in_pieces):
    return cache[slot // 16].select(-2 if in_pieces else 0, slot % 16)


def in_format(torch_npu, cache, packed):
    if not packed or cache.device.type == "cpu":
        return cache
    allowed = getattr(torch.npu.config, "allow_internal_format", False)
    torch.npu.config.allow_internal_format = True
    try:
        return torch_npu.npu_format_cast(cache, NZ)
    finally:
        torch.npu.config.allow_internal_format = allowed


def scatter(name, *blocks, slots=SLOTS, index=torch.int32, packed=False, functional=False, **mode):
    """The two caches are the halves of each block of one tensor, or else tensors of their own."""
    dtype = mode.pop("dtype", torch.float16)
    tokens = random(len(slots), 2, 2, 32, dtype=dtype)
    storage = [random(5, *block, dtype=dtype) for block in blocks]

    def caches(storage):
        return storage if len(storage) == 2 else storage[0].unbind(1)

    def call(torch_npu, tokens, slots, storage):
        storage = [in_format(torch_npu, each, packed) for each in storage]
        arguments = *tokens.unbind(1), *caches(storage), slots
        if functional:
            return torch_npu.npu_scatter_pa_kv_cache_functional(*arguments, **mode), storage
        torch_npu.npu_scatter_pa_kv_cache(*arguments, **mode)
        return storage

    def plain(tokens, _, storage):
        written = [cache.clone() if functional else cache for cache in caches(storage)]
        for pair, slot in zip(tokens, slots, strict=True):
            for cache, token in zip(written, pair, strict=True) if slot >= 0 else ():
                place = token_at(cache, slot, not mode)
                place.copy_(token.view_as(place))
        return (written, storage) if functional else storage

    arguments = tokens, torch.tensor(slots, dtype=index), storage
    CASES.append(Case(f"cache.scatter{name}", call, plain, arguments))


scatter("", (16, 2, 32), (16, 2, 32), cache_mode="Norm")
scatter("_no_tokens", (16, 2, 32), (16, 2, 32), cache_mode="Norm", slots=[])
scatter("_strided", (2, 16, 2, 32), cache_mode=None, index=torch.int64, dtype=torch.bfloat16)
scatter("_functional", (2, 16, 2, 32), cache_mode="Norm", functional=True)
scatter("_nz", (4, 16, 16), (4, 16, 16), packed=True)
scatter("_pieces", (2, 1, 16, 32), (2, 1, 16, 32), dtype=torch.int8)


def gather(name, block, token, lengths, offsets=None, cumulative=False, functional=False):
    table = torch.tensor([[3, 0, 4], [1, 1, 1], [2, 4, 1]], dtype=torch.int32)
    in_pieces = len(token) == 1
    given = torch.tensor([0, *lengths]).cumsum(0) if cumulative else torch.tensor(lengths)

    def call(torch_npu, caches, table, given, outs, offsets):
        operator = getattr(torch_npu, "npu_gather_pa_kv_cache" + "_functional" * functional)
        caches = [in_format(torch_npu, cache, in_pieces) for cache in caches]
        options = {"seq_offset": offsets, "is_seq_lens_cumsum": cumulative}
        return operator(*caches, table, given, *outs, **options) or (), outs

    def plain(caches, table, _, outs, __):
        slots = [
            table[i, (offsets[i] if offsets else 0) // 16 + position // 16] * 16 + position % 16
            for i, length in enumerate(lengths)
            for position in range(length)
        ]
        written = [out.clone() if functional else out for out in outs]
        for cache, out in zip(caches, written, strict=True):
            for row, slot in enumerate(slots):
                out[row] = token_at(cache, slot, in_pieces).reshape(token)
        return written if functional else (), outs

    caches = [random(5, *block), random(5, *block)]
    outs = [random(sum(lengths) + 2, *token), random(sum(lengths) + 2, *token)]
    arguments = caches, table, given.int(), outs, offsets and torch.tensor(offsets).int()
    CASES.append(Case(f"cache.gather{name}", call, plain, arguments))


gather("", (16, 2, 8), (2, 8), [35, 0, 16])
gather("_offsets", (16, 2, 8), (2, 8), [20, 3, 9], [16, 0, 32], cumulative=True, functional=True)
gather("_nz", (4, 16, 16), (64,), [18, 1, 4], [16, 0, 0])
