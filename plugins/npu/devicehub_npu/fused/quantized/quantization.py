"""Between floats and small integers."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.format_numbers import Format
from devicehub_npu.fused.common import check, refuse_options, widened

npu = torch.ops.npu

#: An int32 holds this many signed numbers of 4 bits, the first in its lowest bits.
NUMBERS_IN_WORD = 8

#: torch_npu's schemas take a dtype by torch's number for it, or for int4 also by their own.
DTYPES = {
    **{0: torch.uint8, 1: torch.int8, 3: torch.int32, 5: torch.float16, 6: torch.float32},
    **{12: torch.int8, 13: torch.uint8, 14: torch.int32, 15: torch.bfloat16},
}
INT4 = (3, 16, 285)


def holder_of(operator: str, wanted: int | torch.dtype | None) -> torch.dtype:
    """The dtype that holds the numbers that are wanted: int32 holds those of 4 bits."""
    if wanted in (None, 1, 12, torch.int8, torch.qint8):
        return torch.int8
    four_bits = wanted in (*INT4, torch.int32, torch.quint4x2)
    check(operator, four_bits, "an A2 quantizes to torch.int8, or to int4 as torch.quint4x2")
    return torch.int32


def _pairs(numbers: Tensor) -> Tensor:
    """The lowest 4 bits of each number, two to an int8."""
    if numbers.shape[-1] % NUMBERS_IN_WORD:
        raise RuntimeError(f"Rows of int4 must be multiples of 8 long, not {numbers.shape[-1]}.")
    low, high = numbers[..., 0::2] & 15, ((numbers[..., 1::2] + 8) & 15) - 8
    return (high * 16 + low).to(torch.int8).contiguous()


def unpacked(numbers: Tensor) -> Tensor:
    if numbers.dtype != torch.int32:
        return numbers
    shifts = 4 * torch.arange(NUMBERS_IN_WORD, dtype=torch.int32, device=numbers.device)
    return ((((numbers[..., None] >> shifts) + 8) & 15) - 8).flatten(-2)


def _largest(dtype: torch.dtype) -> int:
    return 127 if dtype == torch.int8 else 7


def narrowed(values: Tensor, dtype: torch.dtype = torch.int8) -> Tensor:
    """Rounds to the nearest even number, and saturates."""
    most = _largest(dtype)
    numbers = values.nan_to_num().round().clamp(-most - 1, most).to(dtype)
    return numbers if dtype == torch.int8 else _pairs(numbers).view(dtype)


def quantize_rows(rows: Tensor, dtype: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    """Each row with its largest magnitude at the largest number, and the scale that undoes that."""
    scale = rows.abs().amax(-1) / _largest(dtype)
    return narrowed(rows / scale[..., None], dtype), scale.float()


def by_group(table: Tensor, ends: Tensor, rows: int) -> Tensor:
    """For each row, its group's entry. Rows after the last group get the last."""
    positions = torch.arange(rows, device=ends.device)
    return table.index_select(0, (positions[:, None] >= ends[:-1]).sum(1))


def anti_quant(x: Tensor, scale: Tensor, offset: Tensor | None, dtype: torch.dtype) -> Tensor:
    x = unpacked(x)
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


def _dynamic_quant(
    name: str,
    x: Tensor,
    *,
    smooth_scales: Tensor | None,
    group_index: Tensor | None,
    dst_type: int | None,
    quant_mode: str,
    dst_type_max: float,
) -> tuple[Tensor, ...]:
    check(name, x.dim() > 1, "the input must have at least 2 dimensions")
    plain = quant_mode == "pertoken" and not dst_type_max
    check(name, plain, "dst_type_max, and a quant_mode other than 'pertoken', need an Ascend 950")
    rows, dtype = widened(x), holder_of(name, dst_type)
    if smooth_scales is None:
        check(name, group_index is None, "group_index needs smooth_scales")
    elif group_index is None:
        check(name, smooth_scales.shape == x.shape[-1:], "smooth_scales must be as long as a row")
        rows = rows * smooth_scales
    else:
        fits = group_index.dim() == 1 and smooth_scales.shape == (*group_index.shape, x.shape[-1])
        check(name, fits, "smooth_scales must have a row for each entry of group_index")
        rows = rows * by_group(smooth_scales, group_index, x.shape[:-1].numel()).view(x.shape)
    if name == "npu_dynamic_quant":
        return quantize_rows(rows, dtype)
    top, most = rows.amax(-1), _largest(dtype)
    scale = (top - rows.amin(-1)) / (2 * most + 1)
    offset = most - top / scale
    return (
        narrowed(rows / scale[..., None] + offset[..., None], dtype),
        scale.float(),
        offset.float(),
    )


