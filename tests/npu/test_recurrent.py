"""LSTMs and GRUs over whole sequences: the CPU's results and gradients, in few launches."""

import copy
import itertools

import pytest
import torch
from devicehub_npu import faults
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import devicehub

pytestmark = [pytest.mark.devices("npu"), pytest.mark.filterwarnings("ignore:.*oneDNN")]
DEEP = {"num_layers": 2, "bidirectional": True}
LAYERS = {
    "plain": {},
    "deep": DEEP | {"batch_first": True},
    "unbiased": {"num_layers": 3, "bias": False},
    "all dropped": DEEP | {"dropout": 1.0},
}
KINDS = [*itertools.product([nn.LSTM, nn.GRU], LAYERS.values()), (nn.LSTM, DEEP | {"proj_size": 2})]


def run(layer, x, state, lengths=None, used=slice(None)):
    """The results, and the gradients of a weighted sum of those that are used."""
    x, state = x.detach().requires_grad_(), [each.detach().requires_grad_() for each in state]
    given = x
    if lengths:
        given = rnn.pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    output, last = layer(given, tuple(state) if isinstance(layer, nn.LSTM) else state[0])
    results = [output.data if lengths else output, *tree_leaves(last)]
    seeds = [torch.arange(y.numel()).sin().view(y.shape).to(y) for y in results]
    inputs = [x, *state, *layer.parameters()]
    return results, torch.autograd.grad(results[used], inputs, seeds[used], materialize_grads=True)


def operands(layer, steps=5, batch=4):
    x = torch.randn(steps, batch, layer.input_size)
    runs = layer.num_layers * (1 + layer.bidirectional)
    widths = [layer.proj_size or layer.hidden_size, layer.hidden_size]
    state = [torch.randn(runs, batch, width) for width in widths[: 1 + isinstance(layer, nn.LSTM)]]
    return x.transpose(0, int(layer.batch_first)), state


def on_card(layer, x, state, dtype=None):
    layer = copy.deepcopy(layer).to("npu", dtype)
    return layer, x.to("npu", dtype), [each.to("npu", dtype) for each in state]


@pytest.mark.parametrize(("kind", "options"), KINDS)
@pytest.mark.parametrize("lengths", [None, [2, 5, 1, 2]])
def test_results_and_gradients_are_the_cpus(device, kind, options, lengths):
    layer = kind(3, 6, **options)
    given = operands(layer)
    # The first, the second and later runs each launch in their own way.
    for used in (slice(None), slice(None), slice(None), slice(1), slice(-1, None)):
        with devicehub.routes() as routes:
            found = run(*on_card(layer, *given), lengths, used)
        expected = run(layer, *given, lengths, used)
        assert_close(found, expected, check_device=False)
        assert found[0][0].stride() == expected[0][0].stride()
        assert not routes.fallback and "npu::_lstm" not in routes.decomposed


@pytest.mark.parametrize("options", LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("sizes", [None, [4, 3, 1, 1, 1]])
def test_the_definitions_that_older_releases_use_agree_with_the_kernels(device, options, sizes):
    layer = nn.LSTM(3, 6, **options)
    x, state = operands(layer)
    x = x.transpose(0, int(layer.batch_first))

    def both_ways(device):
        tensors = [each.detach().to(device).requires_grad_() for each in (x, *state)]
        weights = [each.detach().to(device).requires_grad_() for each in layer.parameters()]
        given = sizes and torch.tensor(sizes, device=device)
        results = torch.ops.npu._lstm(*tensors, weights, given, layer.bidirectional, True)
        seeds = [each.detach().cos() * (each != 0) for each in results[:3]]
        return results, torch.autograd.grad(results[:3], tensors + weights, seeds)

    assert_close(both_ways(device), both_ways("cpu"), check_device=False)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(device, kind, dtype, autocast):
    layer = kind(3, 6, **DEEP).to(dtype).float()
    x, state = operands(layer)
    x, state = x.to(dtype).float(), [each.to(dtype).float() for each in state]
    with torch.autocast("npu", dtype, enabled=autocast):
        results, gradients = run(*on_card(layer, x, state, None if autocast else dtype))
    assert {each.dtype for each in results} == {dtype}
    tolerance = 4 * torch.finfo(dtype).eps
    options = {"check_device": False, "check_dtype": False, "atol": tolerance, "rtol": tolerance}
    assert_close((results, gradients), run(layer, x, state), **options)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_dropout_is_between_layers_and_only_in_training(device, kind):
    layer = kind(3, 6, 2, dropout=0.5)
    given = operands(layer)
    expected, _ = run(layer.eval(), *given)
    assert_close(run(*on_card(layer, *given))[0], expected, check_device=False)
    (output, last, *_), _ = run(*on_card(layer.train(), *given))
    assert_close(last[0].cpu(), expected[1][0])
    assert output.all() and not torch.allclose(last[1].cpu(), expected[1][1])


@pytest.mark.parametrize(
    ("kind", "options", "each_step", "others"),
    [(nn.LSTM, DEEP, 0, 1), (nn.GRU, {}, 5, 6), (nn.LSTM, {"proj_size": 2}, 3, 4)],
)
def test_launches(device, kind, options, each_step, others):
    layer = kind(3, 6, **options)
    layer, x, state = on_card(layer, *operands(layer, steps=30))
    before = faults.launches()
    output, _ = layer(x, tuple(state) if kind is nn.LSTM else state[0])
    assert faults.launches() - before <= 30 * each_step + others
    if not each_step:
        torch.autograd.grad(output, list(layer.parameters()), output)
        assert faults.launches() - before == 2


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_second_derivatives(device, kind):
    def penalty(layer, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))

    layer, x = kind(3, 4, **DEEP), torch.randn(3, 2, 3)
    with torch.backends.mkldnn.flags(enabled=False):
        assert_close(penalty(*on_card(layer, x, [])[:2]), penalty(layer, x), check_device=False)


def test_packed_sequences_in_a_graph(device):
    layer, x = nn.LSTM(3, 4).to(device), torch.randn(3, 2, 3, device=device)
    packed, graph = rnn.pack_padded_sequence(x, [3, 1]), torch.npu.NPUGraph()
    with torch.no_grad(), torch.npu.graph(graph):
        output = layer(packed)[0].data
    graph.replay()
    assert_close(output, layer(packed)[0].data)


def test_weights_of_the_wrong_shape_raise_torchs_error(device):
    x, state, weight = (
        torch.ones(shape, device=device) for shape in [(2, 1, 3), (1, 1, 4), (16, 4)]
    )
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.lstm(x, (state, state), [weight, weight], False, 1, 0.0, False, False, False)
