"""What the core does for a plugin's compiler. ``graphed`` checks each graph that it is given."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from on_device import gradients, moved
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import devicehub
from devicehub import formats
from devicehub._torch.compiling import offloading, programs

pytestmark = [pytest.mark.devices("graphed"), pytest.mark.usefixtures("graphed")]
COMPILED = "devicehub::compiled"


def results(function, *inputs):
    outputs = function(*inputs)
    return moved((outputs, gradients(outputs, inputs), inputs), "cpu", backward=False)


def check(function, device, *inputs, compiled=None, **tolerances):
    """Holds results, gradients and the inputs afterwards to the CPU's. Gives the routes."""
    with devicehub.routes() as routes:
        actual = results(compiled or torch.compile(function), *moved(inputs, device))
    assert_close(actual, results(function, *moved(inputs, "cpu")), **tolerances)
    assert routes.native[COMPILED]
    return routes


def weights(*shape):
    return torch.randn(shape, requires_grad=True)


def layer(x, weight):
    return F.layer_norm(F.gelu(x @ weight), weight.shape[1:]).softmax(-1)


def test_a_forward_and_a_backward_are_one_program_each(device, graphed):
    x, weight, seed = moved((weights(3, 4), weights(4, 5), torch.randn(3, 5)), device)
    with devicehub.routes() as routes:
        torch.autograd.grad(torch.compile(layer)(x, weight), (x, weight), seed)
    assert routes.native == {COMPILED: 2} and not routes.decomposed
    assert len(graphed.compiled) == 2
    check(layer, device, x, weight)


def test_the_graph_is_split_round_what_the_plugin_declines(device, graphed):
    graphed.declines.append(lambda graph: "aten::sin" in graphed.names(graph))
    routes = check(lambda x: (x * 2).exp().sin().tanh() + x, device, torch.randn(5))
    assert (routes.native[COMPILED], routes.native["aten::sin"]) == (2, 1)
    assert not {"aten::exp", "aten::tanh"} & routes.native.keys()


def test_a_graph_that_is_too_long_is_halved(device, graphed):
    graphed.declines.append(lambda graph: len(graphed.names(graph)) > 2)
    routes = check(lambda x: x.sin().cos().exp().tanh(), device, torch.randn(5))
    assert routes.native[COMPILED] == 2


def test_an_operator_with_no_form_on_the_device_falls_back_between_programs(device):
    devicehub.use(fallback="allow")
    routes = check(lambda x: torch.linalg.eigvalsh(x @ x.T).exp(), device, torch.randn(3, 3) / 3)
    assert routes.native[COMPILED] == 2 and routes.fallback


