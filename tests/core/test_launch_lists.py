"""After its first few calls, a compiled function runs as a list of launches."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import devicehub
from devicehub import _bridge

pytestmark = pytest.mark.devices("npu")
CALLS = 6


@pytest.fixture(autouse=True)
def fresh_compiler(device):
    torch.compiler.reset()


@pytest.fixture
def replays(monkeypatch):
    """For each call of a graph, whether it ran without its Python function."""
    found, run = [], _bridge.run_prepared

    def counting(graph, card, function, inputs):
        called = []
        results = run(graph, card, lambda values: (called.append(1), function(values))[1], inputs)
        found.append(not called)
        return results

    monkeypatch.setattr(_bridge, "run_prepared", counting)
    return found


def agree(function, make_inputs, **options):
    """Compares results, and what became of the inputs, on new values in each call."""
    compiled, kept = torch.compile(function, **options), []
    for call in range(CALLS):
        for each in (compiled, function):
            torch.manual_seed(call)
            inputs = make_inputs()
            kept.append((each(*inputs), inputs))
    assert_close(kept[::2], kept[1::2], rtol=0, atol=0, check_stride=True)


def randn(*shape):
    return torch.randn(shape).to("npu")


def writes_a_cache(cache, row, at):
    cache.index_copy_(0, at, row.cos())
    cache[0] += 1
    return cache.sum(0), cache[1], cache


REPEATABLE = {
    "views": (lambda x: (x.t()[1:, ::2].exp() @ x[:2].sin(), x[1]), lambda: [randn(4, 4)]),
    "copies": (lambda x: torch.cat([x.clone(), x.t().contiguous()]).half(), lambda: [randn(3, 3)]),
    "random": (lambda x: nn.functional.dropout(x) + torch.rand_like(x), lambda: [randn(64)]),
    "constants": (lambda x: x * torch.tensor([1.0, 2.0], device=x.device), lambda: [randn(2)]),
    "large": (lambda x: (x.sin().cos() * x).sum(0).exp(), lambda: [randn(600, 600) / 100]),
    "empty": (lambda x: (x[:0] + 1, torch.cat([x[:0], x])), lambda: [randn(3)]),
    "decomposed": (lambda x: torch.lgamma(x.abs()), lambda: [randn(5)]),
    "cache": (writes_a_cache, lambda: [randn(5, 3), randn(1, 3), torch.randint(5, (1,)).npu()]),
    "packed": (lambda x, w: x @ w, lambda: [randn(3, 16).half(), packed(randn(16, 17).half())]),
    "second_card": (lambda x: x.sin() + 1, lambda: [randn(3).to("npu:1")]),
    "vendor": (
        lambda x, w: torch.ops.npu.npu_rms_norm(x, w)[0] + 1,
        lambda: [randn(3, 8), randn(8)],
    ),
}


def packed(tensor):
    return devicehub.formats.cast(tensor, 29)


@pytest.mark.parametrize("name", REPEATABLE)
def test_a_list_gives_eagers_bits(device, replays, name):
    agree(*REPEATABLE[name])
    assert replays[3:] == [True] * (CALLS - 3)


def counts_on_host(x, step):
    step += 1
    return x * step


UNREPEATABLE = {
    "host_random": (lambda x: x + torch.rand(3).to(x.device), lambda: [randn(3)]),
    "host_input": (lambda x, y: x + y.to(x.device), lambda: [randn(3), torch.randn(3)]),
    "host_result": (lambda x: x.cos().cpu() + 1, lambda: [randn(3)]),
    "host_counter": (counts_on_host, lambda: [randn(3), torch.zeros(())]),
    "two_cards": (lambda x: x.sin().to("npu:1").cos(), lambda: [randn(3)]),
    "reshapes_input": (lambda x: x.t_().sin(), lambda: [randn(2, 3)]),
    "fallback": (lambda x: torch.linalg.eigvalsh(x) + 1, lambda: [randn(3, 3)]),
    "values": (lambda x: x[x > 0].sum(), lambda: [randn(9)]),
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_what_a_list_cannot_repeat_is_still_right(device, name):
    devicehub.use(fallback="allow")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        agree(*UNREPEATABLE[name])


def test_numbers_on_the_host_are_read_in_each_call(device):
    compiled, x = torch.compile(lambda x, scale: x * scale), torch.ones(2, device=device)
    for scale in (1.0, 1.0, 1.0, 1.0, 2.0, 2.0, 2.0, 2.0, 1.0):
        assert compiled(x, torch.tensor(scale)).tolist() == [scale] * 2
        assert compiled(x, scale).tolist() == [scale] * 2


def test_inputs_that_come_to_share_memory(device):
    def function(a, b):
        a.add_(1)
        return a + b

    compiled = torch.compile(function)
    for shared in [False] * 4 + [True] * 4:
        a = torch.zeros(2, device=device)
        assert compiled(a, a[:] if shared else a.clone()).tolist() == [1 + shared] * 2


def test_a_write_leaves_a_lazy_clone_alone_and_autograd_notices_it(device, replays):
    compiled, weight = torch.compile(lambda x: x.add_(1).sum()), randn(2).requires_grad_()
    x = torch.zeros(2, device=device)
    for _ in range(3):
        compiled(x)
    clone, product = x._lazy_clone(), x * weight
    compiled(x)
    assert replays[-1] and (clone.tolist(), x.tolist()) == ([3, 3], [4, 4])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_training_with_changing_shapes(device, replays):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh()).to(device)
    twin, states = copy.deepcopy(model), []
    for module, forward in ((model, torch.compile(model, dynamic=True)), (twin, twin)):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for rows in [3, 5, 7] * 5:
            optimizer.zero_grad()
            forward(randn(rows, 4)).square().sum().backward()
            optimizer.step()
        states.append(module.state_dict())
    assert_close(*states)
    assert all(replays[-12:])


def test_a_weight_that_changes_before_the_backward_is_an_error(device, replays):
    layer, x = nn.Linear(3, 3).to(device), randn(2, 3).requires_grad_()
    compiled = torch.compile(layer)
    for _ in range(4):
        y = compiled(x)
    layer.weight.detach().add_(1)
    assert replays[-1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_routes_modes_threads_streams_and_captures_see_the_work(device):
    compiled, x = torch.compile(lambda x: x.sin().cos()), randn(3)
    expected = x.sin().cos()
    for _ in range(4):
        with devicehub.routes() as routes:
            compiled(x)
        assert routes.native == {"aten::sin": 1, "aten::cos": 1}

    class Seeing(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen, results = [], []
    with Seeing():
        results += [compiled(x) for _ in range(4)]
    assert seen.count(torch.ops.aten.sin.default) == 4

    thread = threading.Thread(target=lambda: results.extend(compiled(x) for _ in range(4)))
    thread.start(), thread.join()
    side, graph = torch.npu.Stream(), torch.npu.NPUGraph()
    torch.npu.synchronize()
    with side:
        results.append(compiled(x))
    with torch.npu.graph(graph):
        results.append(compiled(x))
    graph.replay()
    torch.npu.synchronize()
    assert_close(results, [expected] * 10)


def test_a_failure_names_its_operator(device, replays):
    from devicehub_npu.faults import failing

    compiled, x = torch.compile(lambda x: x.sin().cos()), randn(3)
    for _ in range(4):
        compiled(x)
    with failing("aclnnCos:1"), pytest.raises(torch.AcceleratorError, match=r"cos\(float32\[3\]"):
        compiled(x)
    assert_close(compiled(x), x.sin().cos())
    assert replays[-1]


def test_a_list_needs_no_more_memory_than_the_calls_before_it(device, replays):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(8)])
    compiled, x, peaks = torch.compile(model.to(device)), randn(8192, 64), []
    for _ in range(4):
        torch.npu.reset_peak_memory_stats()
        compiled(x).sum().backward()
        peaks.append(torch.npu.max_memory_allocated())
    assert replays[-2:] == [True, True] and peaks[-1] <= peaks[1] + (1 << 20)
