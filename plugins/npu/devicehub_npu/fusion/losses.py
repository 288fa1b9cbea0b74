"""Cross entropy, without the dense gradient of the log-probabilities."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from devicehub.fx import hints, value
from devicehub_npu.fusion.program import Program
from devicehub_npu.fusion.spellings import read
from devicehub_npu.fusion.values import on_card

npu = torch.ops.npu

MOST_ROWS = 200_000


class _Mean(torch.autograd.Function):
    """Where every row is ignored, torch's gradient is zero and that of CANN's mean is 0 / 0."""

    @staticmethod
    def forward(context: Any, x: Tensor, target: Tensor, ignored: int) -> Tensor:
        loss, log_prob = npu._cross_entropy(x, target, None, "mean", ignored, 0.0)
        context.save_for_backward(log_prob, target)
        context.ignored = ignored
        return loss

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        log_prob, target = context.saved_tensors
        count = (target != context.ignored).sum(dtype=torch.float32).clamp(min=1)
        options = target, None, "sum", context.ignored, 0.0
        return npu._cross_entropy_backward(grad / count, log_prob, *options), None, None


def cross_entropy(x: Tensor, target: Tensor, ignored: int, reduction: str) -> Tensor:
    if reduction == "mean":
        return _Mean.apply(x, target, ignored).squeeze(0)
    loss = npu._cross_entropy(x, target, None, reduction, ignored, 0.0)[0]
    return loss if reduction == "none" else loss.squeeze(0)


def fuse_cross_entropy(program: Program, node: fx.Node) -> None:
    match read(node):
        case ("cross_entropy", x, target, int(ignored), "mean" | "sum" | "none" as reduction):
            fits = (
                on_card(node, x) and on_card(target, dtypes=[torch.int64]) and value(x).dim() == 2
            )
            if (
                fits
                and hints(value(x).shape)[0] <= MOST_ROWS
                and program.can_replace(node, x, target)
            ):
                x = program.cast(node, x, value(node).dtype)
                program.replace(node, cross_entropy, x, target, ignored, reduction)
