import pytest
import torch
from ecosystem import fused_cases
from on_device import captured
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import devicehub

pytestmark = pytest.mark.devices("npu")

CASES = fused_cases.cases()


@pytest.fixture
def torch_npu(device):
    import torch_npu

    return torch_npu


def each_case(dtype=torch.float32):
    return fused_cases.cases(dtype).items()


def assert_same(name, actual, expected, **tolerance):
    assert_close(actual, expected, msg=lambda text: f"{name}: {text}", **tolerance)


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_definitions(device, torch_npu, name):
    with devicehub.routes() as routes:
        actual = fused_cases.run(torch_npu, CASES[name], device)
    assert_close(actual, fused_cases.run(torch_npu, CASES[name], "cpu"))
    assert not [op for op in routes.decomposed if op.startswith("npu::")]
    assert all(result.is_contiguous() for result in actual[:1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_within_a_few_roundings(device, torch_npu, dtype):
    for name, case in each_case(dtype):
        actual = fused_cases.run(torch_npu, case, device)
        on_cpu = fused_cases.run(torch_npu, case, "cpu")
        assert [t.dtype for t in actual] == [t.dtype for t in on_cpu], name
        exact = fused_cases.run(torch_npu, case, "cpu", dtype=torch.float64)
        for result, wanted in zip(actual, exact, strict=True):
            # The maximum of an empty row is the lowest number of its dtype.
            result, wanted = (t.double().clamp(min=-1e30) for t in (result, wanted))
            scale = wanted[wanted > -1e30].abs().max().item() if wanted.numel() else 0
            assert_same(name, result, wanted, rtol=0, atol=3 * torch.finfo(dtype).eps * scale)


def test_a_declined_call_gives_the_same_results(device, torch_npu):
    devicehub.use(device.type, fallback="allow")
    for name, case in each_case(torch.float64):
        with devicehub.routes() as routes:
            actual = fused_cases.run(torch_npu, case, device)
        assert not [op for op in routes.native if op.startswith("npu::")]
        assert_same(name, actual, fused_cases.run(torch_npu, case, "cpu"))


def test_written_gradients_are_those_of_the_definitions(device, torch_npu):
    for name, case in each_case(torch.float64):
        written = fused_cases.run(torch_npu, case, "cpu")
        with torch.autograd.forward_ad.dual_level():  # makes the definitions run under autograd
            derived = fused_cases.run(torch_npu, case, "cpu")
        assert_same(name, written, derived)


def test_fake_tensors_get_the_shapes_and_dtypes(device, torch_npu):
    for name, case in each_case(torch.bfloat16):
        if name == "grouped_split":
            continue  # its shapes are the values of group_list
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(device), case[1:3])
        function = getattr(torch_npu, case.function)
        real = function(*args, **kwargs)
        with FakeTensorMode() as mode, devicehub.routes() as routes:
            args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
            fake = function(*args, **kwargs)
        outline = lambda t: (t.shape, t.dtype, t.stride(), t.device)  # noqa: E731
        assert tree_map_only(torch.Tensor, outline, fake) == tree_map_only(
            torch.Tensor, outline, real
        ), name
        assert not [op for op in routes.native if op.startswith("npu::")]


def test_definitions_agree_with_torchs_own_layers(device, torch_npu):
    x, gamma = torch.randn(2, 4, 6, 8), torch.randn(8)
    assert_close(torch_npu.npu_rms_norm(x, gamma, 0.1)[0], F.rms_norm(x, [8], gamma, 0.1))
    left, right = x.chunk(2, -1)
    assert_close(torch_npu.npu_swiglu(x), F.silu(left) * right)
    assert_close(torch_npu.npu_geglu(x, approximate=0)[0], left * F.gelu(right))
    cos, sin = torch.randn(2, 1, 1, 6, 8)
    turned = torch.cat([-right, left], -1)
    assert_close(torch_npu.npu_rotary_mul(x, cos, sin), x * cos + turned * sin)
    key, value = torch.randn(2, 2, 2, 6, 8)
    mask = torch.ones(6, 6, dtype=torch.bool).triu(1)
    assert_close(
        torch_npu.npu_fusion_attention(x, key, value, 4, "bnsd", atten_mask=mask, scale=0.5)[0],
        F.scaled_dot_product_attention(x, key, value, is_causal=True, scale=0.5, enable_gqa=True),
    )


def test_an_expert_layer_matches_a_loop_over_tokens(device, torch_npu):
    tokens, weights = torch.randn(9, 8), torch.randn(4, 8, 8)
    probs, experts = torch.randn(9, 4).softmax(-1).topk(2)
    expected = (torch.einsum("ti,tkio->tko", tokens, weights[experts]) * probs[..., None]).sum(1)
    sizes = experts.flatten().bincount(minlength=4).to(device)
    permuted, places = torch_npu.npu_moe_token_permute(tokens.to(device), experts.to(device))
    (products,) = torch_npu.npu_grouped_matmul(
        [permuted], [weights.to(device)], group_list=sizes, group_list_type=1, split_item=2
    )
    actual = torch_npu.npu_moe_token_unpermute(products, places, probs.to(device))
    assert_close(actual.cpu(), expected)


@pytest.mark.parametrize("name", ["grouped", "attention_packed"])
def test_rows_outside_every_group_are_zero(device, torch_npu, name):
    shorter = {"group_list": torch.tensor([2, 2, 5])} if name == "grouped" else {}
    shorter = shorter or {"actual_seq_qlen": [2, 2, 7], "actual_seq_kvlen": [4, 6, 11]}
    case = CASES[name]._replace(kwargs={**CASES[name].kwargs, **shorter})
    actual = fused_cases.run(torch_npu, case, device)
    assert not actual[0][-2:].any()
    assert_close(actual, fused_cases.run(torch_npu, case, "cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_attention_dropout_uses_one_mask_in_both_directions(device, torch_npu, dtype):
    devicehub.use(device.type, fallback="allow")
    zeros = torch.zeros(2, 2, 32, 32, dtype=dtype, device=device)
    value = torch.eye(32, dtype=dtype, device=device).repeat(2, 2, 1, 1).requires_grad_()

    def weights():
        return torch_npu.npu_fusion_attention(zeros, zeros, value, 2, "BNSD", keep_prob=0.75)[0]

    torch.manual_seed(1)
    first, second = weights(), weights()
    assert_close(first.detach().cpu().unique(), torch.tensor([0, 1 / 32 / 0.75], dtype=dtype))
    assert (first != 0).float().mean().item() == pytest.approx(0.75, abs=0.04)
    assert not first.equal(second)
    first.sum().backward()
    assert_close(value.grad[..., 0], first.detach().sum(2))
    torch.manual_seed(1)
    assert first.equal(weights())


def test_a_learned_bias_and_a_rotation_matrix_get_gradients(device, torch_npu):
    case = CASES["attention_with_bias"]
    pse = case.kwargs["pse"].clone().requires_grad_()
    learned = case._replace(kwargs={**case.kwargs, "pse": pse})
    rotated = CASES["rotary"]._replace(kwargs={"rotate": torch.randn(16, 16)})
    for case in (learned, rotated):
        actual = fused_cases.run(torch_npu, case, device)
        assert actual[-1].any()
        assert_close(actual, fused_cases.run(torch_npu, case, "cpu"))


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("place", ["cpu", "npu"])
def test_apply_adam_w_follows_torchs_optimizer(device, torch_npu, place, amsgrad):
    expected = torch.randn(5, 3)
    var = expected.clone().to(place).T.contiguous().T.requires_grad_()
    m, v, largest = (torch.zeros(5, 3, device=place) for _ in range(3))
    optimizer = torch.optim.AdamW([expected], 0.1, (0.8, 0.9), 1e-2, 0.3, amsgrad)
    for step in range(4):
        expected.grad = torch.randn(5, 3) / (1 + 3 * step)
        optimizer.step()
        version = var._version
        with devicehub.routes() as routes:
            torch_npu.npu_apply_adam_w(
                *(0.8**step, 0.9**step, 0.1, 0.3, 0.8, 0.9, 1e-2, expected.grad.to(place)),
                *(largest, amsgrad, False),
                out=(var, m, v),
            )
        assert var._version > version
        assert routes.native["npu::_adam_w_"] == (place == "npu")
    assert_close(var.detach().cpu(), expected)


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD"])
def test_fused_optimizers_follow_torchs(device, torch_npu, name):
    weights = [torch.ones(6, device=place, requires_grad=True) for place in ("cpu", device)]
    plain = getattr(torch.optim, name)(weights[:1], lr=0.1, weight_decay=0.1)
    fused = getattr(torch_npu.optim, f"NpuFused{name}")(weights[1:], lr=0.1, weight_decay=0.1)
    for step in range(3):
        for weight in weights:
            weight.grad = torch.arange(6.0, device=weight.device) - step
        norm = torch.nn.utils.clip_grad_norm_(weights[:1], 2.0)
        assert_close(fused.clip_grad_norm_fused_(2.0).cpu(), norm)
        plain.step()
        fused.step()
    assert_close(weights[1].cpu(), weights[0])


def test_operators_are_in_torch_ops_too(device, torch_npu):
    for name in (
        "attention_packed_causal",
        "grouped_by_sizes",
        "grouped_weight_list",
        "dtype_cast",
    ):
        actual = fused_cases.run(torch.ops.npu, CASES[name], device)
        assert_same(name, actual, fused_cases.run(torch_npu, CASES[name], device))


def test_a_layer_of_them_compiles_whole(device, torch_npu):
    def layer(x, gamma, cos):
        q = torch_npu.npu_rotary_mul(torch_npu.npu_rms_norm(x, gamma)[0], cos, cos)
        return torch_npu.npu_swiglu(torch_npu.npu_fusion_attention(q, q, x, 2, "BSND")[0])

    compiled = torch.compile(layer, fullgraph=True)
    for length in (3, 5):  # the second length makes the shapes symbolic
        shapes = [(2, length, 2, 8), (8,), (1, length, 1, 8)]
        inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
        results = []
        for function in (layer, compiled):
            with devicehub.routes() as routes:
                out = function(*inputs)
                results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
            assert routes.native["npu::_attend_backward"] == 1
        assert_close(*results)


def test_attention_dropout_differs_between_replays_of_a_graph(device, torch_npu):
    x = torch.randn(1, 8, 2, 8, device=device)
    graph, out = captured(
        lambda: torch_npu.npu_fusion_attention(x, x, x, 2, "BSND", keep_prob=0.5)[0]
    )
    graph.replay()
    first = out.cpu()
    with torch.profiler.profile() as profiler:
        graph.replay()
    assert first.isfinite().all() and not first.equal(out.cpu())
    assert "[npu] graph replay" in [row.key for row in profiler.key_averages()]


INVALID = [
    ("rms_norm", {1: torch.ones(15)}, "must be the end of"),
    ("rms_norm", {0: torch.ones(2, 16, dtype=torch.int32)}, "floating-point"),
    ("add_rms_norm", {1: torch.ones(1, 16)}, "one shape"),
    ("rotary", {"rotary_mode": "quarter"}, "rotary_mode"),
    ("rotary", {1: torch.ones(1, 1, 4, 8)}, "size"),
    ("swiglu", {0: torch.ones(3, 5)}, "must be even"),
    ("geglu", {"approximate": 2}, "approximate"),
    ("attention_unmasked", {3: 3}, "head"),
    ("attention_unmasked", {4: "NSD"}, "input_layout"),
    ("attention_unmasked", {"keep_prob": 0.0}, "keep_prob"),
    ("attention_unmasked", {"sink": torch.ones(4)}, "option sink"),
    ("attention_band", {"sparse_mode": 6}, "sparse_mode past 4"),
    ("attention_band", {"atten_mask": torch.ones(5, 7, dtype=torch.bool)}, "2048"),
    ("attention_BSH", {"atten_mask": torch.ones(5, 7)}, "bool"),
    ("attention_packed", {"actual_seq_qlen": [2, 10]}, "running totals"),
    ("permute", {"padded_mode": True}, "padded_mode"),
    ("permute", {0: torch.ones(4, 8)}, "indices"),
    ("unpermute_weighted", {2: torch.ones(4, 2)}, "probs"),
    ("grouped", {"scale": [torch.ones(3, 4)]}, "option scale"),
    ("grouped", {"group_list": torch.tensor([2, 7])}, "one weight"),
    ("grouped_weight_list", {"group_list": [3, 9]}, "within 7"),
]


@pytest.mark.parametrize(("name", "changes", "message"), INVALID)
def test_an_invalid_call_says_what_is_wrong(device, torch_npu, name, changes, message):
    case = CASES[name]
    args = tuple(changes.get(index, value) for index, value in enumerate(case.args))
    kwargs = {**case.kwargs, **{k: value for k, value in changes.items() if isinstance(k, str)}}
    with pytest.raises(RuntimeError, match=message):
        fused_cases.run(torch_npu, case._replace(args=args, kwargs=kwargs), device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("with_bias", [False, True])
def test_linear_reads_an_nz_weight_as_it_is(device, torch_npu, dtype, with_bias):
    x, weight, bias = (torch.randint(-3, 4, s).to(dtype) for s in [(2, 5, 17), (33, 17), (33,)])
    bias = bias if with_bias else None
    nz = torch_npu.npu_format_cast(weight.to(device), torch_npu.Format.FRACTAL_NZ)
    on_card = x.to(device).requires_grad_()
    with devicehub.routes() as routes:
        out = F.linear(on_card, nz, bias.to(device) if with_bias else None)
        out.sum().backward()
    # CANN's product would read float32 in blocks of another width, so it gets a temporary.
    assert ("devicehub::repack" in routes.native) == (dtype == torch.float32)
    assert torch_npu.get_npu_format(nz) == torch_npu.Format.FRACTAL_NZ
    assert_close(out.cpu(), F.linear(x, weight, bias))
    assert_close(on_card.grad.cpu(), weight.sum(0).expand_as(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_products_of_nz_tensors_are_right_too(device, torch_npu, dtype):
    a, b, c = torch.randint(-3, 4, (3, 20, 20)).to(dtype)
    products = [
        lambda a, b, c: b @ a,
        lambda a, b, c: b @ b,
        lambda a, b, c: a @ b[:, 2:],
        lambda a, b, c: a[:, :10] @ b[:10],
        lambda a, b, c: a.view(10, 40) @ b.view(40, 10),
        lambda a, b, c: c.addmm(a, b, beta=2, alpha=3),
        lambda a, b, c: c[:, :1].addmm(a, b.T),
        lambda a, b, c: c[0].addmm(a, b, beta=2, alpha=3),
        lambda a, b, c: (c / 0).addmm(a, b, beta=0, alpha=2),
        lambda a, b, c: b.addmm(a, b),
        lambda a, b, c: c.clone().addmm_(a, b),
    ]
    nz = torch_npu.npu_format_cast(b.to(device), 29)
    for product in products:
        assert_close(product(a.to(device), nz, c.to(device)).cpu(), product(a, b, c))
