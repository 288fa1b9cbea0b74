"""The hook for vendor operators, on a plugin that is not Ascend's."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import devicehub

pytestmark = pytest.mark.devices("acme")


def leaves(device, *shapes):
    return [torch.rand(shape, dtype=torch.float64).to(device).requires_grad_() for shape in shapes]


def test_a_kernel_serves_what_it_takes_and_the_definition_the_rest(device):
    x = torch.arange(6.0).view(2, 3)
    for given, route in ((x, "native"), (x.double(), "decomposed")):
        with devicehub.routes() as routes:
            result, peak = torch.ops.acme.scaled_square(given.to(device), factor=3)
        assert getattr(routes, route)["acme::scaled_square"] == 1
        assert_close((result.cpu(), peak.cpu()), (3 * given**2, given.max()))
    assert_close(torch.ops.acme.scaled_square(x)[0], 2 * x**2)


def test_the_written_backward_is_used_and_side_results_have_none(device):
    (x,) = leaves(device, (3,))
    result, peak = torch.ops.acme.scaled_square(x)
    result += 1  # only the results that were asked for are saved
    with devicehub.routes() as routes:
        result.sum().backward()
    assert not peak.requires_grad
    assert routes.native["aten::addcmul"] == 1
    assert_close(x.grad, 4 * x.detach())


def test_first_second_and_forward_derivatives_are_right(device):
    def function(x, y):
        return torch.ops.acme.products([x, y, x], torch.ops.acme.scaled_square(y)[0])

    inputs = leaves(device, (2,), (2,))
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_function_transforms_and_checkpointing_work(device):
    def loss(x):
        return torch.ops.acme.scaled_square(x)[0].sum()

    (x,) = leaves(device, (2, 3))
    checkpoint(loss, x, use_reentrant=False).backward()
    assert_close(torch.func.grad(loss)(x.detach()), x.grad)
    assert_close(x.grad, 4 * x.detach())


def test_an_input_changed_before_backward_is_noticed(device):
    x = leaves(device, (3,))[0] * 1
    result, _ = torch.ops.acme.scaled_square(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_the_definition_is_the_fake_rule(device):
    with FakeTensorMode(), devicehub.routes() as routes:
        result, peak = torch.ops.acme.scaled_square(torch.empty(2, 3, device=device).T)
    assert (result.shape, result.stride(), peak.shape) == ((3, 2), (2, 1), ())
    assert result.device.type == "acme" and not routes.native
