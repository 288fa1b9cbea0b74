"""``npu_cross_entropy_loss``: a log-softmax and its loss in one step."""

from __future__ import annotations

import torch
from torch import Tensor

from devicehub.plugin import BackwardCall, VendorOperator
from devicehub_npu.fused.common import check, refuse_options, widened

npu = torch.ops.npu

NAME = "npu_cross_entropy_loss"


def _row_weights(
    like: Tensor, target: Tensor, weight: Tensor | None, reduction: str, ignored: int
) -> tuple[Tensor, Tensor, Tensor]:
    """As columns: each row's class, the weight of that class, and the row's share in the loss."""
    counted = (target != ignored)[:, None]
    classes, share = target[:, None].long() * counted, counted.to(like.dtype)
    own = torch.ones_like(share) if weight is None else weight[classes].to(like.dtype)
    return classes, own, share / (own * share).sum() if reduction == "mean" else share


def cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: str, ignored: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    log_prob = widened(x).log_softmax(1)
    classes, own, share = _row_weights(log_prob, target, weight, reduction, ignored)
    gains = log_prob.gather(1, classes) * own * (1 - smoothing)
    if smoothing:
        weighted = log_prob if weight is None else log_prob * weight
        gains = gains + weighted.mean(1, keepdim=True) * smoothing
    losses = (-gains.masked_fill(share == 0, 0) * share)[:, 0]
    loss = losses if reduction == "none" else losses.sum(0, keepdim=True)
    return loss.to(x.dtype), log_prob.to(x.dtype)


def cross_entropy_backward(
    grad: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignored: int,
    smoothing: float,
) -> Tensor:
    prob = widened(log_prob).exp()
    classes, own, share = _row_weights(prob, target, weight, reduction, ignored)
    wanted = torch.zeros_like(prob).scatter(1, classes, own * (1 - smoothing))
    if smoothing:
        wanted = wanted + (1 if weight is None else weight) * (smoothing / prob.shape[1])
    slope = prob * wanted.sum(1, keepdim=True) - wanted
    return (slope * (share * grad.reshape(-1, 1))).to(log_prob.dtype)


def _check(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: str, smoothing: float
) -> None:
    check(NAME, x.dim() == 2 and x.shape[1] > 0, "input must be [rows, classes]")
    check(NAME, target.shape == x.shape[:1], "target must have a class for each row")
    check(NAME, target.dtype in (torch.int32, torch.int64), "target must be int64 or int32")
    check(
        NAME,
        weight is None or weight.shape == x.shape[1:],
        "weight needs an entry for each class",
    )
    check(NAME, reduction in ("none", "mean", "sum"), "reduction is 'none', 'mean' or 'sum'")
    check(NAME, 0 <= smoothing <= 1, "label_smoothing must be from 0 to 1")


def npu_cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
    return_zloss: bool = False,
) -> tuple[Tensor, ...]:
    """The loss, the log-probabilities, and two empty results of the z-loss, which an A2 lacks."""
    z_loss = {
        "lse_square_scale_for_zloss": lse_square_scale_for_zloss,
        "return_zloss": return_zloss,
    }
    refuse_options(NAME, **z_loss)
    _check(input, target, weight, reduction, label_smoothing)
    weight = None if weight is None else weight.detach()
    found = npu._cross_entropy(input, target, weight, reduction, ignore_index, label_smoothing)
    return *found, input.new_empty(0), input.new_empty(0)


_OPTIONS = "Tensor target, Tensor? weight, str reduction, int ignored, float smoothing"

OPERATORS = [
    VendorOperator(
        "npu::npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None,"
        " str reduction='mean', int ignore_index=-100, float label_smoothing=0.,"
        " float lse_square_scale_for_zloss=0., bool return_zloss=False)"
        " -> (Tensor, Tensor, Tensor, Tensor)",
        npu_cross_entropy_loss,
        composite=True,
    ),
    VendorOperator(
        f"npu::_cross_entropy(Tensor input, {_OPTIONS}) -> (Tensor, Tensor)",
        cross_entropy,
        side_results=(1,),
        backward_call=BackwardCall(
            "npu::_cross_entropy_backward",
            ("grad", "result1", "target", "weight", "reduction", "ignored", "smoothing"),
            ("input",),
        ),
    ),
    VendorOperator(
        f"npu::_cross_entropy_backward(Tensor grad, Tensor log_prob, {_OPTIONS}) -> Tensor",
        cross_entropy_backward,
    ),
]
