"""The loss, the routing and attention's gradient, against computations that share no code."""

import itertools

import pytest
import torch
from on_device import captured
from torch.nn import functional as F
from torch.testing import assert_close

import devicehub

pytestmark = pytest.mark.devices("npu")


@pytest.fixture
def torch_npu(device):
    import torch_npu

    return torch_npu


@pytest.mark.parametrize("place", ["cpu", "npu"])
def test_the_loss_is_torchs(device, torch_npu, place):
    choices = ("none", "mean", "sum"), (None, torch.rand(6)), (0.0, 0.3), (-100, 2)
    for reduction, weight, smoothing, ignored in itertools.product(*choices):
        x, target = torch.randn(4, 6), torch.tensor([5, ignored, 0, 5])
        if not smoothing:
            x[:, 1:3] = -torch.inf  # as a vocabulary's padding is
        ours = x.to(place, copy=True).requires_grad_()
        options = {"reduction": reduction, "ignore_index": ignored, "label_smoothing": smoothing}
        weights = None if weight is None else weight.to(place)
        loss, log_prob, *_ = torch_npu.npu_cross_entropy_loss(
            ours, target.to(place), weights, **options
        )
        expected = F.cross_entropy(x.requires_grad_(), target, weight, **options).flatten()
        grad = torch.randn_like(expected)
        loss.backward(grad.to(place))
        expected.backward(grad)
        assert_close(
            [loss, log_prob, ours.grad], [expected, x.log_softmax(1), x.grad], check_device=False
        )


@pytest.mark.parametrize("place", ["cpu", "npu"])
def test_a_batch_that_is_all_ignored_has_no_mean(device, torch_npu, place):
    x = torch.randn(2, 3, device=place, requires_grad=True)
    loss = torch_npu.npu_cross_entropy_loss(x, torch.full([2], -100, device=place))[0]
    loss.backward()
    assert loss.isnan().all() and x.grad.isnan().all()  # by CANN's formula; torch's gradient is 0


