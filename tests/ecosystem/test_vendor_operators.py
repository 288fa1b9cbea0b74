"""The hook for vendor operators, on a plugin that is not Ascend's."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import devicehub
from devicehub._torch import vendor_operators
from devicehub.plugin import BackwardCall, VendorOperator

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


def test_a_backward_call_serves_only_the_calls_that_it_covers(device):
    x, learned = leaves(device, (3,), (3,))
    fixed = learned.detach()
    for rate, shift, covered in (
        (fixed, None, True),
        (learned, None, False),
        (fixed, fixed, False),
    ):
        result = torch.ops.acme.grow(x, rate, 2, shift)
        with devicehub.routes() as routes:
            (found,) = torch.autograd.grad(result.sum(), x)
        assert routes.decomposed["acme::grow_backward"] == covered
        assert_close(found, (result * rate).detach())


def test_a_backward_call_keeps_autograds_promises(device):
    (x,) = leaves(device, (3,))
    rate = x.detach() + 1

    def loss(x):
        return torch.ops.acme.grow(x, rate, 2).sum()

    expected = 2 * (x.detach() * rate).exp() * rate
    assert torch.autograd.gradcheck(loss, x, check_forward_ad=True, check_undefined_grad=True)
    assert torch.autograd.gradgradcheck(loss, x)
    assert_close(torch.func.grad(loss)(x.detach()), expected)
    assert_close(torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), x)[0], expected)
    for _ in range(2):  # the second finds the first's graph
        x.grad, total = None, loss(x)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            total.backward()
        assert_close(x.grad, expected)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        total.backward()
    result = torch.ops.acme.grow(x, rate)
    result += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("schema", "call", "message"),
    [
        ("a(Tensor x)", ("acme::none", ("grad",), ("x",)), "is not defined"),
        ("b(Tensor x)", ("acme::grow_backward", ("grad", "y", "x"), ("x",)), r"names \['y'\]"),
        ("c(Tensor x)", ("acme::grow_backward", ("grad",), ("x",)), "does not fit"),
        ("d(Tensor x, Tensor[] y)", ("acme::grow_backward", ("x",) * 3, ("x",)), "no list"),
    ],
)
def test_a_wrong_backward_call_is_refused(device, schema, call, message):
    operator = VendorOperator(f"acme::{schema} -> Tensor", abs, backward_call=BackwardCall(*call))
    with pytest.raises(ValueError, match=message):
        vendor_operators.define([operator])
