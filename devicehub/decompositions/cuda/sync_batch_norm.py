"""The steps of ``nn.SyncBatchNorm`` between its collectives. The CPU has no kernels for them."""

from __future__ import annotations

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import FLOATS, all_but_channels, along, wide
from devicehub.decompositions.machinery.table import decomposes


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return along(wide(values), 1, x.dim())


@decomposes("batch_norm_stats", dtypes=FLOATS)
def stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x, dims = wide(x), all_but_channels(x)
    mean = x.mean(dims)
    deviation = x - _per_channel(mean, x)
    return mean, torch.rsqrt((deviation * deviation).mean(dims) + eps)


@decomposes("batch_norm_gather_stats_with_counts", dtypes=FLOATS)
def gather_stats(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """``means``, ``invstds`` and ``counts`` have a row for each rank."""
    counts = counts.to(means.dtype).unsqueeze(1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    variances = (1 / (invstds * invstds) - eps).clamp_min(0)
    squares = ((variances + (means - mean) * (means - mean)) * counts).sum(0)
    invstd = torch.rsqrt(squares / total + eps)
    updates = [
        (running, running * (1 - momentum) + latest * momentum)
        for running, latest in [(running_mean, mean), (running_var, squares / (total - 1))]
        if running is not None
    ]
    for running, updated in updates:
        running.copy_(updated)
    return mean, invstd


@decomposes("batch_norm_elemt", dtypes=FLOATS)
def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    result = (wide(x) - _per_channel(mean, x)) * _per_channel(scale, x)
    return (result if bias is None else result + _per_channel(bias, x)).to(x.dtype)


@decomposes("batch_norm_backward_reduce", dtypes=FLOATS)
def backward_sums(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, ...]:
    grad, dims = wide(grad), all_but_channels(x)
    total = grad.sum(dims)
    weighted = (grad * (wide(x) - _per_channel(mean, x))).sum(dims)
    dtype = (mean if weight is None else weight).dtype
    return (
        total if for_input else None,
        weighted if for_input else None,
        (weighted * invstd).to(dtype) if for_weight else None,
        total.to(dtype, copy=True) if for_bias else None,
    )


@decomposes("batch_norm_backward_elemt", dtypes=FLOATS)
def backward_input(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    weighted: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum().to(total.dtype)
    slope = _per_channel(invstd * invstd * weighted / count, x)
    centred = wide(grad) - _per_channel(total / count, x)
    scale = _per_channel(invstd if weight is None else invstd * weight, x)
    return ((centred - (wide(x) - _per_channel(mean, x)) * slope) * scale).to(x.dtype)
