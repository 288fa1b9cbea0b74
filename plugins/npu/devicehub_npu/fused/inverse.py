"""The inverse of a matrix by CANN's operator, which cannot report a singular one as torch must."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from devicehub.plugin import Decomposition, VendorOperator

MOST_DIMENSIONS = 8


def _is_finite(x: Tensor) -> bool:
    return math.isfinite(x.sum())


def checked_inverse(matrix: Tensor, *, check_errors: bool) -> Any:
    """It waits for the card. Unusual matrices go on to the core's far longer decomposition."""
    if matrix.dtype != torch.float32 or matrix.dim() > MOST_DIMENSIONS or not matrix.numel():
        return NotImplemented
    if torch.npu.is_current_stream_capturing():  # type: ignore[attr-defined]
        return NotImplemented
    if not _is_finite(torch.ops.npu._log_determinant(matrix)):
        return NotImplemented
    inverse = torch.ops.npu._inverse(matrix)
    if not _is_finite(inverse):
        return NotImplemented
    return inverse, matrix.new_zeros(matrix.shape[:-2], dtype=torch.int32)


DECOMPOSITION = Decomposition("aten::linalg_inv_ex", checked_inverse)
OPERATORS = [
    VendorOperator("npu::_inverse(Tensor matrix) -> Tensor", torch.linalg.inv),
    VendorOperator(
        "npu::_log_determinant(Tensor matrix) -> Tensor", lambda matrix: matrix.slogdet()[1]
    ),
]