def test_a_compilers_own_error_reaches_the_user(device, graphed):
    graphed.declines.append(lambda graph: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        torch.compile(torch.sin)(torch.ones(2, device=device))


def test_an_index_out_of_range_is_an_error(device):
    x, index = moved((torch.ones(3, 2), torch.tensor([1, 3])), device)
    with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
        torch.compile(lambda x, index: F.embedding(index, x) * 2)(x, index).cpu()


def write_through_views(x, y):
    x[1:, ::2].mul_(y[1:, ::2].exp())
    y.diagonal().add_(x[0])
    return x.T, x + y, y[2]


def test_writes_to_inputs_and_views_of_them(device):
    check(write_through_views, device, torch.randn(4, 4), torch.randn(4, 4))
    x, y = torch.ones(4, 4, device=device), torch.ones(4, 4, device=device)
    transposed, _, row = torch.compile(write_through_views)(x, y)
    assert transposed.data_ptr() == x.data_ptr() and row.data_ptr() == y[2].data_ptr()


def test_inputs_that_overlap(device):
    def function(a, b):
        a.mul_(2)
        return a + b

    for place, run in (("cpu", function), (device, torch.compile(function))):
        x = torch.arange(9.0, device=place)
        assert run(x[1:5], x[3:7]).tolist() == [8, 12, 11, 14]
        assert x.tolist() == [0, 2, 4, 6, 8, 5, 6, 7, 8]


def test_results_share_memory_only_where_they_do_eagerly(device):
    def function(x):
        y = x.exp()
        return y, y[1:], x.exp(), x.clone()

    x = torch.zeros(3, device=device)
    y, view, twin, clone = torch.compile(function)(x)
    y.add_(1)
    clone.add_(5)
    assert [each.tolist() for each in (view, twin, x)] == [[2, 2], [1, 1, 1], [0, 0, 0]]


def test_layouts_of_inputs_and_results(device):
    def function(image, row, gaps):
        return image * row, (gaps + 1).T.contiguous(), gaps.unfold(1, 2, 1).sum(-1)

    def inputs(place):
        image = torch.arange(120.0, device=place).view(2, 4, 5, 3).permute(0, 3, 1, 2)
        return image, image[0, 0, 0].expand(4, 5), image[1, 1:, 1]

    actual, expected = torch.compile(function)(*inputs(device)), function(*inputs("cpu"))
    assert_close(moved(actual, "cpu"), expected)
    assert [each.stride() for each in actual] == [each.stride() for each in expected]


def test_packed_inputs_are_unpacked_and_stay_packed(device, graphed):
    def function(x, weight):
        weight.mul_(2)
        return x @ weight[1:]

    x, weight = torch.randn(3, 4), torch.randn(5, 2)
    packed = formats.cast(weight.to(device), graphed.REVERSED)
    actual = torch.compile(function)(formats.cast(x.to(device), graphed.REVERSED), packed)
    assert_close((actual.cpu(), packed.cpu()), (function(x, weight), weight))
    assert formats.packing(packed).format == graphed.REVERSED


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.second = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh())

    def forward(self, x):
        x = self.first(x + torch.rand_like(x))
        return checkpoint(self.second, x, use_reentrant=False) * torch.rand_like(x)


@pytest.mark.parametrize(
    ("card", "options"), [(0, {"mode": "reduce-overhead"}), (1, {"dynamic": True})], ids=str
)
def test_training_with_dropout_and_checkpoints_draws_what_eager_draws(device, card, options):
    def train(model, forward):
        torch.manual_seed(1)
        optimizer, kept = torch.optim.SGD(model.parameters(), 0.1), []
        for rows in (6, 6, 5):
            optimizer.zero_grad()
            kept.append(forward(torch.randn(rows, 4).to(place)))
            kept[-1].square().mean().backward()
            optimizer.step()
        return moved((kept, model.state_dict(), torch.rand(3, device=place)), "cpu", False)

    place = torch.device(device.type, card)
    model = Noisy().to(place)
    twin = copy.deepcopy(model)
    with devicehub.routes() as routes:
        actual = train(model, torch.compile(model, **options))
    assert routes.native[COMPILED] and "aten::bmm" not in routes.native
    assert_close(actual, train(twin, twin))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_rounds_where_eager_does(device, dtype):
    def function(x, weight):
        with torch.autocast(device.type, dtype, cache_enabled=False):  # tracing has no cache
            return x @ weight * 0.3, layer(x, weight)

    inputs = moved((weights(3, 4), weights(4, 5)), device)
    actual = results(torch.compile(function), *inputs)
    assert [each.dtype for each in actual[0]] == [dtype, torch.float32]
    assert_close(actual, results(function, *inputs))


@pytest.mark.parametrize("declined", [None, "forward", "backward"])
def test_a_norm_in_half_precision_whose_statistics_tracing_takes_for_float32(
    device, graphed, declined
):
    def function(x, weight):
        return F.layer_norm(x, (8,), weight)

    inputs = [torch.randn(shape).bfloat16().requires_grad_() for shape in ((3, 8), (8,))]
    if declined:
        is_forward = declined == "forward"
        graphed.declines.append(lambda graph: ("aten::sqrt" in graphed.names(graph)) == is_forward)
    routes = check(function, device, *inputs, rtol=0.02, atol=0.02)
    assert routes.native[COMPILED] == (1 if declined else 2)


