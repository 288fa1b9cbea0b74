"""Pointwise arithmetic and rounding."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import (
    EVERY,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    ORDERED,
    REALS,
    require,
    wide,
)
from devicehub.decompositions.machinery.table import decomposes, pointwise

_INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(x: Tensor) -> Tensor:
    return x.resolve_neg().view(_INTEGER_OF_SIZE[x.itemsize])


@decomposes("sub.Tensor")
def sub(x: Tensor, y: Tensor, *, alpha: Any) -> Tensor:
    return torch.add(x, y, alpha=-alpha)


@decomposes("neg", dtypes=REALS)
def neg(x: Tensor) -> Tensor:
    return x * -1


@decomposes("reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return torch.div(1, x)


@pointwise("rsqrt", dtypes=INEXACT, to_float=True)
def rsqrt(x: Tensor) -> Tensor:
    return x.sqrt().reciprocal()


@decomposes("abs", dtypes=REALS)
def absolute(x: Tensor) -> Tensor:
    # Adding 0 turns -0 into +0.
    return torch.maximum(x, -x) + 0 if x.is_signed() else x


@decomposes("sign", "sgn", dtypes=ORDERED)
def sign(x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@decomposes("signbit", dtypes=ORDERED)
def signbit(x: Tensor) -> Tensor:
    return (_bits(x) if x.is_floating_point() else x) < 0


@pointwise("copysign.Tensor", to_float=True)
def copysign(x: Tensor, y: Tensor) -> Tensor:
    limits = torch.iinfo(_INTEGER_OF_SIZE[x.itemsize])
    return ((_bits(x) & limits.max) + (_bits(y) & limits.min)).view(x.dtype)


@pointwise("addcmul", dtypes=NUMBERS)
def addcmul(x: Tensor, first: Tensor, second: Tensor, *, value: Any) -> Tensor:
    require(x.dtype in INEXACT or isinstance(value, int))
    require(x.is_complex() or not isinstance(value, complex))
    return x + (first if value == 1 else first * value) * second


@pointwise("addcdiv", dtypes=INEXACT)
def addcdiv(x: Tensor, first: Tensor, second: Tensor, *, value: Any) -> Tensor:
    require(x.is_complex() or not isinstance(value, complex))
    return x + (first if value == 1 else first * value) / second


@pointwise("lerp.Scalar", dtypes=INEXACT)
def lerp_by_number(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    require(start.is_complex() or not isinstance(weight, complex))
    nearer, share = (start, weight) if abs(weight) < 0.5 else (end, weight - 1)
    return torch.add(nearer, end - start, alpha=share)


@pointwise("_add_relu.Tensor", "_add_relu.Scalar", dtypes=REALS)
def add_relu(x: Tensor, y: Tensor, alpha: Any) -> Tensor:
    return torch.add(x, y, alpha=alpha).relu()


@decomposes("pow.Tensor_Scalar")
def power_of_number(x: Tensor, exponent: Any) -> Tensor:
    dtype = torch.result_type(x, exponent)
    require(dtype in NUMBERS)
    x = wide(x.to(dtype))
    if exponent == 0:
        return torch.ones_like(x)
    if exponent in (0.5, -0.5):
        return x.sqrt() if exponent > 0 else x.rsqrt()
    if exponent in (1, 2, 3, -1, -2):
        product = math.prod([x] * int(abs(exponent) - 1), start=x)
        return product if exponent.real > 0 else product.reciprocal()
    return x.pow(x.new_full((), exponent))


@pointwise("pow.Scalar", dtypes=NUMBERS)
def number_to_power(base: Tensor, exponent: Tensor) -> Tensor:
    return base.pow(exponent)


@pointwise("pow.Tensor_Tensor", dtypes=INTEGERS)
def integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """By squaring. A negative exponent leaves nothing of any base but 1 and -1."""
    negative = exponent < 0
    rest = torch.where(negative, exponent & 1, exponent)
    result = (~negative | (base.abs() == 1)).to(base.dtype)
    for _ in range(int(rest.amax()).bit_length()):
        result = torch.where((rest & 1) == 1, result * base, result)
        base, rest = base * base, rest // 2
    return result


@pointwise("floor_divide")
def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    rest = x.fmod(y)
    quotient = (x - rest) / y - _signs_differ(rest, y).to(x.dtype)
    plain = x / y
    return torch.where(
        (y == 0) | (plain.isinf() & x.isfinite()), plain, quotient.round().copysign(plain)
    )


def _signs_differ(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@decomposes("div.Tensor_mode")
def divide_and_round(x: Tensor, y: Tensor, *, rounding_mode: str | None) -> Tensor:
    if rounding_mode is None:
        return torch.div(x, y)
    if rounding_mode == "floor":
        return torch.floor_divide(x, y)
    dtype = torch.result_type(x, y)
    require(dtype in REALS)
    if dtype in FLOATS:
        return torch.div(x, y).trunc()
    x = torch.as_tensor(x, dtype=dtype, device=y.device if not isinstance(x, Tensor) else None)
    return (x - x.fmod(y)) // y


@pointwise("remainder.Tensor", "remainder.Scalar_Tensor", dtypes=REALS)
def remainder(x: Tensor, y: Tensor) -> Tensor:
    rest = x.fmod(y)
    return torch.where(_signs_differ(rest, y), rest + y, rest)


@pointwise("gcd", dtypes=INTEGERS)
def gcd(x: Tensor, y: Tensor) -> Tensor:
    x, y = torch.broadcast_tensors(x.abs(), y.abs())
    while y.any():
        done = y == 0
        x, y = torch.where(done, x, y), x.fmod(y.masked_fill(done, 1))
    return x


@pointwise("lcm", dtypes=INTEGERS)
def lcm(x: Tensor, y: Tensor) -> Tensor:
    divisor = x.gcd(y)
    return (x // divisor.masked_fill(divisor == 0, 1) * y).abs()


@decomposes("floor", "ceil", "round", "trunc", dtypes=INTEGERS)
def whole_already(x: Tensor) -> Tensor:
    return x


@pointwise("ceil")
def ceil(x: Tensor) -> Tensor:
    return -(-x).floor()


@pointwise("trunc")
def trunc(x: Tensor) -> Tensor:
    return torch.where(x < 0, x.ceil(), x.floor())


@pointwise("round")
def round_half_to_even(x: Tensor) -> Tensor:
    below = x.floor()
    excess = x - below
    up = (excess > 0.5) | ((excess == 0.5) & (below.fmod(2) != 0))
    return (below + up).copysign(x)


@pointwise("round.decimals")
def round_to_decimals(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


@decomposes("nan_to_num", dtypes=EVERY)
def nan_to_num(x: Tensor, nan: float | None, high: float | None, low: float | None) -> Tensor:
    if x.is_complex():
        return torch.complex(*(nan_to_num(part, nan, high, low) for part in (x.real, x.imag)))
    if not x.is_floating_point():
        return x
    largest = torch.finfo(x.dtype).max
    result = x.masked_fill(x.isposinf(), largest if high is None else high)
    result = result.masked_fill(x.isneginf(), -largest if low is None else low)
    return result.masked_fill(x.isnan(), nan or 0.0)


@decomposes("nextafter", dtypes=FLOATS)
def nextafter(x: Tensor, toward: Tensor) -> Tensor:
    require(isinstance(toward, Tensor))
    dtype, device = torch.result_type(x, toward), toward.device if x.is_cpu else x.device
    x, toward = x.to(device, dtype), toward.to(device, dtype)
    # The bits of a number count up as it moves away from zero.
    start = torch.where(x == 0, toward.sign() * 0, x)
    outward = ((toward > x) == (x > 0)) | (x == 0)
    bits = _bits(start)
    moved = torch.where(outward, bits + 1, bits - 1).view(dtype)
    return torch.where(x.isnan() | toward.isnan(), x + toward, moved.where(x != toward, toward))


@decomposes("frexp.Tensor", dtypes=FLOATS)
def frexp(given: Tensor) -> tuple[Tensor, Tensor]:
    x = wide(given)
    limits = torch.finfo(x.dtype)
    digits, lowest = round(-math.log2(limits.eps)), round(math.log2(limits.tiny))
    subnormal = x.abs() < limits.tiny
    normal = torch.where(subnormal, x * 2.0**digits, x)
    excess = _bits(normal.abs()) // 2**digits + lowest
    mantissa = (_bits(normal) - excess * 2**digits).view(x.dtype)
    regular = x.isfinite() & (x != 0)
    exponent = torch.where(subnormal, excess - digits, excess) * regular
    return mantissa.where(regular, x).to(given.dtype), exponent.int()