@pytest.mark.parametrize("place", ["cpu", "npu"])
@pytest.mark.parametrize("quantized", [False, True])
def test_routing_follows_a_loop_over_the_experts_in_range(device, torch_npu, place, quantized):
    x, smoothing = torch.randn(4, 8), torch.rand(3, 8) + 0.5
    experts = torch.tensor([[4, 0], [2, 5], [-1, 4], [2, 1]], dtype=torch.int32)
    chosen = [i for expert in (2, 3, 4) for i, own in enumerate(experts.flatten()) if own == expert]
    expected = x[[i // 2 for i in chosen]]
    options = {"expert_num": 6, "active_expert_range": [2, 5], "expert_tokens_num_flag": True}
    if quantized:
        options |= {"quant_mode": 1, "scale": smoothing.to(place)}
        expected = expected * smoothing[[0, 0, 2, 2]]
    totals = [2, 2, 4], [2, 0, 2], [[2, 2], [4, 2], *[[0, 0]] * 4]
    for kind, sources in itertools.product(range(3), range(2)):
        with devicehub.routes() as routes:
            rows, indices, counts, scales = torch_npu.npu_moe_init_routing_v2(
                x.to(place),
                experts.to(place),
                expert_tokens_num_type=kind,
                row_idx_type=sources,
                **options,
            )
        assert routes.native["npu::npu_moe_init_routing_v2"] == (place == "npu")
        assert counts.tolist() == totals[kind]
        if sources:
            assert indices[:4].tolist() == chosen
        else:
            assert indices.tolist() == [chosen.index(i) if i in chosen else -1 for i in range(8)]
        rows, scales = rows[:4].cpu(), scales[:4, None].cpu()
        if quantized:
            assert rows.abs().amax(1).tolist() == [127] * 4
            assert ((rows * scales - expected).abs() <= 0.501 * scales).all()
        else:
            assert rows.equal(expected)


@pytest.mark.parametrize("place", ["cpu", "npu"])
@pytest.mark.parametrize("softmax_layout", ["", "TND"])
def test_the_gradient_goes_by_the_statistics_that_it_is_given(
    device, torch_npu, place, softmax_layout
):
    q, k, v = (torch.randn(7, 2, 8, device=place, requires_grad=True) for _ in range(3))
    dy, ends = torch.randn_like(q), torch.tensor([3, 7])
    options = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends, "softmax_layout": softmax_layout}
    out, largest, total, *_ = torch_npu.npu_fusion_attention_v3(q, k, v, 2, "TND", **options)
    expected = torch.autograd.grad(out, (q, k, v), dy)
    # Twice the sum halves each weight, as when another block of keys holds the other half.
    options |= {"attention_in": out, "softmax_max": largest + 1, "softmax_sum": total * 2 / torch.e}
    with torch.no_grad():
        *found, of_bias, _ = torch_npu.npu_fusion_attention_grad_v3(
            q, k, v, dy, 2, "TND", **options
        )
    assert_close([2 * each for each in found], list(expected))
    assert of_bias is None


def test_they_replay_in_a_graph_and_compile_whole(device, torch_npu):
    def step(x, experts):
        rows, *_ = torch_npu.npu_moe_init_routing_v2(x, experts, expert_num=4)
        rows = torch_npu.npu_fusion_attention_v3(*[rows[None]] * 3, 2, "BSH")[0][0]
        return torch_npu.npu_cross_entropy_loss(rows, experts.flatten().long())[0]

    x = torch.randn(3, 8, device=device)
    experts = torch.tensor([[3, 0], [1, 0], [2, 1]], dtype=torch.int32, device=device)
    graph, replayed = captured(lambda: step(x, experts))
    x.normal_(), experts.copy_(experts.flip(0))
    graph.replay()
    results = []
    for function, place in ((step, "cpu"), (torch.compile(step, fullgraph=True), device)):
        leaf = x.to(place, copy=True).requires_grad_()
        loss = function(leaf, experts.to(place))
        results.append([loss.cpu(), torch.autograd.grad(loss, leaf)[0].cpu()])
    assert_close(*results)
    assert_close(replayed.cpu(), results[0][0])


def test_torchscript_takes_the_older_functions(device, torch_npu):
    x = torch.randn(3, 4, device=device)
    values, indices = torch.jit.script(torch_npu.npu_max)(x, 1)
    assert indices.dtype == torch.int32 and values.equal(x.amax(1))
    var, m, v = x.clone(), torch.zeros_like(x), torch.zeros_like(x)
    step = torch.jit.script(torch_npu.npu_bert_apply_adam)
    step(0.5, 0.5, 0.75, 0.0, x, -1.0, 0.0, 0.2, out=(var, m, v))
    assert_close([var, m], [0.9 * x - 0.5 * x.sign(), x / 2])


X, LABELS, EXPERTS = torch.ones(2, 4), torch.tensor([0, 1]), torch.zeros(2, 1, dtype=torch.int32)
QKV = (*[X[None]] * 4, 1, "BSH")
INVALID = [
    ("cross_entropy_loss", (X, LABELS[:1]), {}, "a class for each row"),
    ("cross_entropy_loss", (X, LABELS), {"reduction": "batchmean"}, "reduction is"),
    ("cross_entropy_loss", (X, LABELS), {"return_zloss": True}, "option return_zloss"),
    ("fusion_attention_grad", QKV, {}, "needs attention_in"),
    ("fusion_attention_grad", QKV, {"keep_prob": 0.9}, "dropout mask again"),
    ("fusion_attention_grad", QKV, {"softmax_layout": "TND"}, "softmax_layout"),
    ("moe_init_routing_v2", (X, EXPERTS), {}, "within expert_num"),
    ("moe_init_routing_v2", (X, EXPERTS), {"drop_pad_mode": 1, "expert_num": 4}, "expert_capacity"),
    ("moe_init_routing_v2", (X, EXPERTS), {"quant_mode": 2}, "quant_mode other than"),
    ("anti_quant", (X, X[0]), {}, "int8 or int32"),
    ("anti_quant", (X.int(), X[0]), {}, "each column"),
]


@pytest.mark.parametrize(("name", "args", "kwargs", "message"), INVALID)
def test_an_invalid_call_says_what_is_wrong(device, torch_npu, name, args, kwargs, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(torch_npu, f"npu_{name}")(*args, **kwargs)