def test_dynamic_shapes_compile_once_for_each_shape_up_to_a_limit(device, graphed, monkeypatch):
    def function(x):
        return (x[1:] * x.shape[0]).flatten().cumsum(0) + torch.ones(1, device=x.device)

    monkeypatch.setattr(offloading, "MOST_SHAPES", 2)
    compiled = torch.compile(function, dynamic=True)
    for rows in (3, 5, 3, 5):
        check(function, device, torch.randn(rows, 2), compiled=compiled)
    assert len(graphed.compiled) == 2
    x = torch.randn(7, 2)
    with pytest.warns(UserWarning, match="more than 2 sets of shapes"):
        assert_close(compiled(x.to(device)).cpu(), function(x))


def test_numbers_that_change_compile_nothing(device, graphed):
    def function(x, step, rate, scale):
        return (x + step).sin() * rate / scale

    compiled = torch.compile(function, dynamic=True)
    for step in range(2, 6):
        numbers = step, 0.1 * step, torch.tensor(step + 0.5)
        x = torch.randn(9)
        assert_close(compiled(x.to(device), *numbers).cpu(), function(x, *numbers))
    assert len(graphed.compiled) == 1


def test_shapes_that_depend_on_data(device):
    def function(x):
        return x.exp()[x > 0].sum() * x.sin()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(function, fullgraph=True)
        for values in ([1.0, -1, 2], [-1.0, -2, 3]):
            check(function, device, torch.tensor(values), compiled=compiled)


def test_work_on_two_cards(device):
    def function(x, y):
        return (x.exp().to(y.device) + y).sin(), x.cos()

    x, y = torch.randn(2, 3)
    far, near = torch.compile(function)(x.to(f"{device.type}:0"), y.to(f"{device.type}:1"))
    assert (far.device.index, near.device.index) == (1, 0)
    assert_close((far.cpu(), near.cpu()), function(x, y))


def test_a_program_goes_with_its_function(device):
    with devicehub.routes() as routes:
        torch.compile(lambda x: x.sin())(torch.ones(3, device=device))
    number = max(programs._programs)
    assert routes.native[COMPILED] == 1
    torch.compiler.reset()
    gc.collect()
    with pytest.raises(LookupError):
        programs.find(number)


def with_a_constant(x):
    return x * torch.tensor([1.0, 2.0, 3.0], device=x.device) + torch.tensor(2.0)


def with_a_branch(x):
    return torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x.exp(),)) * x


@pytest.mark.parametrize(
    "function",
    [
        with_a_constant,
        with_a_branch,
        # Their decompositions make tensors from Python's numbers.
        lambda x: x * torch.searchsorted(x.detach()[0].sort().values * 0 + 1, 2.0),
        lambda x: x * torch.nonzero_static(x > -9, size=3)[:, 1],
        lambda x: (x[:0].exp().sum(0) + x, x[:0] * 2, torch.cat([x[:0], x])),
        lambda x: torch.complex(x, x.exp()).conj().abs(),
        lambda x: x.exp().view(torch.int32).bitwise_and(1 << 30) * x,
        lambda x: F.batch_norm(x.exp(), x[0].detach(), x[1].detach().abs()).sin(),
    ],
)
def test_calls_that_are_not_plain(device, function):
    devicehub.use(fallback="allow")
    check(function, device, weights(2, 3))


def test_inference_mode_with_deterministic_algorithms(device):
    torch.use_deterministic_algorithms(True)
    try:
        with torch.inference_mode():
            check(layer, device, torch.randn(3, 4), torch.randn(4, 5))
    finally:
        torch.use_deterministic_algorithms(False)
