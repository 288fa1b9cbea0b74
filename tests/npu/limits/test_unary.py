"""Unary functions and activations, where CANN's own operator would not give torch's result."""

import math

import pytest
import torch
import torch.nn.functional as F
from npu.kernel_checks import check

pytestmark = pytest.mark.devices("npu")

aten = torch.ops.aten
HALVES = [torch.float16, torch.bfloat16]
LOGIT_INTO = {
    "aten::logit.out": lambda x, out: torch.logit(x, out=out),
    "aten::logit_backward.grad_input": lambda x, out: aten.logit_backward(x + 1, x, grad_input=out),
}


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64], ids=str)
def test_the_sign_of_zero_and_nan(device, dtype):
    x = torch.tensor([[0.0, math.nan, 2.0, math.inf]], dtype=dtype)
    x = torch.cat([x, x.copysign(torch.tensor(-1.0))])
    check("aten::signbit", lambda x: (x.signbit(), x.t()[1:].signbit()), x)
    check("", torch.copysign, torch.ones(2, 4, dtype=dtype), x)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_sinc_of_16_bit_floats(device, dtype):
    check("aten::sinc", torch.sinc, torch.tensor([0, 1, 3, 20.5, 100.5, 30000], dtype=dtype))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("threshold", [0.1, 0.3, 0.7])
def test_a_threshold_between_two_16_bit_floats(device, dtype, threshold):
    x = torch.tensor([0.1, 0.3, 0.7], dtype=dtype)
    check("aten::threshold", F.threshold, x, threshold, 5)


@pytest.mark.parametrize("threshold", [1e-7, -1e-7])
def test_the_gradient_of_a_tiny_threshold(device, threshold):
    x = torch.tensor([-1, -5e-8, 0, 5e-8, 1], requires_grad=True)
    check("aten::threshold", F.threshold, x, threshold, 5)


def test_an_integer_threshold_that_float32_lacks(device):
    x = torch.arange(4, dtype=torch.int32) + 2**24
    check("", aten.threshold_backward, x, x, 2**24 + 1)


def test_the_gradient_of_relu_stays_native(device):
    check("aten::threshold_backward", F.relu, torch.linspace(-1, 1, 5, requires_grad=True))


def test_the_gradient_of_hardshrink_with_a_negative_lambda(device):
    check("aten::hardshrink", F.hardshrink, torch.linspace(-1, 1, 5, requires_grad=True), -0.5)


@pytest.mark.parametrize("input_scale", [-math.inf, math.nan])
def test_elu_with_a_scale_that_is_not_finite(device, input_scale):
    check("", aten.elu, torch.tensor([-1.0, 2.0]), 1, 1, input_scale)


@pytest.mark.parametrize(
    ("op", "numbers"), [("leaky_relu_backward", (0.01, False)), ("softplus_backward", (1, 20))]
)
def test_float64_gradients_keep_their_precision(device, op, numbers):
    x = torch.linspace(-3, 3, 8, dtype=torch.float64)
    check("", getattr(aten, op), x, x, *numbers, rtol=1e-13, atol=0)


@pytest.mark.parametrize("view", [torch.t, lambda out: out[:, ::2]], ids=["transposed", "gaps"])
@pytest.mark.parametrize("op", LOGIT_INTO)
def test_logit_into_strided_outputs(device, op, view):
    whole = torch.zeros(3, 4)
    x = torch.linspace(0.1, 0.9, view(whole).numel()).reshape(view(whole).shape)
    check(op, lambda x, whole: LOGIT_INTO[op](x, view(whole)), x, whole)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_prelu_weight_that_adds_an_axis(device):
    check("", aten._prelu_kernel, torch.linspace(-1, 1, 4), torch.full((1, 1), 0.25))


@pytest.mark.parametrize(
    ("op", "numbers"),
    [("hardtanh", (1, -1)), ("hardtanh", (False, True)), ("softshrink_backward", (-0.5,))],
)
def test_numbers_that_cann_refuses_take_another_route(device, op, numbers):
    x = torch.linspace(-2, 2, 5)
    routes = check("", getattr(aten, op), *[x] * (2 if op.endswith("backward") else 1), *numbers)
    assert f"aten::{op}" in routes.decomposed
