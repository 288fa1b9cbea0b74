"""Inference attention and the paged cache, where their cases do not reach."""

import math

import pytest
import torch
from serving import attention_cases
from serving.attention_cases import COMPRESSED, random, softmax_attention
from torch.testing import assert_close

import devicehub
from devicehub.verdict import mirror

pytestmark = pytest.mark.devices("npu")

CASES = {case.name.removeprefix("infer."): case for case in attention_cases.CASES}
HALF = {"rtol": 1e-2, "atol": 1e-2}


def attend(name, device, **changes):
    import torch_npu

    *inputs, options = CASES[name].arguments
    return torch_npu.npu_fused_infer_attention_score(
        *mirror(inputs, device), **mirror(options | changes, device)
    )


def dense(query, key, value, sees=lambda *_: True):
    wide = query.double(), key.double(), value.double()
    return softmax_attention(*wide, 0.1, sees, None, None)[0].to(query.dtype)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("prefill", {"input_layout": "SBH"}, "no layout SBH"),
        ("prefill", {"input_layout": "BNSD"}, "not in layout BNSD"),
        ("prefill", {"num_heads": 2}, "does not have 2 heads"),
        ("prefill", {"num_key_value_heads": 3}, "must divide"),
        ("prefill", {"actual_seq_lengths": None}, "needs the queries' lengths"),
        ("prefill", {"actual_seq_lengths": [9, 5]}, "decrease or do not fit"),
        ("prefill", {"actual_seq_lengths_kv": [5, 15]}, "into 14 tokens"),
        ("prefill", {"atten_mask": None}, "needs a mask"),
        ("prefill", {"atten_mask": COMPRESSED[:14, :14]}, "2048 by 2048"),
        ("prefill", {"sparse_mode": 9}, "sparse_mode 9"),
        ("prefill", {"query_rope": random(14, 4, 64)}, "come together"),
        ("prefill", {"quant_scale2": torch.ones(1)}, "option quant_scale2"),
        ("window", {"pre_tokens": -2}, "leave no key"),
        ("decode", {"block_size": 128}, "16 tokens, not block_size"),
        ("decode", {"actual_seq_lengths_kv": [5, 33, 17]}, "into 32 tokens"),
        ("decode", {"block_table": torch.zeros(2, 2).int()}, "lacks a row"),
        ("bias", {"pse_shift": random(4, 4, 2, 48)}, "does not cover"),
        ("bias", {"kv_padding_size": torch.zeros(1).long()}, "option kv_padding_size"),
        ("lone_queries", {"atten_mask": COMPRESSED, "sparse_mode": 3}, "does not cover"),
        ("int8_by_token", {"key_antiquant_scale": None}, "int8 with scales"),
        ("int8_by_token", {"key_antiquant_mode": 4}, "antiquant mode 4"),
    ],
)
def test_bad_attention_is_refused_with_its_cause(device, name, changes, message):
    with pytest.raises((RuntimeError, NotImplementedError), match=message):
        attend(name, device, **changes)


@pytest.mark.parametrize(
    ("slots", "options", "message"),
    [
        (3, {}, "do not suit a cache of shape .* in mode PA_NZ"),
        (3, {"cache_mode": "NZ"}, "no mode NZ"),
        (2, {"cache_mode": "Norm"}, "needs a key, a value and a slot"),
        (3, {"cache_mode": "Norm", "seq_lens": torch.ones(1).int()}, "option seq_lens"),
    ],
)
def test_a_bad_scatter_is_refused_with_its_cause(device, slots, options, message):
    import torch_npu

    key, cache = random(3, 2, 32), random(2, 2, 16, 2, 32)
    arguments = mirror((key, key, *cache, torch.arange(slots).int()), device)
    with pytest.raises((RuntimeError, NotImplementedError), match=message):
        torch_npu.npu_scatter_pa_kv_cache(*arguments, **mirror(options, device))


def test_tokens_after_the_last_sequence_get_zeros(device):
    whole, _ = attend("prefill", device)
    lengths = {"actual_seq_lengths": [5], "actual_seq_lengths_kv": [5]}
    out, lse = attend("prefill", device, **lengths, softmax_lse_flag=True)
    assert out[:5].equal(whole[:5])
    assert not out[5:].any()
    assert (lse[5:] == math.inf).all()


def test_room_is_made_for_the_results(device):
    import torch_npu

    query, _, value, options = mirror(CASES["decode"].arguments, device)
    names = "input_layout", "block_table", "num_heads", "num_key_value_heads"
    room = torch_npu._npu_fused_infer_attention_score_infer_output(
        query, value, softmax_lse_flag=True, **{name: options[name] for name in names}
    )
    results = attend("decode", device, softmax_lse_flag=True)
    assert [(x.shape, x.dtype) for x in room] == [(x.shape, x.dtype) for x in results]
    out, lse = torch_npu._npu_fused_infer_attention_score_v2_infer_output(query, query)
    assert (out.shape, lse.shape) == (query.shape, (0,))


@pytest.mark.parametrize("form", ["function", "operator", "compiled"])
def test_out_is_written_and_returned(device, form):
    import torch_npu

    query, key, value, options = mirror(CASES["prefill"].arguments, device)
    owner = torch.ops.npu if form == "operator" else torch_npu

    def write(out):
        inputs = {"query": query, "key": key, "value": value}
        return owner.npu_fused_infer_attention_score.out(**inputs, **options, out=out)

    if form == "compiled":
        write = torch.compile(write, backend="aot_eager", fullgraph=True)
    expected, _ = attend("prefill", device)
    out = [torch.zeros_like(expected), torch.empty(1, device=device)]
    assert write(out)[0] is out[0]
    assert out[0].equal(expected)


