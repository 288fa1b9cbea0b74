"""``make_graphed_callables`` against the same modules, run eagerly on the CPU."""

import copy

import pytest
import torch
from on_device import moved
from torch import nn
from torch.testing import assert_close

import devicehub

pytestmark = [pytest.mark.devices("npu"), pytest.mark.filterwarnings("error")]


def train(first, second, batches):
    model = nn.ModuleList([first, second])
    optimizer, grads = torch.optim.SGD(model.parameters(), 0.1), []
    for step, x in enumerate(batches):
        second(first(x.requires_grad_()).relu()).square().mean().backward()
        grads.append(x.grad)
        if step % 2:  # the gradients of two steps add up
            optimizer.step()
            optimizer.zero_grad()
    return moved([grads, model.state_dict(), first.eval()(batches[0][:1])], "cpu")


def test_training_gives_the_eager_results(device):
    torch.manual_seed(0)
    modules = nn.Sequential(nn.Linear(4, 6, False), nn.BatchNorm1d(6)), nn.Linear(6, 2)
    batches = [torch.randn(5, 4) for _ in range(4)]
    samples = tuple((torch.randn(5, n, device=device, requires_grad=True),) for n in (4, 6))
    twins = tuple(copy.deepcopy(each).to(device) for each in modules)
    graphed, theirs = torch.npu.make_graphed_callables(twins, samples), moved(batches, device)
    with devicehub.routes() as routes:
        graphed[1](samples[1][0])
    assert not routes.native
    assert_close(train(*graphed, theirs), train(*modules, batches))


def test_a_function_with_nested_and_unused_values(device):
    def function(pair, unused):
        return {"sum": torch.dropout(pair[0], 0.5, True) + pair[1], "sign": pair[1] > 0}

    def new():
        return torch.ones(64, device=device, requires_grad=True)

    graphed = torch.npu.make_graphed_callables(function, ([new(), new()], new()), 1, True)
    masks = []
    for _ in range(2):
        result = graphed([x := new(), new()], unused := new())
        result["sum"].sum().backward()
        assert_close(x.grad.cpu(), result["sum"].cpu() - 1)
        assert result["sign"].all() and unused.grad is None
        masks.append(x.grad)
    assert not torch.equal(*masks)


def test_what_a_replay_would_get_wrong_is_refused(device):
    layer, x = nn.Linear(2, 2).to(device), torch.ones(3, 2, device=device)
    with torch.autocast("npu"), pytest.raises(RuntimeError, match="cache_enabled=False"):
        torch.npu.make_graphed_callables(layer, (x,))
    with pytest.raises(TypeError, match="only tensors"):
        torch.npu.make_graphed_callables(torch.add, (x, 1))
    with layer.register_forward_hook(print), pytest.raises(ValueError, match="hooks"):
        torch.npu.make_graphed_callables(layer, (x,))
    torch.npu.make_graphed_callables(layer, (x,))
    with pytest.raises(ValueError, match=r"graphed for .*\(3, 2\).* not .*\(1, 2\)"):
        layer(x[:1])
    with pytest.raises(ValueError, match="requires a gradient"):
        layer(x.clone().requires_grad_())
    earlier, _ = layer(x).sum(), layer(x + 1)
    with pytest.raises(RuntimeError, match="latest call"):
        earlier.backward()
