"""Operators that torch_npu takes from ATB, Huawei's library for transformers, not from aclnn."""

from __future__ import annotations

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check


def matmul_add_fp32(x: Tensor, weight: Tensor, C: Tensor) -> None:
    """Adds a weight's gradient, from half-precision factors, to a float32 sum."""
    halves = x.dtype == weight.dtype and x.dtype in (torch.float16, torch.bfloat16)
    check(
        "_npu_matmul_add_fp32",
        halves and C.dtype == torch.float32,
        "the factors must both be float16 or bfloat16, and the sum float32",
    )
    C.add_(x.float().mT @ weight.float())


OPERATORS = [
    VendorOperator(
        "npu::_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()",
        matmul_add_fp32,
        composite=True,
    )
]