def decode_step(query, key, caches, slots, table, length):
    import torch_npu

    key_cache, value_cache = caches.unbind(1)
    torch_npu.npu_scatter_pa_kv_cache(key, -key, key_cache, value_cache, slots, cache_mode="Norm")
    return torch_npu.npu_fused_infer_attention_score(
        *(query, key_cache.flatten(2), value_cache.flatten(2)),
        **{"input_layout": "TND", "num_heads": 4, "num_key_value_heads": 2, "scale": 0.1},
        **{"block_table": table, "block_size": 16},
        **{"actual_seq_lengths": [1], "actual_seq_lengths_kv": [length]},
    )[0]


def assert_decodes(step, device, dtype, blocks=4):
    queries, keys = random(4, 1, 4, 16, dtype=dtype), random(4, 1, 2, 16, dtype=dtype)
    caches = torch.full((blocks, 2, 16, 2, 16), math.nan, dtype=dtype, device=device)
    table = torch.tensor([[3]], dtype=torch.int32, device=device)
    torch.npu.reset_peak_memory_stats()
    for i, (query, key) in enumerate(zip(queries, keys, strict=True)):
        slots = torch.tensor([48 + i], dtype=torch.int32, device=device)
        out = step(query.to(device), key.to(device), caches, slots, table, i + 1)
        assert_close(out.cpu(), dense(query, keys[: i + 1, 0], -keys[: i + 1, 0]), **HALF)
    return caches.nbytes


def test_a_cache_with_gaps_is_never_copied(device):
    before = torch.npu.memory_allocated()
    with torch.inference_mode(), devicehub.routes() as routes:
        size = assert_decodes(decode_step, device, torch.float16, blocks=1024)
    assert torch.npu.max_memory_allocated() - before < 1.1 * size
    assert not [op for op in routes.decomposed if op.startswith("npu::")]


def test_the_definitions_serve_what_cann_refuses(device):
    with devicehub.routes() as routes:
        assert_decodes(decode_step, device, torch.float32)
    assert len({op for op in routes.decomposed if op.startswith("npu::")}) == 2


def test_compiled_steps_write_to_the_cache(device):
    step = torch.compile(decode_step, backend="aot_eager", fullgraph=True)
    assert_decodes(step, device, torch.float16)


def test_attention_has_a_gradient(device):
    import torch_npu

    inputs, grad = random(3, 1, 2, 3, 16).requires_grad_(), random(1, 2, 3, 16)
    ours = torch_npu.npu_prompt_flash_attention(
        *inputs.to(device), num_heads=2, input_layout="BNSD"
    )
    exact = torch.nn.functional.scaled_dot_product_attention(*inputs.double(), scale=1.0)
    assert_close(*(torch.autograd.grad(out, inputs, grad.to(out)) for out in (ours, exact)), **HALF)


@pytest.mark.parametrize("latent", [False, True])
def test_atbs_paged_attention(device, latent):
    import torch_npu

    size, key_heads, lengths = 576 if latent else 32, 1 if latent else 2, [18, 3]
    query, keys = random(2, 4, size), [random(length, key_heads, size) for length in lengths]
    values = [key[..., :512] if latent else key.flip(0) for key in keys]
    table = torch.tensor([[2, 0], [1, -1]], dtype=torch.int32, device=device)
    slots = torch.tensor([*range(32, 48), 0, 1, 16, 17, 18], dtype=torch.int32, device=device)
    tokens = [torch.cat(each).to(device) for each in (keys, values)]
    caches = [x.new_full((3, 16, *x.shape[1:]), math.nan) for x in tokens]
    torch_npu._npu_reshape_and_cache(*tokens, *caches, slots)
    out = tokens[1].new_empty(2, 4, tokens[1].shape[2])
    options = key_heads, 4, 0.1, table, torch.tensor(lengths, dtype=torch.int32)
    with devicehub.routes() as routes:
        if latent:
            torch.ops.atb._npu_paged_attention_mla(query.to(device), caches[0], *options, 512, out)
        else:
            arguments = query.to(device), *caches, *options, out
            workspace = torch_npu._npu_paged_attention_get_workspace(*arguments)
            torch_npu._npu_paged_attention(*arguments, workspace=workspace)
    assert not [op for op in routes.decomposed if op.startswith("npu::")]
    assert_close(out.cpu(), torch.cat([*map(dense, query[:, None], keys, values)]), **HALF)


@pytest.mark.parametrize(
    ("dtype", "masked"), [(torch.float16, -math.inf), (torch.bfloat16, 1), (torch.float16, None)]
)
def test_atbs_flash_attention(device, dtype, masked):
    import torch_npu

    lengths = [4, 1, 6]
    inputs = [random(11, heads, 16, dtype=dtype) for heads in (4, 2, 2)]
    out = torch.empty(11, 4, 16, dtype=dtype, device=device)
    rest = torch.tensor(lengths, dtype=torch.int32), 0.1, 4, 2, out
    if masked is None:
        torch_npu._npu_flash_attention_unpad(*mirror(inputs, device), *rest)
    else:
        mask = torch.full((8, 8), masked, dtype=dtype).triu(1)
        torch_npu._npu_flash_attention(*mirror((*inputs, mask), device), *rest)
    sequences = zip(*(x.split(lengths) for x in inputs), strict=True)
    expected = [dense(*each, lambda i, j: masked is None or j <= i) for each in sequences]
    assert_close(out.cpu(), torch.cat(expected), **HALF)
