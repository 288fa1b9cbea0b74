import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import devicehub


@pytest.fixture(autouse=True)
def fresh_compiler(device):
    torch.compiler.reset()


def train(model, forward, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(1)
    kept = []
    for x in batches:
        optimizer.zero_grad()
        kept.append(forward(x))
        kept[-1].square().sum().backward()
        optimizer.step()
    return [value.detach().cpu() for value in (*kept, *model.state_dict().values())]


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_compiled_training_equals_eager_training(device, mode):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh()).to(device)
    twin = copy.deepcopy(model)
    batches = [torch.randn(6, 4).to(device) for _ in range(7)]
    assert_close(train(model, torch.compile(model, mode=mode), batches), train(twin, twin, batches))


@pytest.mark.devices("npu")
def test_reduce_overhead_replays_and_overwrites_no_result(device):
    weight = torch.full((3,), 2.0, device=device)
    function = torch.compile(lambda x: (x * weight).sin(), mode="reduce-overhead")
    inputs = [torch.full((size,), float(n)).view(-1, 3) for n in range(6) for size in (3, 6, 9)]
    results = [function(x.to(device)) for x in inputs]
    assert_close([result.cpu() for result in results], [(x * 2).sin() for x in inputs])
    weight.fill_(3)
    x = inputs[-1].to(device)
    function(x)
    with devicehub.routes() as routes:
        result = function(x)
    assert "aten::sin" not in routes.native
    assert_close(result.cpu(), (inputs[-1] * 3).sin())


@pytest.mark.devices("npu")
def test_what_cannot_be_captured_runs_eagerly(device):
    devicehub.use(fallback="allow")
    function = torch.compile(lambda x: torch.linalg.eigvalsh(x) + 1, mode="reduce-overhead")
    with pytest.warns(UserWarning, match="without a graph.*runs on the CPU"):
        results = [function(torch.eye(2, device=device) * n).tolist() for n in range(3)]
    assert results == [[1, 1], [2, 2], [3, 3]]


@pytest.mark.devices("npu")
def test_a_capture_does_not_swallow_the_failure_of_earlier_work(device):
    from devicehub_npu.faults import failing

    function, x = torch.compile(torch.sin, mode="reduce-overhead"), torch.ones(3, device=device)
    function(x).cpu()
    with failing("kernel:1"), pytest.raises(torch.AcceleratorError, match="aclnnCos"):
        function(x.cos())


@pytest.mark.parametrize(
    "options", [{}, {"mode": "reduce-overhead"}, {"backend": "aot_eager"}], ids=str
)
@pytest.mark.parametrize("card", [0, 1])
@pytest.mark.filterwarnings("ignore:Part of a compiled function")
def test_a_checkpoint_drops_the_same_elements_again(device, options, card):
    from torch.utils.checkpoint import checkpoint

    def recomputed(x):
        return checkpoint(lambda t: nn.functional.dropout(t) * t, x, use_reentrant=False)

    compiled, masks = torch.compile(recomputed, **options), set()
    x = torch.ones(256, device=torch.device(device.type, card), requires_grad=True)
    for _ in range(4):
        y = compiled(x)
        assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y.detach())
        masks.add(tuple(y.tolist()))
    assert len(masks) == 4


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_views_of_a_result_that_tracing_lays_out_otherwise(device, mode):
    convolution = nn.Conv2d(3, 4, 1).to(device, memory_format=torch.channels_last)
    x = torch.randn(2, 3, 5, 5).to(device, memory_format=torch.channels_last)

    def function(x):
        y = convolution(x).contiguous()
        return y.view(2, -1) + 1, y.as_strided((7,), (3,)) + 1

    compiled = torch.compile(function, mode=mode)
    for _ in range(3):
        assert_close(compiled(x), function(x))
        with torch.no_grad():
            assert_close(compiled(x), function(x))


@pytest.mark.parametrize("card", [0, 1])
def test_several_replayed_forwards_before_one_backward(device, card):
    weight = torch.randn(4, 4).to(torch.device(device.type, card)).requires_grad_()

    def function(x):
        return (x @ weight).tanh().exp()

    compiled = torch.compile(function, mode="reduce-overhead")
    for _ in range(4):
        batches = torch.randn(3, 4, 4).to(weight.device).unbind()
        totals = (sum(each(x).sum() for x in batches) for each in (compiled, function))
        assert_close(*(torch.autograd.grad(total, weight) for total in totals))


@pytest.mark.devices("npu")
def test_a_format_cast_is_no_constant_of_a_recorded_graph(device):
    from modes.modes import MODES

    def function(x):
        return devicehub.formats.cast_(devicehub.formats.cast(x, 29) + 1, 29) * 2

    x = torch.ones(17, 17, device=device)
    for mode in ("script", "export", "compile"):
        assert_close(MODES[mode](function, [x])(x * 3), x * 8)


@pytest.mark.devices("npu")
@pytest.mark.parametrize("deterministic", [False, True])
def test_replayed_shapes_share_their_memory(device, deterministic, request):
    torch.use_deterministic_algorithms(deterministic)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    model = nn.Sequential(*[nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(3)])
    model, reserved, results = model.to(device), [], []
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=True)
    for forward in (model, compiled):
        torch.manual_seed(0)
        torch.npu.empty_cache()
        before = torch.npu.memory_reserved()
        results.append([])
        for rows in list(range(20_000, 36_000, 2_000)) * 5:
            model.zero_grad()
            with devicehub.routes() as routes:
                loss = forward(torch.randn(rows, 32).to(device)).mean()
                loss.backward()
            results[-1].append((loss, model[0][0].weight.grad.cpu()))
        reserved.append(torch.npu.memory_reserved() - before)
    assert "aten::tanh" not in routes.native and "aten::tanh_backward" not in routes.native
    assert_close(*results)
    # A pool for the forward and one for the backward, beside that of the first, eager calls.
    assert reserved[1] <= 3 * reserved[0]


@pytest.mark.devices("npu")
@pytest.mark.filterwarnings("error:Part of a compiled function")
def test_a_replay_follows_numbers_on_the_host(device):
    def function(x, scale, shift):
        return (x * (scale * 2) + shift).sin(), shift + 1

    compiled = torch.compile(function, mode="reduce-overhead", dynamic=True)
    x = torch.randn(3, device=device, requires_grad=True)
    for scale, shift in [(0.5, 1.0), (1.5, 1.0), (0.5, 2.0)] * 5:
        results = []
        for each in (function, compiled):
            with devicehub.routes() as routes:
                y, number = each(x, scale, torch.tensor(shift))
                results.append((y.cpu(), number.add_(1).item(), *torch.autograd.grad(y.sum(), x)))
            del y, number
        assert_close(*results)
    assert "aten::sin" not in routes.native and "aten::cos" not in routes.native


@pytest.mark.devices("npu")
def test_a_number_that_the_host_draws_is_not_replayed(device):
    compiled = torch.compile(lambda x: x + torch.rand(()), mode="reduce-overhead")
    x = torch.zeros((), device=device)
    with pytest.warns(UserWarning, match="uses the CPU"):
        assert len({compiled(x).item() for _ in range(5)}) == 5