def quantize(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int, div_mode: bool
) -> Tensor:
    name, shape, count = "npu_quantize", [1] * x.dim(), scales.numel()
    if not div_mode:
        axis = min(axis, -1)  # as in torch_npu
    if count != 1:
        fits = -x.dim() <= axis < x.dim() and x.shape[axis] == count
        check(name, fits, f"scales must have one entry, or one for each position along axis {axis}")
        shape[axis] = count
    check(name, scales.shape in ((count,), tuple(shape)), "scales must lie along the axis")
    alike = zero_points is None or zero_points.shape == scales.shape
    check(name, alike, "zero_points must have the shape of scales")
    scales = widened(scales).reshape(shape)
    values = widened(x) / scales if div_mode else widened(x) * scales
    if zero_points is not None:
        values = values + zero_points.reshape(shape)
    if not div_mode:
        return narrowed(values, holder_of(name, dtype))
    result = DTYPES.get(dtype, torch.float32)
    check(
        name, not result.is_floating_point, "with div_mode, dtype must be qint8, quint8 or qint32"
    )
    # float32 lacks the largest int32.
    limits, whole = torch.iinfo(result), values.nan_to_num().round().clamp(-(2**31), 2**31).long()
    return whole.clamp(limits.min, limits.max).to(result)


def block_quant(
    x: Tensor,
    *,
    min_scale: float,
    round_mode: str,
    dst_type: int,
    row_block_size: int,
    col_block_size: int,
    dst_type_max: float,
) -> tuple[Tensor, Tensor]:
    name, size = "npu_dynamic_block_quant", 128
    refuse_options(name, min_scale=min_scale)
    check(name, x.dim() in (2, 3), "x must have 2 or 3 dimensions")
    options = round_mode, dst_type, row_block_size, col_block_size, dst_type_max
    plain = options == ("rint", 1, 1, size, 0)
    check(name, plain, "all but int8 by 'rint' in blocks of 1 by 128 needs an Ascend 950")
    blocks = -(-x.shape[-1] // size)
    padded = F.pad(widened(x), (0, blocks * size - x.shape[-1]))
    numbers, scale = quantize_rows(padded.unflatten(-1, (blocks, size)))
    return numbers.flatten(-2)[..., : x.shape[-1]], scale


def kronecker_quant(
    x: Tensor,
    left: Tensor,
    right: Tensor,
    clip_ratio: float | None,
    dst_dtype: int | None,
    dst_type_max: float | None,
) -> tuple[Tensor, Tensor]:
    name, ratio = "npu_kronecker_quant", 1 if clip_ratio is None else clip_ratio
    plain = dst_dtype in (None, *INT4) and not dst_type_max
    check(name, plain, "dst_type_max, and a dst_dtype other than int4, need an Ascend 950")
    fits = x.dim() == 3 and (left.shape, right.shape) == tuple((n, n) for n in x.shape[1:])
    check(name, fits, "x must be [K, M, N], kronecker_p1 [M, M] and kronecker_p2 [N, N]")
    check(name, 0 < ratio <= 1, "clip_ratio must be above 0, and at most 1")
    y = widened(left) @ (widened(x) @ widened(right))
    scale = y.abs().amax((1, 2)) / (7 / ratio)
    return narrowed(y / scale[:, None, None], torch.int32), scale.float()


def is_nz(tensor: Tensor) -> bool:
    # Parity imports this module beside Huawei's torch_npu, where our bridge cannot load.
    from devicehub import formats

    packing = formats.packing(tensor) if tensor.device.type == "npu" else None
    return packing is not None and packing.format == Format.FRACTAL_NZ


def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    """torch_npu reserves ``inner_k_tiles``, and never reads it."""
    fits = weight.dtype == torch.int32 and weight.dim() in (2, 3)
    check("npu_convert_weight_to_int4pack", fits, "weight must be int32, of 2 or 3 dimensions")
    pairs = _pairs(weight)
    # CANN wants 32 bytes in each row of a block, as FRACTAL_NZ has them for int8.
    if is_nz(weight):
        from devicehub import formats

        pairs = formats.cast(pairs, Format.FRACTAL_NZ)
    return pairs.view(torch.int32)


def _dynamic_operator(name: str, results: str) -> VendorOperator:
    return VendorOperator(
        f"npu::{name}(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None,"
        f' int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.) -> ({results})',
        functools.partial(_dynamic_quant, name),
    )


OPERATORS = [
    _dynamic_operator("npu_dynamic_quant", "Tensor, Tensor"),
    _dynamic_operator("npu_dynamic_quant_asymmetric", "Tensor, Tensor, Tensor"),
    VendorOperator(
        "npu::npu_quantize(Tensor input, Tensor scales, Tensor? zero_points, int dtype, int axis=1,"
        " bool div_mode=True) -> Tensor",
        quantize,
    ),
    VendorOperator(
        'npu::npu_dynamic_block_quant(Tensor x, *, float min_scale=0., str round_mode="rint",'
        " int dst_type=1, int row_block_size=1, int col_block_size=128, float dst_type_max=0.)"
        " -> (Tensor, Tensor)",
        block_quant,
    ),
    VendorOperator(
        "npu::npu_kronecker_quant(Tensor x, Tensor kronecker_p1, Tensor kronecker_p2,"
        " float? clip_ratio=None, int? dst_dtype=None, float? dst_type_max=None)"
        " -> (Tensor, Tensor)",
        kronecker_quant,
    ),
    VendorOperator(
        "npu::npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor",
        npu_convert_weight_to_int4pack,
        composite=True,
    ),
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
