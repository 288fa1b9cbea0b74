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
