"""Normalization, losses, random numbers and the LSTM cell, where CANN differs from torch."""

import pytest
import torch
import torch.nn.functional as F
from npu.kernel_checks import check, leaf
from npu.traces import trace_of
from on_device import captured

import devicehub

pytestmark = pytest.mark.devices("npu")
aten = torch.ops.aten


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-3, 3, torch.int64),
        (-3, 3, torch.float16),
        (-128, -122, torch.int8),
        (2**40 + 1, 2**40 + 7, torch.int64),
        (0, 2, torch.bool),
        (0, 1, torch.bool),
    ],
)
def test_random_integers_are_equally_likely(device, low, high, dtype):
    with devicehub.routes() as routes:
        drawn = torch.empty(6000, dtype=dtype, device=device).random_(low, high)
    assert "aten::random_.from" in routes.native
    values, counts = drawn.cpu().long().unique(return_counts=True)
    assert values.tolist() == list(range(low, high))
    assert ((counts * (high - low) / 6000 - 1).abs() < 0.2).all()


@pytest.mark.parametrize("bounds", [(), (2**31,), (-(2**40), 2**40)])
def test_random_integers_of_a_wide_range_have_low_bits(device, bounds):
    drawn = torch.empty(1000, dtype=torch.int64, device=device).random_(*bounds)
    assert 400 < (drawn.cpu() % 2).sum() < 600


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda x: x.uniform_(1e9, 1e9 + 1), 1e9 + 0.5, 12**-0.5),
        (lambda x: x.normal_(1e9 + 1, 0.5), 1e9 + 1, 0.5),
    ],
    ids=["uniform", "normal"],
)
def test_float64_draws_keep_their_parameters(device, draw, mean, deviation):
    drawn = draw(torch.empty(4000, dtype=torch.float64, device=device)).cpu()
    assert abs(drawn.mean() - mean) < 0.05 and abs(drawn.std() - deviation) < 0.05


def test_rows_of_many_weights_are_sampled_independently(device):
    first, second = torch.ones(2, 3000, device=device).multinomial(20, replacement=True).cpu()
    assert (first == second).sum() < 5


def test_many_half_weights_do_not_overflow(device):
    with devicehub.routes() as routes:
        drawn = torch.full((200, 100), 6e4, dtype=torch.float16, device=device).multinomial(1)
    assert "aten::multinomial" in routes.native
    assert 35 < drawn.cpu().float().mean() < 65


@pytest.mark.parametrize("shape", [(3, 4), (3, 4, 1, 1)])
def test_an_ignored_class_beyond_int32_has_no_gradient(device, shape):
    target = torch.tensor([1, 2**40, 3]).reshape(3, *shape[2:])
    check("", lambda x, y: F.nll_loss(x, y, ignore_index=2**40), leaf(*shape), target)


@pytest.mark.parametrize("loss", ["mse_loss", "smooth_l1_loss"])
def test_a_loss_takes_integer_targets(device, loss):
    check(f"aten::{loss}", getattr(aten, loss), torch.randn(5), torch.arange(5))


def test_smooth_l1_loss_broadcasts_strided_operands(device):
    def loss(x, target):
        return aten.smooth_l1_loss(x.t(), target[::2], 0)

    check("aten::smooth_l1_loss", loss, torch.randn(3, 4), torch.randn(6))


def test_binary_cross_entropy_broadcasts_its_weight(device):
    x, target = torch.rand(2, 2, 3, 4, 5)
    kernels = "aten::binary_cross_entropy aten::binary_cross_entropy_backward"
    check(kernels, aten.binary_cross_entropy, x.requires_grad_(), target, torch.rand(5))


@pytest.mark.parametrize("used", [0, 1], ids=["hidden state", "cell"])
def test_an_lstm_cell_has_one_unused_result(device, used):
    def cell(x, hidden, state, *weights):
        return torch.lstm_cell(x, (hidden, state), *weights)[used]

    routes = check("", cell, leaf(2, 3), leaf(2, 4), leaf(2, 4), leaf(16, 3), leaf(16, 4))
    # CANN 8.5 has neither.
    forward = "aten::_thnn_fused_lstm_cell"
    assert routes.native[f"{forward}_backward_impl"] == routes.native[forward]


BEYOND_LIMITS = """
import torch.nn.functional as F
from npu.kernel_checks import check, leaf
torch.manual_seed(0)
check("", lambda x: F.group_norm(x, 2, eps=0.0), leaf(2, 4, 5))
check("aten::native_group_norm", lambda x: F.group_norm(x, 1), leaf(1, 8001, 2))
check("", lambda x: F.rms_norm(x, [50], eps=-1e-6), leaf(2, 50))
"""


def test_cann_is_not_asked_for_norms_beyond_its_limits():
    """A refusal would give the same results, and an error in CANN's log."""
    norms = [call for call in trace_of(BEYOND_LIMITS) if "Norm" in call["call"]]
    assert norms and not [call for call in norms if call["status"]]


def test_dropout_in_place_drops_the_same_elements(device):
    def dropped(inplace):
        torch.npu.manual_seed(3)
        return torch.nn.functional.dropout(torch.ones(300, device=device), 0.3, inplace=inplace)

    torch.testing.assert_close(dropped(True), dropped(False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int64])
@pytest.mark.parametrize("p", [0.0, 0.001, 0.3])
def test_bernoulli_draws_the_same_in_a_graph(device, dtype, p):
    eager, replayed = (torch.empty(70, 90, dtype=dtype, device=device).t() for _ in range(2))
    graph, _ = captured(lambda: replayed.bernoulli_(p))
    for draw in (lambda: eager.bernoulli_(p), graph.replay):
        torch.npu.manual_seed(5)
        draw()
    assert torch.equal(eager, replayed) and eager.any() == (p > 0)
