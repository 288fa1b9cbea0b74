import traceback

import pytest
import torch

import devicehub
from devicehub._core import signatures
from devicehub.plugin import Takes

pytestmark = pytest.mark.devices("mistaken")


def backward(x):
    with torch.autograd.set_multithreading_enabled(True):
        x.requires_grad_().tanh().backward(x)


@pytest.mark.parametrize(
    ("call", "function"),
    [
        (torch.sin, "raises_while_preparing"),
        (lambda x: x[None].bmm(x[None]), "failing_run"),
        (lambda x: x.mm(x), "failing_run"),
        (backward, "failing_run"),
    ],
    ids=["prepare", "run", "in a decomposition", "on autograd's thread"],
)
def test_an_exception_arrives_with_its_traceback(device, call, function):
    devicehub.use(fallback="allow")
    with pytest.raises(LookupError) as raised:
        call(torch.ones(2, 2).to(device))
    assert traceback.extract_tb(raised.tb)[-1].name == function


def test_a_kernel_that_returns_no_function_is_named(device):
    with pytest.raises(TypeError, match="mistaken for aten::cos returned None: return a function"):
        torch.ones(2).to(device).cos()


def test_what_a_kernel_is_given(device):
    import mistaken

    torch.ones(3, 2, 4).to(device)[1:].sum(1, dtype=torch.float64)
    operand, dtype, launch = mistaken.seen.pop()
    assert (operand.dtype, operand.shape, operand.strides) == (torch.float32, (2, 2, 4), (8, 4, 1))
    assert (operand.offset, operand.numel, operand.format, dtype) == (8, 16, None, torch.float64)
    for late in (lambda: launch.memory(operand), lambda: launch.stream, lambda: launch.scratch(1)):
        with pytest.raises(RuntimeError, match="only while its kernel runs"):
            late()


@pytest.mark.parametrize(
    ("op", "takes", "parameters"),
    [
        ("aten::max.dim", Takes.NOTHING, "out0 out1 self dim keepdim"),
        ("aten::uniform_", Takes.NOTHING, "out self from_ to generator"),
        ("aten::arange.start_out", Takes.NOTHING, "out start end step"),
        ("aten::_foreach_add_.List", Takes.NOTHING, "out self other alpha"),
        ("aten::nonzero", Takes.OWN_OUTPUTS, "self"),
    ],
)
def test_parameters_follow_from_the_schema(op, takes, parameters):
    assert signatures.parameters(op, takes) == parameters.split()
