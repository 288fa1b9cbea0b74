"""Activations and softmax, forward and backward."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import (
    FLOATS,
    INEXACT,
    INTEGERS,
    REALS,
    require,
    wide,
)
from devicehub.decompositions.machinery.table import decomposes, in_float32, pointwise

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@decomposes("relu")
def relu(x: Tensor) -> Tensor:
    return x.clamp_min(0)


@decomposes("threshold", dtypes=REALS)
def threshold(x: Tensor, limit: Any, value: Any) -> Tensor:
    return x.masked_fill(wide(x) <= (int(limit) if x.dtype in INTEGERS else limit), value)


@pointwise("threshold_backward", dtypes=REALS)
def threshold_backward(grad: Tensor, x: Tensor, limit: Any) -> Tensor:
    return grad.masked_fill(x <= limit, 0)


@decomposes("hardtanh")
def hardtanh(x: Tensor, low: Any, high: Any) -> Tensor:
    return x.clamp(int(low), int(high)) if x.dtype in INTEGERS else x.clamp(low, high)


@pointwise("hardtanh_backward")
def hardtanh_backward(grad: Tensor, x: Tensor, low: Any, high: Any) -> Tensor:
    return grad.masked_fill((x <= low) | (x >= high), 0)


@pointwise("sigmoid", dtypes=INEXACT, to_float=True)
def sigmoid(x: Tensor) -> Tensor:
    return (1 + (-x).exp()).reciprocal()


@pointwise("sigmoid_backward", dtypes=INEXACT)
def sigmoid_backward(grad: Tensor, result: Tensor) -> Tensor:
    return grad * ((1 - result) * result).conj()


@pointwise("tanh_backward", dtypes=INEXACT)
def tanh_backward(grad: Tensor, result: Tensor) -> Tensor:
    return grad * (1 - result * result).conj()


@pointwise("silu", dtypes=INEXACT)
def silu(x: Tensor) -> Tensor:
    return x / (1 + (-x).exp())


@pointwise("silu_backward")
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return grad * gate * (1 + x * (1 - gate))


def _gelu_tanh(x: Tensor) -> Tensor:
    return (torch.add(x, x * x * x, alpha=_GELU_CUBIC) * _GELU_SLOPE).tanh()


def _normal_share(x: Tensor) -> Tensor:
    return (1 + (x * math.sqrt(0.5)).erf()) * 0.5


@pointwise("gelu")
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    require(approximate in ("none", "tanh"))
    return x * (_normal_share(x) if approximate == "none" else (1 + _gelu_tanh(x)) * 0.5)


@pointwise("gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    if approximate == "none":
        density = (x * x * -0.5).exp()
        return grad * torch.add(_normal_share(x), x * density, alpha=1 / math.sqrt(2 * math.pi))
    tanh = _gelu_tanh(x)
    inner_slope = (1 + x * x * (3 * _GELU_CUBIC)) * _GELU_SLOPE
    return grad * 0.5 * (1 + tanh + x * (1 - tanh * tanh) * inner_slope)


@pointwise("elu")
def elu(x: Tensor, alpha: Any, scale: Any, input_scale: Any) -> Tensor:
    return torch.where(x >= 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@pointwise("softplus")
def softplus(x: Tensor, beta: Any, limit: Any) -> Tensor:
    scaled = x * beta
    return torch.where(scaled > limit, x, scaled.exp().log1p() / beta)


@pointwise("softplus_backward")
def softplus_backward(grad: Tensor, x: Tensor, beta: Any, limit: Any) -> Tensor:
    scaled = x * beta
    return torch.where(scaled > limit, grad, grad * scaled.sigmoid())


@pointwise("mish")
def mish(x: Tensor) -> Tensor:
    return x * x.exp().log1p().tanh()


@pointwise("hardsigmoid_backward")
def hardsigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    # The CPU takes a sixth in float32, whatever the dtype.
    return torch.where(x.abs() < 3, grad * 0.1666666716337204, 0.0)


@pointwise("hardswish")
def hardswish(x: Tensor) -> Tensor:
    return x * (x + 3).clamp(0, 6) / 6


@pointwise("hardswish_backward")
def hardswish_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.where(x < 3, grad * (x / 3 + 0.5), grad).masked_fill(x <= -3, 0)


@pointwise("softshrink")
def softshrink(x: Tensor, limit: Any) -> Tensor:
    return x - x.clamp(-limit, limit)


@pointwise("hardshrink_backward", "softshrink_backward")
def shrink_backward(grad: Tensor, x: Tensor, limit: Any) -> Tensor:
    return grad.masked_fill(x.abs() <= limit, 0)


@pointwise("log_sigmoid_backward")
def log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Any) -> Tensor:
    return grad * (-x).sigmoid()


def _below_largest(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    require(not half_to_float)
    return x - x.amax(dim, True)


@decomposes("_softmax", dtypes=FLOATS)
@in_float32
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = _below_largest(x, dim, half_to_float).exp()
    return weights / weights.sum(dim, True)


@decomposes("_log_softmax", dtypes=FLOATS)
@in_float32
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = _below_largest(x, dim, half_to_float)
    return shifted - shifted.exp().sum(dim, True).log()


@decomposes("_softmax_backward_data", dtypes=FLOATS)
@in_float32
def softmax_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return result * (grad - (grad * result).sum(dim, True))


@decomposes("_log_softmax_backward_data", dtypes=FLOATS)
@in_float32
def log_softmax_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return grad - result.exp() * grad.sum(dim, True)
