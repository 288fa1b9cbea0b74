"""Activations that torch lacks, or has under another name."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from devicehub.plugin import BackwardCall, VendorOperator
from devicehub_npu.fused.common import check, widened

FAST_GELU_SLOPE = 1.702


def fast_gelu(x: Tensor) -> Tensor:
    wide = widened(x)
    return (wide * (FAST_GELU_SLOPE * wide).sigmoid()).to(x.dtype)


def fast_gelu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.silu_backward(widened(grad), FAST_GELU_SLOPE * widened(x)).to(x.dtype)


def npu_silu(self: Tensor) -> Tensor:
    return functional.silu(self)


def npu_silu_(self: Tensor) -> Tensor:
    return functional.silu(self, inplace=True)


def clipped_swiglu(
    x: Tensor,
    *,
    group_index: Tensor | None,
    dim: int,
    alpha: float,
    limit: float,
    bias: float,
    interleaved: bool,
) -> Tensor:
    """The dimensions from ``dim`` on count as one row. Rows after the groups give zeros."""
    name, shape = "npu_clipped_swiglu", list(x.shape)
    check(name, x.size(dim) % 2 == 0, f"dimension {dim} must be even, to be halved")
    shape[dim] //= 2
    rows = widened(x).reshape(math.prod(shape[:dim]), 2 * math.prod(shape[dim:]))
    gate, value = (rows[:, ::2], rows[:, 1::2]) if interleaved else rows.tensor_split(2, 1)
    gate = gate.clamp(max=limit)
    out = gate * (alpha * gate).sigmoid() * (value.clamp(-limit, limit) + bias)
    if group_index is not None:
        check(name, group_index.dim() == 1, "group_index must be a vector of the groups' sizes")
        after = torch.arange(rows.shape[0], device=x.device) >= group_index.sum()
        out = out.masked_fill(after[:, None], 0)
    return out.reshape(shape).to(x.dtype)


OPERATORS = [
    VendorOperator(
        "npu::npu_fast_gelu(Tensor self) -> Tensor",
        fast_gelu,
        backward_call=BackwardCall("npu::npu_fast_gelu_backward", ("grad", "self"), ("self",)),
    ),
    VendorOperator(
        "npu::npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor", fast_gelu_backward
    ),
    VendorOperator("npu::npu_silu(Tensor self) -> Tensor", npu_silu, composite=True),
    VendorOperator("npu::npu_silu_(Tensor(a!) self) -> Tensor(a!)", npu_silu_, composite=True),
    VendorOperator(
        "npu::npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1,"
        " float alpha=1.702, float limit=7.0, float bias=1.0, bool interleaved=True) -> Tensor",
        clipped_swiglu,
    ),
]
