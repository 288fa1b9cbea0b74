"""Comparisons, bounds, and logical and bitwise operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import BOOL, EVERY, INTEGERS, ORDERED, REALS, require
from devicehub.decompositions.machinery.table import common_dtype, decomposes, pointwise


def _as_operand(number: Any, beside: Tensor) -> Tensor:
    """A number as a 0-dim tensor on the host, rounded as torch's operators round it."""
    if isinstance(number, Tensor):
        return number
    exact = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
    operand = torch.scalar_tensor(number, dtype=exact[type(number)], device="cpu")
    return operand.to(torch.result_type(beside, number))


def _comparison(name: str, compare: Callable[[Tensor, Tensor], Tensor], *overloads: str) -> None:
    def with_tensors(x: Any, y: Any) -> Tensor:
        return compare(_as_operand(x, y), _as_operand(y, x))

    decomposes(*(f"{name}.{overload}" for overload in overloads))(with_tensors)


_comparison("eq", torch.eq, "Scalar")
_comparison("lt", torch.lt, "Scalar")
_comparison("ne", lambda x, y: ~(x == y), "Scalar", "Tensor")
_comparison("gt", lambda x, y: torch.lt(y, x), "Scalar", "Tensor")
_comparison("le", lambda x, y: (x < y) | (x == y), "Scalar", "Tensor")
_comparison("ge", lambda x, y: torch.lt(y, x) | (x == y), "Scalar", "Tensor")


@decomposes("equal")
def equal(x: Tensor, y: Tensor) -> bool:
    require(x.device == y.device)
    return x.shape == y.shape and bool((x == y).all())


@decomposes("_assert_async", "_assert_async.msg")
def assert_true(x: Tensor, message: str = "") -> None:
    require(x.numel() == 1 and x)


@decomposes("isnan")
def isnan(x: Tensor) -> Tensor:
    return x != x


@decomposes("isneginf", dtypes=ORDERED)
def isneginf(x: Tensor) -> Tensor:
    return x == -math.inf


@pointwise("minimum", dtypes=ORDERED)
def minimum(x: Tensor, y: Tensor) -> Tensor:
    return -torch.maximum(-x, -y) if x.is_floating_point() else torch.where(x < y, x, y)


@pointwise("fmax", dtypes=ORDERED)
def fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x < y) | x.isnan(), y, x)


@pointwise("fmin", dtypes=ORDERED)
def fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((y < x) | x.isnan(), y, x)


@decomposes("clamp", "clamp.Tensor", "clamp_min", "clamp_min.Tensor")
def clamp(x: Tensor, low: Any, high: Any = None) -> Tensor:
    dtype = common_dtype([each for each in (x, low, high) if each is not None])
    require(dtype in REALS or (dtype == torch.bool and (low is None or high is None)))
    x = x.to(dtype)
    for bound, limit in ((low, torch.maximum), (high, torch.minimum)):
        if bound is not None:
            x = limit(x, bound if isinstance(bound, Tensor) else x.new_full((), bound))
    return x


@decomposes("clamp_max", "clamp_max.Tensor")
def clamp_max(x: Tensor, high: Any) -> Tensor:
    return clamp(x, None, high)


@pointwise("heaviside", dtypes=ORDERED)
def heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    return torch.where(x == 0, at_zero, (x > 0).to(x.dtype))


@decomposes("logical_not", dtypes=EVERY)
def logical_not(x: Tensor) -> Tensor:
    return x == x.new_zeros(())


@pointwise("logical_and", dtypes=EVERY)
def logical_and(x: Tensor, y: Tensor) -> Tensor:
    return x.bool() * y.bool()


@pointwise("logical_or", dtypes=EVERY)
def logical_or(x: Tensor, y: Tensor) -> Tensor:
    return x.bool() + y.bool()


@pointwise("logical_xor", dtypes=EVERY)
def logical_xor(x: Tensor, y: Tensor) -> Tensor:
    return x.bool() != y.bool()


decomposes("bitwise_not", dtypes=BOOL)(logical_not)
pointwise("bitwise_and.Tensor", dtypes=BOOL)(logical_and)
pointwise("bitwise_or.Tensor", dtypes=BOOL)(logical_or)
pointwise("bitwise_xor.Tensor", dtypes=BOOL)(logical_xor)


@decomposes("bitwise_not", dtypes=INTEGERS)
def bitwise_not(x: Tensor) -> Tensor:
    return -x - 1


@pointwise("bitwise_or.Tensor", dtypes=INTEGERS)
def bitwise_or(x: Tensor, y: Tensor) -> Tensor:
    return x + (y - (x & y))


@pointwise("bitwise_xor.Tensor", dtypes=INTEGERS)
def bitwise_xor(x: Tensor, y: Tensor) -> Tensor:
    return (x | y) - (x & y)


def _power_of_two(exponent: Tensor) -> Tensor:
    """Zero for an exponent that is negative or beyond the dtype's width."""
    width = 8 * exponent.itemsize
    powers = torch.tensor([0, *(1 << i for i in range(63)), -(1 << 63)], device="cpu")
    table = powers[: width + 1].to(exponent.dtype).to(exponent.device)
    return table.take((exponent.long() + 1) * ((exponent >= 0) & (exponent < width)))


@pointwise("bitwise_left_shift.Tensor", dtypes=INTEGERS)
def shift_left(x: Tensor, count: Tensor) -> Tensor:
    return x * _power_of_two(count)


@pointwise("bitwise_right_shift.Tensor", dtypes=INTEGERS)
def shift_right(x: Tensor, count: Tensor) -> Tensor:
    divisor = _power_of_two(count)
    return torch.where(divisor > 0, x // divisor.clamp_min(1), -(x < 0).to(x.dtype))


decomposes("__lshift__.Scalar", "__lshift__.Tensor")(torch.bitwise_left_shift)
decomposes("__rshift__.Scalar", "__rshift__.Tensor")(torch.bitwise_right_shift)
