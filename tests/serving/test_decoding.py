"""Sampling, rotary embedding and routing on the stand-in: off their kernels, and in combination."""

import pytest
import torch
from on_device import captured, gradients, moved, tensors
from serving.rotary_cases import data, turned
from torch.testing import assert_close

import devicehub

pytestmark = pytest.mark.devices("npu")


@pytest.fixture
def torch_npu(device):
    import torch_npu

    return torch_npu


def ints(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


X, EXPERTS, PLACES = data(3, 8), ints([3, 0], [1, 0], [2, 1]), ints(4, 0, 2, 1, 5, 3)
POSITIONS, CACHE, HEADS = torch.tensor([2, 0, 1]), data(4, 4, seed=1), data(1, 3, 2, 8)
FACTORS = data(1, 3, 1, 8, seed=1), data(1, 3, 1, 8, seed=2)
LATENT = data(1, 1, 3, 12), data(8), data(1, 1, 3, 4), data(1, 1, 3, 4), POSITIONS
LATENT += data(1, 4, 1, 4), data(1, 4, 1, 8)
NO_EXTRAS = None, None, None

#: An A2 has no kernel for these, so each must be declined and not sent to CANN.
DECLINED = [
    ("top_k_top_p", (X[:0], None, ints()), {}),
    ("top_k_top_p", (X.half(), torch.full([3], 0.5)), {}),
    ("mrope", (POSITIONS, X, X, CACHE, 4), {}),
    ("mrope", (POSITIONS[:0], X[:0], X[:0], CACHE, 4), {}),
    ("mrope", (POSITIONS.repeat(3, 1), *[data(3, 32)] * 3, 32), {"mrope_section": [8, 4, 4]}),
    ("apply_rotary_pos_emb", (HEADS, HEADS, *FACTORS), {}),
    ("apply_rotary_pos_emb", [data(1, 3, 1, 64)] * 4, {"rotary_mode": "interleave"}),
    ("interleave_rope", [data(1, 1, 3, 64)] * 3, {}),
    ("kv_rmsnorm_rope_cache", LATENT, {"cache_mode": "PA"}),
    ("moe_gating_top_k", (data(2, 256), 2), {"group_count": 128}),
    ("moe_gating_top_k", (X[:0], 2), {}),
    ("moe_gating_top_k_softmax", (X, None, 0), {}),
    ("moe_init_routing", (X, EXPERTS * 0 + PLACES.view(3, 2), EXPERTS, 0), {}),
    ("moe_init_routing_v2", (X[:0], EXPERTS[:0]), {"expert_num": 4, "quant_mode": 1}),
    ("moe_compute_expert_tokens", (ints(), 2), {}),
    ("moe_finalize_routing", (data(6, 8).half(), *NO_EXTRAS, X[:, :2], PLACES, None), {}),
    ("moe_finalize_routing", (data(6, 8), *NO_EXTRAS, None, PLACES, None, 2, 2), {}),
    ("transpose_batchmatmul", (HEADS[0], HEADS[0]), {"perm_x2": (0, 2, 1)}),
    ("clipped_swiglu", (X[:0],), {}),
    ("gemma_rms_norm", (X.half(), X[0]), {}),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), DECLINED)
def test_a_call_without_a_kernel_gets_the_definition(device, torch_npu, name, args, kwargs):
    function = getattr(torch_npu, f"npu_{name}")
    with devicehub.routes() as routes:
        actual = function(*moved(args, device), **kwargs)
    assert [op for op in routes.decomposed if op.startswith("npu::")]
    assert_close(moved(actual, "cpu"), function(*moved(args, "cpu"), **kwargs))


ROUTED = {"expert_num": 4}
INVALID = [
    ("chunk_gated_delta_rule", [HEADS[0]] * 3, {}, "it needs beta"),
    ("top_k_top_p", (X,), {}, "p, k or both"),
    ("top_k_top_p", (X, X[0]), {}, "an entry for each row"),
    ("top_k_top_p", (X, None, X[:, 0]), {}, "p comes before it"),
    ("mrope", (POSITIONS, X, X, CACHE, 5), {}, "heads . head_size"),
    ("mrope", (POSITIONS[:2], X, X, CACHE, 4), {}, "positions must be"),
    ("mrope", (POSITIONS, X, X, CACHE, 4), {"rotary_mode": "neox"}, "rotary_mode must be"),
    ("mrope", (POSITIONS, X, X, CACHE, 4), {"cache_mode": "paged"}, "cache_mode must be"),
    ("mrope", (POSITIONS.repeat(3, 1), X, X, CACHE, 4), {"mrope_section": [1] * 3}, "add up"),
    ("apply_rotary_pos_emb", (HEADS, HEADS, *FACTORS, "TND"), {}, "three in layout TND"),
    ("apply_rotary_pos_emb", (HEADS, HEADS, *FACTORS, "NTD"), {}, "no such layout"),
    ("kv_rmsnorm_rope_cache", LATENT, {}, "in mode Norm a cache must be"),
    ("kv_rmsnorm_rope_cache", LATENT, {"cache_mode": "paged"}, "cache_mode must be"),
    ("kv_rmsnorm_rope_cache", LATENT, {"cache_mode": "PA_BLK_BNSD"}, "must have 1 entries"),
    ("kv_rmsnorm_rope_cache", LATENT, {"c_kv_offset": X[0]}, "option c_kv_offset"),
    ("moe_gating_top_k", (X, 9), {}, "k must be 1 to 8"),
    ("moe_gating_top_k", (X, 2), {"group_count": 3}, "must divide"),
    ("moe_gating_top_k", (X, 2), {"norm_type": 2}, "must be 0 or 1"),
    ("moe_gating_top_k", (X, 2), {"input_ids": POSITIONS}, "option input_ids"),
    ("moe_gating_top_k_softmax", (X, POSITIONS), {}, "a bool for each token"),
    ("moe_init_routing", (X, PLACES, EXPERTS, 3), {}, "row_idx must have"),
    ("moe_init_routing_v2", (X, EXPERTS), {**ROUTED, "quant_mode": 0}, "a scale and an offset"),
    ("moe_init_routing_v2", (X, EXPERTS), {**ROUTED, "offset": X[0, :1]}, "only quant_mode 0"),
    ("moe_init_routing_v2", (X, EXPERTS), {**ROUTED, "x_dtype": torch.int8}, "x_dtype"),
    ("moe_compute_expert_tokens", (POSITIONS, 3), {}, "int32 vector"),
    ("moe_finalize_routing", (data(6, 8), *NO_EXTRAS, None, PLACES, None, 1), {}, "a stack"),
    ("moe_finalize_routing", (data(6, 8), None, None, X, None, PLACES, None), {}, "a bias needs"),
    ("scatter_nd_update", (X, POSITIONS[:, None], X[0]), {}, "updates must be like"),
    ("transpose_batchmatmul", (HEADS[0], HEADS[0].mT), {"bias": X}, "option bias"),
    ("transpose_batchmatmul", (HEADS[0], HEADS[0].mT), {"batch_split_factor": 2}, "must divide"),
    ("clipped_swiglu", (X,), {"dim": 0}, "must be even"),
]


