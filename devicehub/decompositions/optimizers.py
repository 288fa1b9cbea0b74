"""Fused optimizers, and the operators behind gradient scaling."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import FLOATS, require, wide
from devicehub.decompositions.machinery.table import decomposes


def _updates(
    parameters: list[Tensor], grads: list[Tensor], states: list[list[Tensor]], options: Any
) -> Iterator[list[Tensor]]:
    """Each parameter, its descent gradient and its states, in float32 at least, to update in place.

    A state that the optimizer does not keep is left out.
    """
    states = [state for state in states if state]
    require(all(len(each) == len(parameters) for each in (grads, *states)))
    require(all(parameter.dtype in FLOATS for parameter in parameters))
    if options["found_inf"] is not None and options["found_inf"].item() == 1:
        return
    for parameter, stored_grad, *own_states in zip(parameters, grads, *states, strict=True):
        grad = wide(stored_grad)
        if options["grad_scale"] is not None:
            grad = grad / options["grad_scale"].reshape(())
            stored_grad.copy_(grad)
        stored = [parameter, *own_states]
        working = [wide(each) for each in stored]
        yield [working[0], -grad if options["maximize"] else grad, *working[1:]]
        for each, updated in zip(stored, working, strict=True):
            if updated is not each:
                each.copy_(updated)


def _decayed(grad: Tensor, parameter: Tensor, decay: float) -> Tensor:
    return grad.add(parameter, alpha=decay) if decay else grad


def _bias_correction(beta: float, step: Tensor) -> Tensor:
    """1 - beta**step, without its cancellation."""
    return -(step * (math.log(beta) if beta else -math.inf)).expm1()


def _adam(
    decoupled: bool,
    parameters: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    peaks: list[Tensor],
    steps: list[Tensor],
    *,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    **options: Any,
) -> None:
    states = [steps, means, squares, peaks if amsgrad else []]
    for parameter, grad, step, mean, square, *peak in _updates(parameters, grads, states, options):
        step = step.to(parameter.dtype)
        if not decoupled:
            grad = _decayed(grad, parameter, weight_decay)
        elif weight_decay:
            parameter.mul_(1 - lr * weight_decay)
        mean.lerp_(grad, 1 - beta1)
        square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if amsgrad:
            square = peak[0].clamp_min_(square)
        spread = (square / _bias_correction(beta2, step)).sqrt() + eps
        parameter.addcdiv_(mean * (lr / _bias_correction(beta1, step)), spread, value=-1)


decomposes("_fused_adam_", "_fused_adam_.tensor_lr")(functools.partial(_adam, False))
decomposes("_fused_adamw_", "_fused_adamw_.tensor_lr")(functools.partial(_adam, True))


@decomposes("_fused_sgd_", "_fused_sgd_.tensor_lr")
def sgd(
    parameters: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **options: Any,
) -> None:
    require(bool(momentum) == bool(velocities))
    for parameter, grad, *kept in _updates(parameters, grads, [velocities], options):
        grad = _decayed(grad, parameter, weight_decay)
        for velocity in kept:
            if is_first_step:
                velocity.copy_(grad)
            else:
                velocity.mul_(momentum).add_(grad, alpha=1 - dampening)
            grad = grad.add(velocity, alpha=momentum) if nesterov else velocity
        parameter.sub_(grad * lr)


@decomposes("_fused_adagrad_", "_fused_adagrad_.tensor_lr")
def adagrad(
    parameters: list[Tensor],
    grads: list[Tensor],
    totals: list[Tensor],
    steps: list[Tensor],
    *,
    lr: Any,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    **options: Any,
) -> None:
    for parameter, grad, total, step in _updates(parameters, grads, [totals, steps], options):
        grad = _decayed(grad, parameter, weight_decay)
        rate = lr / (1 + (step.to(parameter.dtype) - 1) * lr_decay)
        parameter.addcdiv_(grad * rate, total.addcmul_(grad, grad).sqrt() + eps, value=-1)


def _is_one_float(*tensors: Tensor) -> bool:
    return all(each.numel() == 1 and each.dtype == torch.float32 for each in tensors)


@decomposes("_amp_foreach_non_finite_check_and_unscale_")
def unscale(grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    require(_is_one_float(found_inf, inverse_scale) and all(g.dtype in FLOATS for g in grads))
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        grad.copy_(wide(grad) * inverse_scale.reshape(()))


@decomposes("_amp_update_scale_")
def update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    require(_is_one_float(scale, found_inf) and streak.numel() == 1 and streak.dtype == torch.int32)
    failed, longer = found_inf.reshape(()) != 0, streak.reshape(()) + 1
    grown, due = scale * growth, longer == interval
    updated = torch.where(failed, scale * backoff, grown.where(due & grown.isfinite(), scale))
    streak.copy_(longer.masked_fill(failed | due, 0))
    return scale.copy_(updated)
