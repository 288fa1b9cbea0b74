"""Several products, or several casts, in one launch. Only compiled graphs call these."""

from __future__ import annotations

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator


def products(x: Tensor, weight: list[Tensor], bias: list[Tensor], stacked: bool) -> list[Tensor]:
    """A matrix times each weight. There is a bias for each, or for none."""
    if bias:
        results = [torch.addmm(b.to(x.dtype), x, w) for w, b in zip(weight, bias, strict=True)]
    else:
        results = [x.mm(w) for w in weight]
    return [torch.stack(results)] if stacked else results


def casts(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [tensor.to(dtype, copy=True) for tensor in tensors]


OPERATORS = [
    VendorOperator(
        "npu::_products(Tensor x, Tensor[] weight, Tensor[] bias, bool stacked) -> Tensor[]",
        products,
    ),
    VendorOperator("npu::_casts(Tensor[] tensors, ScalarType dtype) -> Tensor[]", casts),
]
