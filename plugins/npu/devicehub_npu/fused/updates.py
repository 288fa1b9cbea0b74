"""One step of Adam, in place."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import widened


def adam_w_(
    var: Tensor,
    m: Tensor,
    v: Tensor,
    largest_v: Tensor | None,
    grad: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    epsilon: float,
    maximize: bool,
) -> None:
    """A step without bias correction."""
    if any(state.shape != var.shape for state in (m, v, grad, largest_v) if state is not None):
        raise RuntimeError("npu_apply_adam_w: the gradient and the states differ in shape.")
    step = -widened(grad) if maximize else widened(grad)
    mean = beta1 * widened(m) + (1 - beta1) * step
    square = beta2 * widened(v) + (1 - beta2) * step.square()
    spread = square if largest_v is None else torch.maximum(widened(largest_v), square)
    var.copy_(widened(var) * (1 - lr * weight_decay) - lr * mean / (spread.sqrt() + epsilon))
    m.copy_(mean)
    v.copy_(square)
    if largest_v is not None:
        largest_v.copy_(spread)


def npu_apply_adam_w(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: Tensor | None = None,
    amsgrad: bool | None = False,
    maximize: bool | None = False,
    *,
    out: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """Updates ``out``, which is (parameter, mean, mean square). The powers are the last step's.

    ``max_grad_norm`` is AMSGrad's largest mean square.
    """
    if amsgrad and max_grad_norm is None:
        raise RuntimeError("npu_apply_adam_w: amsgrad needs max_grad_norm.")
    # CANN's kernel for an A2 takes no powers, so the bias correction goes into the other numbers.
    root = (1 - float(beta2_power) * float(beta2)) ** 0.5
    correction = root / (1 - float(beta1_power) * float(beta1))
    var, m, v = out
    with torch.no_grad():
        torch.ops.npu._adam_w_(
            *(var, m, v, max_grad_norm if amsgrad else None, grad),
            *(float(lr) * correction, float(beta1), float(beta2)),
            *(float(weight_decay) / correction, float(epsilon) * root, bool(maximize)),
        )
    return var, m, v


def npu_bert_apply_adam(
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: float,
    global_grad_norm: float,
    weight_decay: float,
    step_size: float | None = None,
    adam_mode: int = 0,
    *,
    out: tuple[Tensor, Tensor, Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """BERT's step, which corrects no bias. ``adam_mode`` 1 is mBART's, which does not clip."""
    var, m, v = out
    rate = step_size if adam_mode != 0 and step_size is not None else lr
    with torch.no_grad():
        if adam_mode == 0 and max_grad_norm > 0 and global_grad_norm > 1:
            grad = grad / global_grad_norm  # CANN clips to 1, whatever the largest norm is
        if weight_decay != 0:
            var.mul_(1 - lr * weight_decay)
        torch.ops.npu._adam_w_(var, m, v, None, grad, rate, beta1, beta2, 0.0, epsilon, False)
    return var, m, v


OPERATORS = [
    VendorOperator(
        "npu::_adam_w_(Tensor(a!) var, Tensor(b!) m, Tensor(c!) v, Tensor(d!)? largest_v,"
        " Tensor grad, float lr, float beta1, float beta2, float weight_decay, float epsilon,"
        " bool maximize) -> ()",
        adam_w_,
    ),
]
