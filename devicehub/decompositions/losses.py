"""Losses, forward and backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import (
    FLOATS,
    FULL_FLOATS,
    INTEGERS,
    aten,
    positions,
    require,
    wide,
)
from devicehub.decompositions.machinery.table import decomposes, in_float32

_NONE, _MEAN, _SUM = range(3)
_MOST_PAIRS = 1 << 24


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _per_term(grad: Tensor, reduction: int, count: Any) -> Tensor:
    return grad / count if reduction == _MEAN else grad


def _elementwise(name: str, loss: Callable[..., Tensor], slope: Callable[..., Tensor]) -> None:
    """Both functions take the input, the target and the operator's last argument, if any."""

    @decomposes(name, dtypes=FLOATS)
    @in_float32
    def forward(x: Tensor, target: Tensor, reduction: int, *setting: float) -> Tensor:
        require(target.dtype in FLOATS)
        return _reduced(loss(x, target, *setting), reduction)

    @decomposes(f"{name}_backward", dtypes=FLOATS)
    @in_float32
    def backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, *setting: Any) -> Tensor:
        return slope(x, target, *setting) * _per_term(grad, reduction, x.numel())


def _smooth_l1(x: Tensor, target: Tensor, beta: float) -> Tensor:
    require(beta >= 0)
    gap = (x - target).abs()
    return torch.where(gap < beta, gap * gap * 0.5 / beta, gap - 0.5 * beta)


def _smooth_l1_slope(x: Tensor, target: Tensor, beta: float) -> Tensor:
    return ((x - target) / beta).clamp(-1, 1)


def _huber(x: Tensor, target: Tensor, delta: float) -> Tensor:
    require(delta > 0)
    return aten.smooth_l1_loss(x, target, _NONE, delta) * delta


_elementwise("mse_loss", lambda x, y: (x - y).square(), lambda x, y: (x - y) * 2)
_elementwise("smooth_l1_loss", _smooth_l1, _smooth_l1_slope)
_elementwise("huber_loss", _huber, lambda x, y, delta: (x - y).clamp(-delta, delta))


@decomposes("binary_cross_entropy", dtypes=FLOATS)
@in_float32
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Any, reduction: int) -> Tensor:
    require(((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)).all())
    losses = (target - 1) * (-x).log1p().clamp_min(-100) - target * x.log().clamp_min(-100)
    return _reduced(losses if weight is None else losses * weight, reduction)


def _targets(x: Tensor, target: Tensor, weight: Any, ignored: int) -> tuple[Tensor, Tensor, Tensor]:
    """The classes as an index into the scores, their weights, and which of them to ignore."""
    require(target.dtype in (torch.int64, torch.uint8) and x.shape[min(x.dim() - 1, 1)] > 0)
    require(weight is None or weight.dtype == x.dtype)
    target = target.long().reshape(1) if x.dim() == 1 else target.long().unsqueeze(1)
    skipped = target == ignored
    classes = target.masked_fill(skipped, 0)
    if weight is None:
        return classes, (~skipped).to(torch.promote_types(x.dtype, torch.float32)), skipped
    weights = weight.reshape(-1).index_select(0, classes.reshape(-1)).view(classes.shape)
    return classes, wide(weights).masked_fill(skipped, 0), skipped


@decomposes("nll_loss_forward", "nll_loss2d_forward", dtypes=FLOATS)
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    classes, weights, skipped = _targets(x, target, weight, ignored)
    losses = (x.gather(min(x.dim() - 1, 1), classes) * -weights).masked_fill(skipped, 0)
    if reduction == _NONE and x.dim() > 1:
        return losses.squeeze(1), x.new_zeros(())
    total = weights.sum()
    return _per_term(losses.sum(), reduction, total), total


@decomposes("nll_loss_backward", "nll_loss2d_backward", dtypes=FLOATS)
def nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    classes, weights, skipped = _targets(x, target, weight, ignored)
    grad = grad.unsqueeze(1) if reduction == _NONE and x.dim() > 1 else grad.reshape(())
    slopes = (-weights * _per_term(wide(grad), reduction, total)).masked_fill(skipped, 0)
    return x.new_zeros(x.shape).scatter_(min(x.dim() - 1, 1), classes, slopes.to(x.dtype))


def _margins(x: Tensor, target: Tensor, power: Any, margin: Any, weight: Any) -> tuple[Tensor, ...]:
    """How far each wrong class is within the margin, each row's factor, and its right class."""
    rows = torch.atleast_2d(x)
    require(power in (1, 2) and x.dim() <= 2 and rows.shape[1] > 0 and target.dtype == torch.int64)
    require(target.dim() <= 1 and target.numel() == len(rows))
    require(weight is None or (weight.shape == rows.shape[1:] and weight.dtype == x.dtype))
    classes = target.reshape(-1, 1)
    excess = margin - rows.gather(1, classes) + rows
    excess = excess.where((excess > 0) & (positions(rows, 1) != classes), 0.0)
    factors = x.new_ones(()) if weight is None else weight.take(classes)
    return excess, factors / rows.shape[1], classes


@decomposes("multi_margin_loss", dtypes=FULL_FLOATS)
def multi_margin_loss(
    x: Tensor, target: Tensor, power: Any, margin: Any, weight: Any, reduction: int
) -> Tensor:
    excess, factors, _ = _margins(x, target, power, margin, weight)
    return _reduced((excess.pow(power) * factors).sum(1).view(target.shape), reduction)


@decomposes("multi_margin_loss_backward", dtypes=FULL_FLOATS)
def multi_margin_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, power: Any, margin: Any, weight: Any, reduction: int
) -> Tensor:
    excess, factors, classes = _margins(x, target, power, margin, weight)
    slopes = (excess.sign() if power == 1 else excess * 2) * factors
    slopes = slopes.scatter(1, classes, -slopes.sum(1, True))
    return (slopes * _per_term(grad.reshape(-1, 1), reduction, len(slopes))).view(x.shape)


@decomposes("multilabel_margin_loss_backward", dtypes=FULL_FLOATS)
def multilabel_margin_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    rows, labels, is_target = torch.atleast_2d(x, target, is_target)
    require(rows.numel() * rows.shape[1] <= _MOST_PAIRS)
    listed = (labels < 0).cumsum(1) == 0
    labels = labels * listed
    within = 1 - rows.gather(1, labels)[:, :, None] + rows[:, None] > 0
    pairs = (within & listed[:, :, None] & (is_target == 0)[:, None]).to(x.dtype)
    slopes = pairs.sum(1).scatter_add(1, labels, -pairs.sum(2)) / rows.shape[1]
    return (slopes * _per_term(grad.reshape(-1, 1), reduction, len(rows))).view(x.shape)


@decomposes("_ctc_loss.Tensor")
def ctc_loss(scores: Tensor, targets: Tensor, inputs: Tensor, outputs: Tensor, *rest: Any) -> Any:
    require(inputs.dtype in INTEGERS and outputs.dtype in INTEGERS)
    return aten._ctc_loss.default(scores, targets, inputs.tolist(), outputs.tolist(), *rest)


@decomposes("_ctc_loss_backward.Tensor")
def ctc_loss_backward(*args: Any) -> Any:
    lengths = (each.tolist() for each in args[3:5])
    return aten._ctc_loss_backward.default(*args[:3], *lengths, *args[5:])
