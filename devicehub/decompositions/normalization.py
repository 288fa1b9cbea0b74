"""Batch, layer, group and weight normalization."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import (
    FLOATS,
    Gradients,
    all_but_channels,
    along,
    aten,
    only,
    require,
    wide,
)
from devicehub.decompositions.machinery.table import decomposes, in_float32

Triple = tuple[Tensor, Tensor, Tensor]


def _moments(x: Tensor, dims: list[int]) -> Triple:
    """The mean, the deviations from it and the variance."""
    mean = x.mean(dims, True)
    deviation = x - mean
    return mean, deviation, (deviation * deviation).mean(dims, True)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _through_moments(grad: Tensor, normalized: Tensor, scale: Tensor, dims: list[int]) -> Tensor:
    """The gradient of an input that was normalized by its own mean and variance."""
    along_itself = normalized * (grad * normalized).mean(dims, True)
    return (grad - grad.mean(dims, True) - along_itself) * scale


def _channels(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    return [None if vector is None else along(wide(vector), 1, x.dim()) for vector in vectors]


@decomposes("native_batch_norm", "_native_batch_norm_legit", dtypes=FLOATS)
def batch_norm(
    given: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Triple:
    x = wide(given)
    if not training:
        mean, variance = _channels(x, running_mean, running_var)
        result = _affine((x - mean) * (variance + eps).rsqrt(), *_channels(x, weight, bias))
        return result.to(given.dtype), x.new_empty(0), x.new_empty(0)
    mean, deviation, variance = _moments(x, all_but_channels(x))
    scale = (variance + eps).rsqrt()
    result = _affine(deviation * scale, *_channels(x, weight, bias)).to(given.dtype)
    if running_mean is not None:
        count = x.numel() // x.shape[1]
        fresh = mean.view(-1), variance.view(-1) * count / (count - 1)
        running = running_mean, running_var
        updated = [
            (wide(old) * (1 - momentum) + new * momentum).to(old.dtype)
            for old, new in zip(running, fresh, strict=True)
        ]
        for old, new in zip(running, updated, strict=True):
            old.copy_(new)
    return result, mean.view(-1), scale.view(-1)


@decomposes("_native_batch_norm_legit.no_stats")
def batch_norm_without_running(x: Tensor, weight: Any, bias: Any, *settings: Any) -> Any:
    return torch.native_batch_norm(x, weight, bias, None, None, *settings)


@decomposes("_batch_norm_with_update")
def batch_norm_with_update(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    reserve = x.new_empty(0, dtype=torch.uint8)
    return *aten.native_batch_norm(x, *args[:4], True, *args[4:]), reserve


@decomposes("native_batch_norm_backward", dtypes=FLOATS)
@in_float32
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Any,
    running_var: Any,
    saved_mean: Any,
    saved_scale: Any,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> Gradients:
    saved = (saved_mean, saved_scale) if training else (running_mean, (running_var + eps).rsqrt())
    mean, scale, weight = _channels(x, *saved, weight)
    normalized, dims = (x - mean) * scale, all_but_channels(x)
    scale = _affine(scale, weight, None)
    return only(
        wanted,
        lambda: _through_moments(grad, normalized, scale, dims) if training else grad * scale,
        lambda: (grad * normalized).sum(dims),
        lambda: grad.sum(dims),
    )


@decomposes("native_layer_norm", dtypes=FLOATS)
@in_float32
def layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Triple:
    mean, deviation, variance = _moments(x, list(range(-len(shape), 0)))
    scale = (variance + eps).rsqrt()
    return _affine(deviation * scale, weight, bias), mean if x.numel() else mean.zero_(), scale


@decomposes("native_layer_norm_backward", dtypes=FLOATS)
@in_float32
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: list[bool],
) -> Gradients:
    normalized, dims = (x - mean) * scale, list(range(-len(shape), 0))
    return only(
        wanted,
        lambda: _through_moments(_affine(grad, weight, None), normalized, scale, dims),
        lambda: (grad * normalized).sum_to_size(shape),
        lambda: grad.sum_to_size(shape),
    )


def _in_groups(x: Tensor, groups: int) -> Tensor:
    return x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)


@decomposes("native_group_norm", dtypes=FLOATS)
@in_float32
def group_norm(x: Tensor, weight: Any, bias: Any, *settings: Any) -> Triple:
    groups, eps = settings[-2:]
    mean, deviation, variance = _moments(_in_groups(x, groups), [2])
    scale = (variance + eps).rsqrt()
    result = _affine((deviation * scale).reshape(x.shape), *_channels(x, weight, bias))
    return result, mean[..., 0], scale[..., 0]


@decomposes("native_group_norm_backward", dtypes=FLOATS)
@in_float32
def group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Any, *settings: Any
) -> Gradients:
    groups, wanted = settings[-2:]
    scale = scale[..., None]
    normalized = (_in_groups(x, groups) - mean[..., None]) * scale
    weighted = _in_groups(_affine(grad, *_channels(x, weight, None)), groups)
    return only(
        wanted,
        lambda: _through_moments(weighted, normalized, scale, [2]).reshape(x.shape),
        lambda: (grad * normalized.reshape(x.shape)).sum(all_but_channels(x)),
        lambda: grad.sum(all_but_channels(x)),
    )


@decomposes("_weight_norm_interface", dtypes=FLOATS)
@in_float32
def weight_norm(direction: Tensor, length: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    require(dim in (0, direction.dim() - 1) and length.dtype == direction.dtype)
    norms = (direction * direction).sum_to_size(length.shape).sqrt()
    return direction * (length / norms), norms


@decomposes("_weight_norm_interface_backward", dtypes=FLOATS)
def weight_norm_backward(
    grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    unit = wide(direction) / norms
    of_length = (grad * unit).sum_to_size(length.shape)
    of_direction = (grad - unit * of_length) * (length / wide(norms))
    return of_direction.to(direction.dtype), of_length.to(length.dtype)
