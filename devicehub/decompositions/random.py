"""Random operators, from uniform numbers."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import (
    COMPLEX,
    FLOATS,
    HALVES,
    INEXACT,
    ORDERED,
    REALS,
    require,
    resized,
    wide,
)
from devicehub.decompositions.machinery.table import decomposes

Generator = torch.Generator | None


def _uniform(like: Tensor, generator: Generator) -> Tensor:
    """In [0, 1), and in float32 unless ``like`` is float64."""
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    return like.new_empty(like.shape, dtype=dtype).uniform_(generator=generator)


def _exponential(like: Tensor, generator: Generator) -> Tensor:
    """Never zero, in float16 either, since samplers divide by it."""
    uniform = _uniform(like, generator)
    return -(-uniform.clamp_min(torch.finfo(uniform.dtype).eps / 2)).log1p()


@decomposes("uniform_", dtypes=HALVES)
def uniform_half(x: Tensor, low: float, high: float, *, generator: Generator) -> Tensor:
    require(low <= high <= low + torch.finfo(x.dtype).max)
    rounded = (_uniform(x, generator) * (high - low) + low).to(x.dtype)
    return x.copy_(rounded.masked_fill(rounded == high, low))


@decomposes("uniform_", dtypes=COMPLEX)
def uniform_complex(x: Tensor, low: float, high: float, *, generator: Generator) -> Tensor:
    torch.view_as_real(x).uniform_(low, high, generator=generator)
    return x


@decomposes("normal_", dtypes=INEXACT)
def normal_in_place(x: Tensor, mean: float, std: float, *, generator: Generator) -> Tensor:
    require(std >= 0)
    target, std = (torch.view_as_real(x), std * math.sqrt(0.5)) if x.is_complex() else (x, std)
    radius = (_exponential(target, generator) * 2).sqrt()
    target.copy_(radius * (_uniform(target, generator) * math.tau).cos() * std + mean)
    return x


@decomposes("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal(mean: Any, std: Any, *, generator: Generator) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    require(all(each.dtype in FLOATS for each in tensors))
    require((std >= 0).all() if isinstance(std, Tensor) else std >= 0)
    like = torch.broadcast_tensors(*tensors)[0]
    noise = wide(like.new_empty(like.shape)).normal_(generator=generator)
    return (noise * std + mean).to(like.dtype)


@decomposes("log_normal_", dtypes=FLOATS)
def log_normal(x: Tensor, mean: float, std: float, *, generator: Generator) -> Tensor:
    require(std > 0)
    return x.copy_(wide(torch.empty_like(x)).normal_(mean, std, generator=generator).exp())


@decomposes("exponential_", dtypes=FLOATS)
def exponential(x: Tensor, rate: float, *, generator: Generator) -> Tensor:
    require(rate > 0)
    return x.copy_(_exponential(x, generator) / rate)


@decomposes("cauchy_", dtypes=FLOATS)
def cauchy(x: Tensor, median: float, sigma: float, *, generator: Generator) -> Tensor:
    require(sigma > 0)
    return x.copy_(((_uniform(x, generator) - 0.5) * math.pi).tan() * sigma + median)


@decomposes("geometric_", dtypes=REALS)
def geometric(x: Tensor, p: float, *, generator: Generator) -> Tensor:
    require(0 < p < 1)
    return x.copy_((_exponential(x, generator) / -math.log1p(-p)).ceil())


@decomposes("bernoulli_.float", "bernoulli_.Tensor", dtypes=ORDERED)
def bernoulli_in_place(x: Tensor, p: Any, *, generator: Generator) -> Tensor:
    if isinstance(p, Tensor):
        require(p.dtype in FLOATS and ((p >= 0) & (p <= 1)).all())
        p = p.to(x.device).expand_as(x)
    else:
        require(0 <= p <= 1)
    return x.copy_(_uniform(x, generator) < p)


@decomposes("bernoulli.out")
def bernoulli(p: Tensor, *, generator: Generator, out: Tensor) -> Tensor:
    require(out.shape == p.shape)
    return out.bernoulli_(p, generator=generator)


def _random_bits(like: Tensor, generator: Generator) -> Tensor:
    """63 of them in each element."""
    pieces = like.new_empty((3, *like.shape), dtype=torch.float32).uniform_(generator=generator)
    high, middle, low = (pieces * 2**21).long()
    return (high * 2**21 + middle) * 2**21 + low


@decomposes("random_.from", dtypes=ORDERED)
def random_between(x: Tensor, low: int, high: int | None, *, generator: Generator) -> Tensor:
    if x.is_floating_point():
        largest = round(2 / torch.finfo(x.dtype).eps)
        smallest = -largest
    else:
        limits = torch.iinfo(x.dtype) if x.dtype != torch.bool else None
        smallest, largest = (limits.min, limits.max) if limits else (0, 1)
    high = largest + 1 if high is None else high
    require(smallest <= low < high <= largest + 1 and high - low <= 2**63)
    bits = _random_bits(x, generator)
    return x.copy_((bits.fmod(high - low) if high - low < 2**63 else bits) + low)


@decomposes("random_", "random_.to", dtypes=ORDERED)
def random_below(x: Tensor, high: int | None = None, *, generator: Generator) -> Tensor:
    return random_between(x, 0, high, generator=generator)


@decomposes("randperm.generator_out")
def randperm(count: int, *, generator: Generator, out: Tensor) -> Tensor:
    require(out.dtype in (torch.int64, torch.int32))
    return out.copy_(_random_bits(out, generator).argsort(stable=True))


@decomposes("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool, *, generator: Generator) -> Tensor:
    weights = wide(weights)
    require(((weights >= 0) & (weights < math.inf)).all() & (weights.amax(-1) > 0).all())
    if count == 1 or not replacement:
        race = weights / _exponential(weights, generator)
        return race.argmax(-1, True) if count == 1 else race.topk(count).indices
    # A parallel sum can rise a little at a weight of zero, which must never be drawn.
    bounds = weights.cumsum(-1).masked_fill(weights == 0, 0).cummax(-1).values
    draws = _uniform(weights.new_empty(resized(weights.shape, -1, count)), generator)
    return torch.searchsorted(bounds / bounds[..., -1:], draws, right=True)


@decomposes("native_dropout")
def dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or p == 0:
        return input, torch.ones_like(input, dtype=torch.bool)
    mask = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p)
    return input * mask * (0.0 if p == 1 else 1 / (1 - p)), mask


@decomposes("native_dropout_backward")
def dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    return grad * mask * scale


@decomposes("rrelu_with_noise", dtypes=FLOATS)
def rrelu(
    x: Tensor, noise: Tensor, low: Any, high: Any, training: bool, generator: Generator
) -> Tensor:
    require(noise.shape == x.shape)
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    slopes = torch.where(x <= 0, _uniform(x, generator) * (high - low) + low, 1.0).to(x.dtype)
    result = x * slopes
    noise.copy_(slopes)
    return result


@decomposes("rrelu_with_noise_", dtypes=FLOATS)
def rrelu_in_place(x: Tensor, *args: Any) -> Tensor:
    return x.copy_(rrelu(x, *args))
