"""A grouped product of small integers, SwiGLU and quantization in one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check, refuse_options
from devicehub_npu.fused.experts.grouped_quantized import (
    Factors,
    columns_of,
    depth_of,
    each_product,
    padded,
)
from devicehub_npu.fused.layers import swiglu
from devicehub_npu.fused.quantized.products import INTEGERS
from devicehub_npu.fused.quantized.quantization import is_nz, quantize_rows

npu = torch.ops.npu


def grouped_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    correction: Tensor | None,
    by_token: Tensor,
    smoothing: Tensor | None,
    groups: Tensor,
    are_sizes: bool,
) -> tuple[Tensor, Tensor]:
    used = slice(len(groups))
    bias = [] if correction is None else [correction[used]]
    factors = Factors([weight[used]], bias, [scale[used]], [], by_token)
    results = []
    for index, y in enumerate(each_product(x, factors, groups, are_sizes, torch.float32)):
        gated = swiglu(y, -1)
        results.append(quantize_rows(gated if smoothing is None else gated * smoothing[index]))
    numbers, scales = zip(*results, strict=True)
    return padded(numbers, len(x)), padded(scales, len(x))


def _stack_of(weight: Tensor) -> Tensor:
    """torch_npu also takes a stack with its blocks of FRACTAL_NZ as five dimensions."""
    if weight.dim() != 5:
        return weight
    experts, strips, blocks, rows, columns = weight.shape
    # A view of a packed tensor has the stack's own order here, and a plain one that of the blocks.
    if not is_nz(weight):
        weight = weight.permute(0, 2, 3, 1, 4)
    return weight.reshape(experts, blocks * rows, strips * columns)


def _gated(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    correction: Tensor | None,
    by_token: Tensor,
    smoothing: Tensor | None,
    groups: Tensor,
    are_sizes: bool,
) -> tuple[Tensor, Tensor]:
    name, weight = "npu_grouped_matmul_swiglu_quant", _stack_of(weight)
    fits = x.dim() == 2 and weight.dim() == 3 and {x.dtype, weight.dtype} <= {*INTEGERS}
    check(name, fits, "x must be a matrix, and weight a stack of them, of int8 or int4")
    mixed = x.dtype != weight.dtype
    fits = (correction is not None) == mixed and (x.dtype == torch.int8 or not mixed)
    check(name, fits, "int8 with an int4 weight needs the assisting matrix, and no other takes it")
    experts, n = weight.shape[0], columns_of(x, weight)
    parts = scale.shape[1:-1]
    check(name, n % 2 == 0, "the weight must have an even number of columns")
    divides = all(part and depth_of(x) % part == 0 for part in parts)
    fits = divides and scale.shape == (experts, *parts[:1], n)
    check(name, fits, "weight_scale must be [E, N], or [E, G, N] for G groups of equal depth")
    fits = correction is None or correction.shape == (experts, n)
    check(name, fits, "the assisting matrix must be [E, N]")
    check(name, by_token.shape == x.shape[:1], "x_scale must have an entry for each row")
    fits = smoothing is None or smoothing.shape in ((experts,), (experts, n // 2))
    check(name, fits, "smooth_scale must have an entry or a row for each expert")
    fits = groups.dim() == 1 and 0 < groups.shape[0] <= experts and groups.dtype == torch.int64
    check(name, fits, f"group_list must be a vector of 1 to {experts} int64")
    return npu._grouped_swiglu_quant(
        x, weight, scale, correction, by_token, smoothing, groups, are_sizes
    )


def npu_grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    *,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The last result is never written, as in torch_npu."""
    refuse_options("npu_grouped_matmul_swiglu_quant", offset=offset)
    numbers, scales = _gated(x, weight, weight_scale, bias, x_scale, None, group_list, False)
    return numbers, scales, scales.new_empty(())


def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: Sequence[Tensor],
    weight_scale: Sequence[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    smooth_scale: Tensor | None = None,
    weight_assist_matrix: Sequence[Tensor] | None = None,
    dequant_mode: int | None = 0,
    dequant_dtype: int | torch.dtype | None = 6,
    quant_dtype: int | torch.dtype | None = 1,
    group_list_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    name = "npu_grouped_matmul_swiglu_quant_v2"
    refuse_options(name, **others)
    fits = len(weight) == len(weight_scale) == 1 >= len(weight_assist_matrix or ())
    check(name, fits, "each list must hold one tensor")
    correction = weight_assist_matrix[0] if weight_assist_matrix else None
    plain = dequant_dtype in (None, 0, 6, torch.float32) and quant_dtype in (None, 1, torch.int8)
    check(name, plain, "an A2 computes in float32, and gives int8")
    by_group = weight_scale[0].dim() == 3
    check(name, (dequant_mode or 0) == by_group, "dequant_mode is 1 for scales by group, or else 0")
    check(name, group_list_type in (None, 0, 1), "group_list_type must be 0 or 1")
    factors = weight[0], weight_scale[0], correction, x_scale, smooth_scale
    return _gated(x, *factors, group_list, bool(group_list_type))


def _fake_gated(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    numbers = x.new_empty(x.shape[0], columns_of(x, weight) // 2, dtype=torch.int8)
    return numbers, x.new_empty(x.shape[0], dtype=torch.float32)


OPERATORS = [
    VendorOperator(
        "npu::npu_grouped_matmul_swiglu_quant(Tensor x, Tensor weight, Tensor group_list,"
        " Tensor weight_scale, Tensor x_scale, *, Tensor? bias=None, Tensor? offset=None)"
        " -> (Tensor, Tensor, Tensor)",
        npu_grouped_matmul_swiglu_quant,
        composite=True,
    ),
    VendorOperator(
        "npu::npu_grouped_matmul_swiglu_quant_v2(Tensor x, Tensor[] weight, Tensor[] weight_scale,"
        " Tensor x_scale, Tensor group_list, *, Tensor? smooth_scale=None,"
        " Tensor[]? weight_assist_matrix=None, Tensor? bias=None, int? dequant_mode=0,"
        " int? dequant_dtype=6, int? quant_mode=0, int? quant_dtype=1, int? group_list_type=0,"
        " int[]? tuning_config=None) -> (Tensor, Tensor)",
        npu_grouped_matmul_swiglu_quant_v2,
        composite=True,
    ),
    VendorOperator(
        "npu::_grouped_swiglu_quant(Tensor x, Tensor weight, Tensor scale, Tensor? correction,"
        " Tensor by_token, Tensor? smoothing, Tensor groups, bool are_sizes) -> (Tensor, Tensor)",
        grouped_swiglu_quant,
        fake=_fake_gated,
    ),
]
