"""Small steps of generating a token, beside loops and einsum."""

import itertools

import torch
from serving.cases import Case
from serving.quantized import nz
from serving.rotary_cases import data


def filtered(torch_npu, logits, p, k):
    return torch_npu.npu_top_k_top_p(logits, p, k)


def filtered_plainly(logits, p, k):
    """The likeliest tokens stay, until they make up p of what top-k has left."""
    out = torch.full_like(logits, -torch.inf)
    for i, row in enumerate(logits):
        least = row.min() if k is None else row.topk(k[i]).values[-1]
        kept = [j for j in row.argsort(stable=True).flip(0) if row[j] >= least]
        total = 0
        for j, chance in zip(kept, row[kept,].double().softmax(0), strict=True):
            out[i, j] = row[j]
            total += chance
            if p is not None and total >= p[i]:
                break
    return out


def scatter(name, cache, indices, in_place=True):
    """The cache has gaps between its rows."""

    def call(torch_npu, cache, indices, updates):
        function = torch_npu.npu_scatter_nd_update_ if in_place else torch_npu.npu_scatter_nd_update
        return function(cache[::2], indices, updates), cache

    def plain(cache, indices, updates):
        out = cache[::2] if in_place else cache[::2].clone()
        rows = indices.flatten(0, -2).tolist()
        for index, update in zip(rows, updates.flatten(0, indices.dim() - 2), strict=True):
            if min(index) >= 0:
                out[tuple(index)] = update
        return out, cache

    updates = data(*indices.shape[:-1], *cache.shape[indices.shape[-1] :], seed=1) * 20
    return Case(f"scatter_nd_update.{name}", call, plain, (cache, indices, updates.to(cache.dtype)))


def products(name, equation, x, weight, packed=False, **options):
    def call(torch_npu, x, weight):
        weight = nz(torch_npu, weight) if packed else weight
        return torch_npu.npu_transpose_batchmatmul(x, weight, **options)

    def plain(x, weight):
        out = torch.einsum(equation, x.float(), weight.float()).to(x.dtype)
        parts = options.get("batch_split_factor")
        return torch.stack(out.flatten(1).chunk(parts, 1)) if parts else out

    return Case(f"transpose_batchmatmul.{name}", call, plain, (x, weight))


def delta_rule(name, g):
    """Two key heads serve four value heads, in sequences of three tokens and of two."""

    def call(torch_npu, q, k, v, beta, states, lengths, g):
        return torch_npu.npu_chunk_gated_delta_rule(
            q, k, v, beta=beta, initial_state=states, actual_seq_lengths=lengths, scale=0.5, g=g
        )

    def plain(*tensors):
        q, k, v, beta, states = (x.float() for x in tensors[:5])
        out = torch.empty_like(v)
        for (t, sequence), head in itertools.product(enumerate([0, 0, 0, 1, 1]), range(4)):
            key, strength, state = k[t, head // 2], beta[t, head], states[sequence, head]
            decay, erased = 1 if g is None else g[t, head].exp(), strength * key.outer(key)
            state.copy_(decay * state @ (torch.eye(8) - erased) + strength * v[t, head].outer(key))
            out[t, head] = state @ q[t, head // 2] / 2
        return out.bfloat16(), states.bfloat16()

    floats = data(5, 2, 8), data(5, 2, 8, seed=1) / 3, data(4, 5, 6).transpose(0, 1)
    floats += data(5, 4).sigmoid(), data(2, 4, 6, 8)
    arguments = *(x.bfloat16() for x in floats), torch.tensor([3, 2], dtype=torch.int32), g
    return Case(f"chunk_gated_delta_rule.{name}", call, plain, arguments)


LOGITS, WEIGHT, TOKENS_FIRST = data(4, 24), data(4, 16, 32, seed=1), {"perm_x1": (1, 0, 2)}
P, K = torch.tensor([0.9, 0.0, 0.5, 1.0]), torch.tensor([5, 24, 1, 9], dtype=torch.int32)

CASES = [
    delta_rule("decaying", -data(5, 4, seed=2).sigmoid()),
    delta_rule("lasting", None),
    Case("top_k_top_p.both", filtered, filtered_plainly, (LOGITS, P, K)),
    Case("top_k_top_p.ties", filtered, filtered_plainly, (LOGITS.round().half(), None, K)),
    Case(
        "top_k_top_p.strided",
        *(filtered, filtered_plainly, (data(24, 4).bfloat16().T, P.bfloat16(), None)),
    ),
    scatter("padding", data(8, 3).bfloat16(), torch.tensor([[2], [-1], [0]], dtype=torch.int32)),
    scatter("only_padding", data(4, 3), torch.tensor([[-1]])),
    scatter("copy", data(6, 4, 2).char(), torch.tensor([[[2, 1], [0, 3]]]), in_place=False),
    products("heads_first", "bmk,bkn->mbn", data(4, 3, 16).bfloat16(), WEIGHT.bfloat16()),
    products("parts", "mbk,bkn->mbn", data(3, 4, 16), WEIGHT, **TOKENS_FIRST, batch_split_factor=2),
    products("turned", "mbk,bnk->mbn", data(3, 4, 32), WEIGHT, **TOKENS_FIRST, perm_x2=(0, 2, 1)),
    products("packed", "mbk,bkn->mbn", data(3, 4, 16).half(), WEIGHT.half(), True, **TOKENS_FIRST),
]
