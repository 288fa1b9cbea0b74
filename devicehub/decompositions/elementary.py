"""Exponentials, logarithms, and trigonometric and hyperbolic functions of real numbers."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from devicehub.decompositions.machinery.table import pointwise

real_function = functools.partial(pointwise, to_float=True)

#: Beyond this, x * x + 1 rounds to x * x in any dtype.
_LARGE = 2.0**28


@real_function("exp2")
def exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, x)


def _logarithm(x: Tensor, base: float) -> Tensor:
    """Exact at the powers of the base, where programs take its floor."""
    estimate = x.log() / math.log(base)
    whole = (estimate + 0.5).floor()
    return torch.where(torch.pow(base, whole) == x, whole, estimate)


@real_function("log2")
def log2(x: Tensor) -> Tensor:
    return _logarithm(x, 2.0)


@real_function("log10")
def log10(x: Tensor) -> Tensor:
    return _logarithm(x, 10.0)


@real_function("tan")
def tan(x: Tensor) -> Tensor:
    return x.sin() / x.cos()


@real_function("asin")
def asin(x: Tensor) -> Tensor:
    return x.atan2(((1 - x) * (1 + x)).sqrt())


@real_function("acos")
def acos(x: Tensor) -> Tensor:
    return ((1 - x) * (1 + x)).sqrt().atan2(x)


@real_function("atan")
def atan(x: Tensor) -> Tensor:
    return x.atan2(x.new_ones(()))


@real_function("sinh")
def sinh(x: Tensor) -> Tensor:
    return x.tanh() * x.cosh()


@real_function("cosh")
def cosh(x: Tensor) -> Tensor:
    # In two halves, since exp(x) overflows before cosh(x) does.
    root = (x.abs() / 2).exp()
    return root / 2 * root + (root * root * 2).reciprocal()


@real_function("asinh")
def asinh(x: Tensor) -> Tensor:
    size = x.abs()
    moderate = (size + x * x / (1 + (1 + x * x).sqrt())).log1p()
    return torch.where(size > _LARGE, size.log() + math.log(2), moderate).copysign(x)


@real_function("acosh")
def acosh(x: Tensor) -> Tensor:
    excess = x - 1
    moderate = (excess + excess.sqrt() * (x + 1).sqrt()).log1p()
    return torch.where(x > _LARGE, x.log() + math.log(2), moderate)


@real_function("atanh")
def atanh(x: Tensor) -> Tensor:
    return (x.log1p() - (-x).log1p()) / 2


@pointwise("hypot")
def hypot(x: Tensor, y: Tensor) -> Tensor:
    # Not abs(), which for complex numbers is written in this.
    x, y = torch.maximum(x, -x), torch.maximum(y, -y)
    larger = torch.maximum(x, y)
    ratio = torch.minimum(x, y) / larger
    length = (larger * (1 + ratio * ratio).sqrt()).masked_fill(larger == 0, 0)
    return length.masked_fill(x.isposinf() | y.isposinf(), math.inf)


@real_function("logit")
def logit(x: Tensor, eps: float | None) -> Tensor:
    if eps is not None and eps >= 0:
        x = x.masked_fill(x > 1 - eps, 1 - eps).masked_fill(x < eps, eps)
    return (x / (1 - x)).log()


@pointwise("logit_backward")
def logit_backward(grad: Tensor, x: Tensor, eps: float | None) -> Tensor:
    margin, outside = (0.0, math.nan) if eps is None or eps < 0 else (eps, 0.0)
    return (grad / (x * (1 - x))).masked_fill((x < margin) | (x > 1 - margin), outside)
