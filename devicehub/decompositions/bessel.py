"""Bessel functions of order 0 and 1: a series near zero, and another in 1/x beyond it."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor, special

from devicehub.decompositions.approximation import Series
from devicehub.decompositions.common import FULL_FLOATS
from devicehub.decompositions.elementary import real_function

full_precision = functools.partial(real_function, dtypes=FULL_FLOATS)


def _times_power(series: Tensor, x: Tensor, order: int) -> Tensor:
    return series * x if order else series


def _modified(order: int) -> None:
    cpu_scaled_i = getattr(special, f"i{order}e")
    cpu_i = getattr(special, f"i{order}")
    cpu_k = getattr(special, f"modified_bessel_k{order}")
    cpu_scaled_k = getattr(special, f"scaled_modified_bessel_k{order}")
    sign = 1 if order else -1

    # The factor keeps the series level, so that its rounding is even over the range.
    near_i = Series(lambda x: cpu_scaled_i(x) * ((1 + x) / x) ** order * (1 + x).sqrt(), 0, 4)
    far_i = Series(lambda t: cpu_scaled_i(1 / t) / t.sqrt(), 0, 1 / 4)
    far_k = Series(lambda t: cpu_scaled_k(1 / t) / t.sqrt(), 0, 1)

    def k_without_logarithm(square: Tensor) -> Tensor:
        x = square.sqrt()
        return _times_power(cpu_k(x) - sign * x.log() * cpu_i(x), x, order)

    near_k = Series(k_without_logarithm, 0, 1)

    @real_function(f"special_i{order}e")
    def scaled_i(x: Tensor) -> Tensor:
        size = x.abs()
        near = _times_power(near_i(size) * (1 + size).rsqrt(), size / (1 + size), order)
        result = torch.where(size <= 4, near, far_i(size.reciprocal()) * size.rsqrt())
        return result.copysign(x) if order else result

    @real_function("special_i1" if order else "i0")
    @full_precision(f"special_modified_bessel_i{order}")
    def i(x: Tensor) -> Tensor:
        return scaled_i(x) * x.abs().exp()

    def near_and_scaled_far_k(x: Tensor) -> tuple[Tensor, Tensor]:
        smooth = near_k(x * x)
        near = (smooth / x if order else smooth) + x.log() * i(x) * sign
        return near.masked_fill(x == 0, math.inf), far_k(x.reciprocal()) * x.rsqrt()

    @full_precision(f"special_modified_bessel_k{order}")
    def k(x: Tensor) -> Tensor:
        near, far = near_and_scaled_far_k(x)
        return torch.where(x <= 1, near, far * (-x).exp())

    @full_precision(f"special_scaled_modified_bessel_k{order}")
    def scaled_k(x: Tensor) -> Tensor:
        near, far = near_and_scaled_far_k(x)
        return torch.where(x <= 1, near * x.exp(), far)


def _ordinary(order: int) -> None:
    cpu_j, cpu_y = getattr(special, f"bessel_j{order}"), getattr(special, f"bessel_y{order}")
    turn = 5.0

    def y_without_logarithm(square: Tensor) -> Tensor:
        x = square.sqrt()
        return _times_power(cpu_y(x) - x.log() * cpu_j(x) * (2 / math.pi), x, order)

    # Far out, J + iY is exp(ix) / sqrt(x) times a slowly changing amplitude.
    def amplitude(t: Tensor) -> Tensor:
        x = 1 / t
        return torch.complex(cpu_j(x), cpu_y(x)) * torch.polar(x.sqrt(), -x)

    near_j = Series(lambda square: cpu_j(square.sqrt()) / square ** (order / 2), 0, turn**2)
    near_y = Series(y_without_logarithm, 0, turn**2)
    in_phase = Series(lambda t: amplitude(t).real, 0, 1 / turn)
    quadrature = Series(lambda t: amplitude(t).imag, 0, 1 / turn)

    def wave(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
        t = x.reciprocal()
        return (in_phase(t) * first + quadrature(t) * second) * x.rsqrt()

    @full_precision(f"special_bessel_j{order}")
    def j(x: Tensor) -> Tensor:
        size = x.abs()
        near = _times_power(near_j(x * x), x, order)
        far = _times_power(wave(size, size.cos(), -size.sin()), x.sign(), order)
        return torch.where(size <= turn, near, far)

    @full_precision(f"special_bessel_y{order}")
    def y(x: Tensor) -> Tensor:
        smooth, j_near = near_y(x * x), _times_power(near_j(x * x), x, order)
        near = (smooth / x if order else smooth) + x.log() * j_near * (2 / math.pi)
        near = near.masked_fill(x == 0, -math.inf)
        return torch.where(x <= turn, near, wave(x, x.sin(), x.cos()))


for _order in (0, 1):
    _modified(_order)
    _ordinary(_order)


@full_precision("special_spherical_bessel_j0")
def spherical_j0(x: Tensor) -> Tensor:
    return (x.sin() / x).masked_fill(x == 0, 1).masked_fill(x.isinf(), 0)
