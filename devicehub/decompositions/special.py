"""The error and gamma functions and their relatives, orthogonal polynomials, Bessel functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, special

from devicehub.decompositions.elementary import real_function
from devicehub.decompositions.machinery.approximation import Series
from devicehub.decompositions.machinery.common import FULL_FLOATS, require

full_precision = functools.partial(real_function, dtypes=FULL_FLOATS)

_ROOT_HALF = math.sqrt(0.5)
#: The Bernoulli numbers of even index, from the second.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
#: Asymptotic series start this far from the argument, where those numbers suffice.
_SHIFT = 10
_HIGHEST_DEGREE = 256

# In t = 4 / (x + 4), which maps all positive numbers to (0, 1].
_ERFCX = Series(lambda t: special.erfcx(4 / t - 4) / t, 0, 1)
_CENTRAL_ERFINV = Series(lambda square: square.sqrt().erfinv() / square.sqrt(), 0, 0.25)
# In log(-log(p)), from the least float64 up to p = 1/4.
_TAIL_NDTRI = Series(lambda t: special.ndtri((-t.exp()).exp()) / (t / 2).exp(), 0.3, 6.55)
_CENTRAL_LGAMMA = Series(lambda x: x.lgamma() / ((x - 1) * (x - 2)), 1, 2)


@full_precision("special_erfcx")
def erfcx(x: Tensor) -> Tensor:
    t = 4 / (x.abs() + 4)
    positive = _ERFCX(t) * t
    return torch.where(x < 0, (x * x).exp() * x.erfc(), positive)


def _lower_tail(p: Tensor) -> Tensor:
    depth = -p.log()
    return (_TAIL_NDTRI(depth.log()) * depth.sqrt()).masked_fill(p == 0, -math.inf)


@real_function("erfinv")
def erfinv(x: Tensor) -> Tensor:
    tail = (_lower_tail((1 - x.abs()) / 2) * _ROOT_HALF).copysign(x)
    return torch.where(x.abs() <= 0.5, _CENTRAL_ERFINV(x * x) * x, tail)


@full_precision("special_ndtri")
def ndtri(p: Tensor) -> Tensor:
    x = p * 2 - 1
    tail = _lower_tail(torch.minimum(p, 1 - p)).copysign(x)
    return torch.where(x.abs() <= 0.5, _CENTRAL_ERFINV(x * x) * x / _ROOT_HALF, tail)


def _in_inverse_squares(x: Tensor, coefficients: list[float]) -> Tensor:
    inverse, total = (x * x).reciprocal(), torch.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = (total + coefficient) * inverse
    return total


def _half_turns(x: Tensor) -> Tensor:
    """pi * x, less whole half turns, which a product would round away."""
    return (x - x.round()) * math.pi


@real_function("lgamma")
def lgamma(x: Tensor) -> Tensor:
    size = x.abs()
    # Small arguments are stepped into [1, 2], between the function's two zeros.
    reduced, product = size.where(size >= 1, size + 1), torch.ones_like(x)
    for _ in range(_SHIFT - 2):
        above = reduced > 2
        reduced = reduced.where(~above, reduced - 1)
        product = product.where(~above, product * reduced)
    zeros = torch.where(size < 1, size * (size - 1), (reduced - 1) * (reduced - 2))
    small = _CENTRAL_LGAMMA(reduced) * zeros + torch.where(size < 1, -size.log(), product.log())
    terms = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]
    stirling = (size - 0.5) * (size.log() - 1) + (math.log(math.tau) - 1) / 2
    positive = torch.where(size < _SHIFT, small, stirling + _in_inverse_squares(size, terms) * size)
    reflected = (math.pi / _half_turns(x).sin().abs()).log() - size.log() - positive
    return torch.where(x < 0, reflected, positive).masked_fill(size.isposinf(), math.inf)


@real_function("digamma")
def digamma(x: Tensor) -> Tensor:
    start = torch.where(x < 0, 1 - x, x)
    far = start + _SHIFT
    terms = [number / (2 * k) for k, number in enumerate(_BERNOULLI, 1)]
    result = far.log() - 0.5 / far - _in_inverse_squares(far, terms)
    for step in reversed(range(_SHIFT)):
        result -= (start + step if step else start).reciprocal()
    reflected = (result - math.pi / _half_turns(x).tan()).masked_fill(x == x.floor(), math.nan)
    return torch.where(x < 0, reflected, result)


def _hurwitz(order: Any, q: Tensor) -> Tensor:
    """For positive q, by the Euler-Maclaurin formula."""
    far = q + _SHIFT
    power, inverse = far.pow(-order), far.reciprocal()
    total = far.pow(1 - order) / (order - 1) + power / 2
    ratio = inverse * order
    term = power * ratio
    # float32 cannot tell the last terms from nothing.
    for k, number in enumerate(_BERNOULLI[: 4 if q.dtype == torch.float32 else None], 1):
        if k > 1:
            for step in (2 * k - 3, 2 * k - 2):
                term *= ratio.add(inverse, alpha=step)
        total.add_(term, alpha=number / math.factorial(2 * k))
    exponent = -order
    for step in reversed(range(_SHIFT)):
        total += (q + step).pow(exponent)
    return total


def _zeta(order: Any, q: Tensor) -> Tensor:
    """For a negative q the order is whole, and the terms below zero mirror positive ones."""
    if (q > 0).all():
        return _hurwitz(order, q)
    negative, below = q < 0, q.floor()
    starts = torch.stack([torch.where(negative, q - below, q), below + 1 - q, 1 - q])
    result, nearest, beyond = _hurwitz(order, starts)
    result = torch.where(negative, result + (nearest - beyond) * (1 - order % 2 * 2), result)
    return result.masked_fill((q <= 0) & (q == below), math.inf)


@full_precision("special_zeta")
def zeta(order: Tensor, q: Tensor) -> Tensor:
    require(order.isfinite().all() & q.isfinite().all())
    order, q = torch.broadcast_tensors(order, q)
    undefined = (order < 1) | ((q < 0) & (q != q.floor()) & (order != order.floor()))
    return _zeta(order, q).masked_fill(undefined, math.nan).masked_fill(order == 1, math.inf)


@real_function("polygamma")
def polygamma(order: int, x: Tensor) -> Tensor:
    if order == 0:
        return x.digamma()
    # The CPU's series stop short of float64's precision, and these would not repeat its errors.
    require(x.dtype == torch.float32)
    if order == 1:
        result = _hurwitz(2, torch.where(x < 0, 1 - x, x))
        return torch.where(x < 0, (math.pi / (x * math.pi).sin()).square() - result, result)
    # Beyond this the factorial overflows float32, and the powers vanish before it.
    require(order <= 20)
    require(x.isfinite().all())
    return _zeta(order + 1, x) * float(math.factorial(order) * (-1) ** (order + 1))


Step = Callable[[Tensor, int, Tensor, Tensor], Tensor]


def _polynomials(name: str, first: Callable[[Tensor], Tensor], step: Step) -> None:
    """``step(x, k, of degree k, of degree k - 1)`` gives the polynomial of degree k + 1."""

    @full_precision(f"special_{name}")
    def evaluate(x: Tensor, degree: Tensor) -> Tensor:
        degree, x = degree.trunc(), x * 2 - 1 if name.startswith("shifted") else x
        highest = float(degree.amax())
        require(highest <= _HIGHEST_DEGREE)
        earlier, current = torch.ones_like(x), first(x)
        result = earlier * (degree == 0)
        for k in range(1, int(max(highest, 0)) + 1):
            result = torch.where(degree == k, current, result)
            earlier, current = current, step(x, k, current, earlier)
        return result


_CHEBYSHEV_FIRSTS: dict[str, Callable[[Tensor], Tensor]] = {
    "t": lambda x: x,
    "u": lambda x: x * 2,
    "v": lambda x: x * 2 - 1,
    "w": lambda x: x * 2 + 1,
}
for _kind, _first in _CHEBYSHEV_FIRSTS.items():
    for _prefix in ("", "shifted_"):
        _name = f"{_prefix}chebyshev_polynomial_{_kind}"
        _polynomials(_name, _first, lambda x, k, p, q: x * 2 * p - q)
_polynomials("hermite_polynomial_h", lambda x: x * 2, lambda x, k, p, q: (x * p - q * k) * 2)
_polynomials("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - q * k)
_polynomials(
    "laguerre_polynomial_l",
    lambda x: 1 - x,
    lambda x, k, p, q: ((2 * k + 1 - x) * p - q * k) / (k + 1),
)
_polynomials(
    "legendre_polynomial_p",
    lambda x: x,
    lambda x, k, p, q: (x * (2 * k + 1) * p - q * k) / (k + 1),
)


# Bessel functions of order 0 and 1 are a series near zero, and another in 1/x beyond it.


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
