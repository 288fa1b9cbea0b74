"""Matrix products of small integers, and of floats with weights of small integers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check, refuse_options, widened
from devicehub_npu.fused.quantized.quantization import DTYPES, NUMBERS_IN_WORD, narrowed, unpacked

INTEGERS = (torch.int8, torch.int32)

# The matrix unit takes a scale and an offset in one int64: the upper 19 bits of the float32 scale,
# an offset of 9 bits, and a mark for signed results.
SCALE_BITS, OFFSET_UNIT, SIGNED_MARK = 0xFFFFE000, 1 << 37, 1 << 46


def trans_quant_param(scale: Tensor, offset: Tensor | None, round_mode: int | None) -> Tensor:
    name = "npu_trans_quant_param"
    check(name, round_mode in (None, 0, 1), "round_mode must be 0 or 1")
    for row in (scale,) if offset is None else (scale, offset):
        fits = row.dtype == torch.float32 and row.dim() and row.shape[:-1] in ((), (1,))
        check(name, fits, "scale and offset must be rows of float32")
    bits = scale.view(torch.int32).long()
    if round_mode:
        bits = bits + 0xFFF + (bits & 0x2000).ne(0)
    words = (bits & SCALE_BITS) + SIGNED_MARK
    if offset is None:
        return words
    return words + (offset.flatten().round().clamp(-256, 255).long() & 0x1FF) * OFFSET_UNIT


def scale_in(scale: Tensor) -> Tensor:
    if scale.dtype != torch.int64:
        return widened(scale)
    return (((scale & SCALE_BITS) ^ 2**31) - 2**31).int().view(torch.float32)


def requantized(values: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
    """An int64 scale holds its offset, so one that is passed beside it is not added again."""
    words = scale if scale.dtype == torch.int64 else trans_quant_param(scale.float(), offset, 0)
    held = ((words // OFFSET_UNIT + 256) & 0x1FF) - 256
    return narrowed((values * scale_in(words)).round() + held)


def weight_numbers(operator: str, weight: Tensor, depth: int) -> Tensor:
    """An int32 holds neighbours in a row, or in a column if the weight is a transposed view."""
    check(operator, weight.dtype in INTEGERS, "the weight must be int8, or int4 held in int32")
    check(operator, weight.dim() >= 2, "the weight must be a matrix")
    if weight.dtype == torch.int32 and weight.shape[-2] * NUMBERS_IN_WORD == depth:
        return unpacked(weight.mT).mT
    check(operator, weight.shape[-2] == depth, "x's rows and the weight's columns differ in length")
    return unpacked(weight)


def integer_product(left: Tensor, right: Tensor) -> Tensor:
    # Every device multiplies float32, which is exact for sums of this many products of int8.
    parts = zip(left.split(1024, -1), right.split(1024, -2), strict=True)
    first, *others = [(a.float() @ b.float()).int() for a, b in parts]
    return sum(others, first)


def dequantized(numbers: Tensor, scale: Tensor, offset: Tensor | None, group_size: int) -> Tensor:
    def spread(factors: Tensor) -> Tensor:
        if group_size:
            return factors.repeat_interleave(group_size, -2)[..., : numbers.shape[-2], :]
        return factors

    # As in torch_npu's references: rounded at each step in float16, and once in bfloat16.
    scale = scale if scale.is_floating_point() else scale_in(scale)
    values = numbers.to(torch.float32 if scale.dtype == torch.bfloat16 else scale.dtype)
    if offset is not None:
        values = values + spread(offset)
    return widened((values * spread(scale)).to(scale.dtype))


class Scaling(NamedTuple):
    """What turns a product of small integers into its result."""

    scale: Tensor
    offset: Tensor | None = None
    bias: Tensor | None = None
    by_token: Tensor | None = None
    #: Against a weight of 4 bits the card takes 8 off each int8, and this is to put it back.
    correction: Tensor | None = None
    #: With this, the scale and offset have a row for each that many rows of the weight.
    group_size: int = 0


def scaled_product(left: Tensor, right: Tensor, scaling: Scaling, dtype: torch.dtype) -> Tensor:
    """A float result is not yet rounded to ``dtype``."""
    scale, offset, bias, by_token, correction, group_size = scaling
    if correction is not None:
        left = left.int() - 8
    if group_size:
        y = left.float() @ dequantized(
            right, scale, None if offset is None else -offset, group_size
        )
    else:
        y = integer_product(left, right)
        if bias is not None and not bias.is_floating_point():
            y, bias = y + bias, None
        if not dtype.is_floating_point:
            return y if dtype == torch.int32 else requantized(y, scale, offset)
        y = y * scale_in(scale)
    if correction is not None:
        y = y + correction
    if by_token is not None:
        y = y * by_token.reshape(-1, 1)
    return y if bias is None else y + bias


def _by_column(factors: Tensor | None, columns: int) -> bool:
    return factors is None or factors.shape in ((1,), (columns,), (1, 1), (1, columns))


def quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: int | None,
    group_sizes: Sequence[int] | None,
    **options_of_950: Any,
) -> Tensor:
    name, dtype = "npu_quant_matmul", DTYPES.get(1 if output_dtype is None else output_dtype)
    refuse_options(name, **options_of_950)
    if dtype is None or dtype == torch.uint8:
        raise RuntimeError(f"{name}: output_dtype must be int8, int32, float16 or bfloat16.")
    check(name, x1.dtype in INTEGERS and x1.dim() >= 2, "x1 must be a matrix of int8 or int4")
    left = unpacked(x1)
    right = weight_numbers(name, x2, left.shape[-1])
    (m, k), n, correction = left.shape[-2:], right.shape[-1], None
    if pertoken_scale is not None:
        check(name, pertoken_scale.shape in ((m,), (m, 1)), f"pertoken_scale must have {m} entries")
        check(name, dtype.is_floating_point, "pertoken_scale needs a floating-point output_dtype")
    if bias is not None:
        check(name, bias.shape[-2:] in ((n,), (1, n)), f"the bias must have {n} columns")
        exact = bias.dtype == torch.int32
        check(name, exact or dtype.is_floating_point, "an integer result takes an int32 bias")
    if x1.dtype != x2.dtype:
        fits = x1.dtype == torch.int8 and offset is not None and offset.shape == (n,)
        check(name, fits and dtype.is_floating_point, "only int8 with an offset multiplies int4")
        correction, offset = offset, None

    size = group_sizes[-1] if group_sizes else 0
    if group_sizes and any(group_sizes):
        fits = x2.dtype == torch.int32 and size > 0 and scale.shape == (-(-k // size), n)
        check(name, fits, "group_sizes needs an int4 weight, and a row of scales for each group")
        check(name, bias is None and dtype.is_floating_point, "groups give floats, without a bias")
    else:
        fits = _by_column(scale, n) and _by_column(offset, n)
        check(name, fits, f"scale and offset must have 1 entry, or {n}")
        check(name, offset is None or dtype == torch.int8, "only an int8 result takes an offset")
        if scale.dtype == torch.float32 and dtype == torch.float16 and pertoken_scale is None:
            scale = trans_quant_param(scale, None, 0)  # as in torch_npu
    scaling = Scaling(scale, offset, bias, pertoken_scale, correction, size)
    return scaled_product(left, right, scaling, dtype).to(dtype)


def weight_quant_matmul(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    quant_scale: Tensor | None,
    quant_offset: Tensor | None,
    bias: Tensor | None,
    group_size: int,
    inner_precise: int,
    weight_dtype: int | None,
) -> Tensor:
    """``inner_precise`` only allows a coarser rounding."""
    name = "npu_weight_quant_batchmatmul"
    refuse_options(name, weight_dtype=weight_dtype)
    check(name, x.dim() >= 2, "x must be a matrix")
    check(name, inner_precise in (0, 1), "inner_precise must be 0 or 1")
    numbers = weight_numbers(name, weight, x.shape[-1])
    k, n = numbers.shape[-2:]
    fits = group_size == 0 or (group_size % 32 == 0 and 0 < group_size < k)
    check(name, fits, f"antiquant_group_size must be 0, or a multiple of 32 below {k}")
    fits = scale.shape == (-(-k // group_size), n) if group_size else _by_column(scale, n)
    check(name, fits, f"antiquant_scale must have {n} columns, and a row for each group")
    alike = offset is None or offset.shape == scale.shape
    check(name, alike, "antiquant_offset must have the shape of antiquant_scale")
    fits = all(_by_column(row, n) for row in (quant_scale, quant_offset, bias))
    check(name, fits, f"quant_scale, quant_offset and bias must be rows of {n} entries")
    check(name, quant_scale is not None or quant_offset is None, "quant_offset needs quant_scale")
    rows = widened(x)
    y = rows @ dequantized(numbers, scale, offset, group_size).to(rows.dtype)
    if bias is not None:
        y = y + bias
    return y.to(x.dtype) if quant_scale is None else requantized(y, quant_scale, quant_offset)


OPERATORS = [
    VendorOperator(
        "npu::npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0)"
        " -> Tensor",
        trans_quant_param,
    ),
    VendorOperator(
        "npu::npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None,"
        " Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None,"
        " int? x1_dtype=None, int? x2_dtype=None, int? pertoken_scale_dtype=None,"
        " int? scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
        quant_matmul,
    ),
    VendorOperator(
        "npu::npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale,"
        " Tensor? antiquant_offset=None, Tensor? quant_scale=None, Tensor? quant_offset=None,"
        " Tensor? bias=None, int antiquant_group_size=0, int inner_precise=0,"
        " int? weight_dtype=None) -> Tensor",
        weight_quant_matmul,
    ),
]
