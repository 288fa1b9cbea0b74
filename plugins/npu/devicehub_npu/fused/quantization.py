"""Between floats and small integers."""

from __future__ import annotations

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check, widened

npu = torch.ops.npu

#: An int32 holds this many signed numbers of 4 bits, the first in its lowest bits.
NUMBERS_IN_WORD = 8


def quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row as int8, with its largest magnitude at 127, and the scale that undoes that."""
    scale = rows.abs().amax(-1) / 127
    return (rows / scale[..., None]).nan_to_num().round().to(torch.int8), scale.float()


def anti_quant(x: Tensor, scale: Tensor, offset: Tensor | None, dtype: torch.dtype) -> Tensor:
    if x.dtype == torch.int32:
        shifts = 4 * torch.arange(NUMBERS_IN_WORD, dtype=torch.int32, device=x.device)
        x = ((((x[..., None] >> shifts) + 8) & 15) - 8).flatten(-2)
    return ((x if offset is None else x + widened(offset)) * widened(scale)).to(dtype)


def npu_anti_quant(
    x: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    dst_dtype: torch.dtype | None = None,
    src_dtype: torch.dtype | None = None,
) -> Tensor:
    name, packed, dtype = "npu_anti_quant", x.dtype == torch.int32, dst_dtype or torch.float16
    check(
        name, x.dim() and (packed or x.dtype == torch.int8), "x must be an array of int8 or int32"
    )
    source = torch.quint4x2 if packed else torch.int8
    check(name, src_dtype in (None, source), "src_dtype is int8 for int8, and quint4x2 for int32")
    check(name, dtype.is_floating_point, "dst_dtype must be floating-point")
    columns = x.shape[-1] * (NUMBERS_IN_WORD if packed else 1)
    check(
        name, scale.shape in ((1,), (columns,)), "scale must have one entry, or one for each column"
    )
    check(name, offset is None or offset.shape == scale.shape, "offset must have scale's shape")
    return npu._anti_quant(x, scale, offset, dtype)


OPERATORS = [
    VendorOperator(
        "npu::npu_anti_quant(Tensor x, Tensor scale, *, Tensor? offset=None,"
        " ScalarType? dst_dtype=None, ScalarType? src_dtype=None) -> Tensor",
        npu_anti_quant,
        composite=True,
    ),
    VendorOperator(
        "npu::_anti_quant(Tensor x, Tensor scale, Tensor? offset, ScalarType dtype) -> Tensor",
        anti_quant,
    ),
]