@pytest.mark.parametrize(("name", "args", "kwargs", "message"), INVALID)
def test_an_invalid_call_says_what_is_wrong(device, torch_npu, name, args, kwargs, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(torch_npu, f"npu_{name}")(*moved(args, device), **moved(kwargs, device))


@pytest.mark.parametrize("halves", [True, False])
def test_atbs_rotary_embedding_works_in_place(device, torch_npu, halves):
    qkv, cache = data(3, 4, 16), data(4, 16, seed=1)
    actual = qkv.to(device)
    with devicehub.routes() as routes:
        inputs = POSITIONS.int().to(device), actual[:, :2], actual[:, 2]
        torch_npu._npu_rotary_embedding(*inputs, 16, cache.to(device), halves)
    assert routes.native["npu::npu_mrope"] == 1
    qkv[:, :3] = turned(qkv[:, :3], *cache[POSITIONS, None].chunk(2, -1), halves)
    assert_close(actual.cpu(), qkv)


def test_a_layer_of_experts_and_its_gradients_are_the_dense_ones(device, torch_npu):
    def routed(x, logits, factors):
        weights, experts, _ = torch_npu.npu_moe_gating_top_k(logits, 2, renorm=1)
        rows, places, counts, _ = torch_npu.npu_moe_init_routing_v2(
            x, experts, expert_num=4, active_expert_range=[1, 4], expert_tokens_num_type=1
        )
        own = factors[1:].repeat_interleave(counts, 0)
        rows = torch_npu.npu_fast_gelu(rows) * torch.nn.functional.pad(own, (0, 0, 0, 6 - len(own)))
        return torch_npu.npu_moe_finalize_routing(rows, x, None, None, weights, places, None, 2)

    def dense(x, logits, factors):
        weights = logits.masked_fill(logits < logits.topk(2).values[:, 1:], -torch.inf).softmax(1)
        return x + x * (1.702 * x).sigmoid() * (weights[:, 1:] @ factors[1:])

    inputs = [data(*shape, seed=3).requires_grad_() for shape in ((3, 8), (3, 4), (4, 8))]
    assert (inputs[1].topk(2).indices == 0).any()  # an expert on another card is chosen
    leaves = moved(inputs, device)
    actual, expected = routed(*leaves), dense(*inputs)
    assert_close(
        moved([actual, gradients(actual, leaves)], "cpu"), [expected, gradients(expected, inputs)]
    )


def test_what_writes_in_place_replays_in_a_graph_and_compiles(device, torch_npu):
    def step(kv, gamma, factor, slots, k_cache, ckv_cache, table):
        query, key = kv[..., :64].clone(), kv[..., 64:128].clone()
        torch_npu.npu_apply_rotary_pos_emb(query, key, factor, factor)
        normal = torch_npu.npu_kv_rmsnorm_rope_cache(
            kv, gamma, factor, factor, slots, k_cache, ckv_cache, cache_mode="PA", is_output_kv=True
        )[3]
        torch_npu.npu_scatter_nd_update_(table, slots[:, None], (query + key).view(2, 64))
        return normal, k_cache.sum(), table.sum(0)

    def inputs(seed, slots):
        shapes = (2, 1, 1, 576), (512,), (2, 1, 1, 64), (1, 16, 1, 64), (1, 16, 1, 512), (16, 64)
        found = [data(*shape, seed=seed, dtype=torch.float16) for shape in shapes]
        return [*found[:3], torch.tensor(slots), *found[3:]]

    def outcome(function, arguments):
        return moved(tensors([function(*arguments), arguments]), "cpu")

    def replay(*arguments):
        graph, results = captured(lambda: step(*arguments))
        for argument, new in zip(arguments, inputs(1, [9, -1]), strict=True):
            argument.copy_(new)
        graph.replay()
        return results

    expected, tolerance = outcome(step, inputs(1, [9, -1])), {"rtol": 2e-3, "atol": 2e-3}
    assert_close(outcome(replay, moved(inputs(0, [3, 4]), device)), expected, **tolerance)
    compiled = torch.compile(step, fullgraph=True)
    assert_close(outcome(compiled, moved(inputs(1, [9, -1]), device)), expected, **tolerance)
