"""Norms whose results are quantized.

Results that torch_npu leaves undefined are made here and never written, which saves a launch.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check, widened
from devicehub_npu.fused.quantized.quantization import holder_of, narrowed, quantize_rows

npu = torch.ops.npu


def _normed(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> Tensor:
    axes = list(range(-gamma.dim(), 0))
    y = x * (x.square().mean(axes, keepdim=True) + epsilon).rsqrt() * gamma
    return y if beta is None else y + beta


def rms_norm_quant(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    scale: Tensor,
    offset: Tensor,
    epsilon: float,
    *,
    dst_dtype: int | None,
) -> Tensor:
    name, row = "npu_rms_norm_quant", x.shape[-1:]
    fits = row and all(each.shape in (row, (1, *row)) for each in (gamma, beta))
    check(name, fits, "gamma and beta must be as long as a row")
    check(name, scale.shape == offset.shape == (1,), "scale and offset must have one entry")
    y = _normed(widened(x), gamma.flatten(), beta.flatten(), epsilon)
    return narrowed(y / scale + offset, holder_of(name, dst_dtype))


def add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    scale: Tensor,
    zero: Tensor | None,
    scale2: Tensor | None,
    zero2: Tensor | None,
    epsilon: float,
    divides: bool,
) -> list[Tensor]:
    total = widened(x1) + x2
    y, results = _normed(total, gamma, beta, epsilon), [total.to(x1.dtype)]
    for factor, offset in ((scale, zero), (scale2, zero2)):
        if factor is not None:
            scaled = y / factor if divides else y * factor
            results.append(narrowed(scaled if offset is None else scaled + offset))
    return results


def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None = None,
    scales2: Tensor | None = None,
    zero_points2: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-6,
    div_mode: bool = True,
    dst_type: int | torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    name, shape, row = "npu_add_rms_norm_quant", x1.shape, gamma.shape
    check(name, axis == -1 and dst_type in (None, 1, torch.int8), "it has axis -1, and gives int8")
    check(name, x2.shape == shape, "x1 and x2 must have one shape")
    fits = row and row == shape[-len(row) :] and (beta is None or beta.shape == row)
    check(name, fits, "gamma and beta must have the last dimensions of x1")
    scaling = scales1, zero_points1, scales2, zero_points2
    fits = all(each is None or each.shape in (row, (1,)) for each in scaling)
    check(name, fits, "scales and zero points must have gamma's shape, or one entry")
    check(name, scales2 is not None or zero_points2 is None, "zero_points2 needs scales2")
    total, y1, *y2 = npu._add_rms_norm_quant(x1, x2, gamma, beta, *scaling, epsilon, div_mode)
    return y1, y2[0] if y2 else torch.empty_like(y1), total


def add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    factors: Tensor | None,
    factors2: Tensor | None,
    epsilon: float,
    both: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    total = widened(x1) + x2
    y, results = _normed(total, gamma, beta, epsilon), [total.to(x1.dtype)]
    for smoothing in (factors, factors2)[: 1 + both]:
        results += quantize_rows(y if smoothing is None else y * smoothing, dtype)
    return results


def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    smooth_scale1: Tensor | None = None,
    smooth_scale2: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    output_mask: Sequence[bool] | None = None,
    y_dtype: int | torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    name, shape = "npu_add_rms_norm_dynamic_quant", x1.shape
    check(name, x2.shape == shape and len(shape) > 1, "x1 and x2 must be arrays of rows, alike")
    rows = gamma, beta, smooth_scale1, smooth_scale2
    fits = all(each is None or each.shape == shape[-1:] for each in rows)
    check(name, fits, "gamma, beta and the smooth scales must be as long as a row")
    smooths = smooth_scale1 is not None, smooth_scale2 is not None
    first, second = output_mask or (True, all(smooths))
    fits = (first or second) and first >= smooths[0] and second >= smooths[1]
    check(name, fits, "output_mask must ask for a result, and for each that has a smooth scale")
    factors = (smooth_scale1, smooth_scale2) if first else (smooth_scale2, None)
    total, y1, scale1, *more = npu._add_rms_norm_dynamic_quant(
        x1, x2, gamma, beta, *factors, epsilon, first and second, holder_of(name, y_dtype)
    )
    y2, scale2 = more or (y1.new_empty(()), scale1.new_empty(()))
    return (y1, y2, total, scale1, scale2) if first else (y2, y1, total, scale2, scale1)


OPERATORS = [
    VendorOperator(
        "npu::npu_rms_norm_quant(Tensor x, Tensor gamma, Tensor beta, Tensor scale, Tensor offset,"
        " float epsilon=1e-06, *, int? dst_dtype=None) -> Tensor",
        rms_norm_quant,
    ),
    VendorOperator(
        "npu::npu_add_rms_norm_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1,"
        " Tensor? zero_points1, Tensor? beta=None, Tensor? scales2=None, Tensor? zero_points2=None,"
        " *, int axis=-1, float epsilon=1e-06, bool div_mode=True, int? dst_type=None)"
        " -> (Tensor, Tensor, Tensor)",
        npu_add_rms_norm_quant,
        composite=True,
    ),
    VendorOperator(
        "npu::_add_rms_norm_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta, Tensor scale,"
        " Tensor? zero, Tensor? scale2, Tensor? zero2, float epsilon, bool divides) -> Tensor[]",
        add_rms_norm_quant,
    ),
    VendorOperator(
        "npu::npu_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, *,"
        " Tensor? smooth_scale1=None, Tensor? smooth_scale2=None, Tensor? beta=None,"
        " float epsilon=1e-06, bool[2]? output_mask=None, int? y_dtype=None)"
        " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        npu_add_rms_norm_dynamic_quant,
        composite=True,
    ),
    VendorOperator(
        "npu::_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta,"
        " Tensor? factors, Tensor? factors2, float epsilon, bool both, ScalarType dtype)"
        " -> Tensor[]",
        add_rms_norm_dynamic_quant,
    ),
]
