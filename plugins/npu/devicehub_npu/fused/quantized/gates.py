"""SwiGLU with quantized results. Rows after the last group give zeros, and so do static scales."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check, widened
from devicehub_npu.fused.quantized.quantization import by_group, holder_of, narrowed, quantize_rows

npu = torch.ops.npu

PLAIN, NEIGHBOURS_CLAMPED, HALVES_CLAMPED = range(3)


class _Rows:
    def __init__(self, x: Tensor, groups: Tensor | None, are_sizes: bool) -> None:
        self.shape, self.values = x.shape[:-1], x.flatten(0, -2)
        self.ends = groups.cumsum(0) if groups is not None and are_sizes else groups

    def spread(self, table: Tensor) -> Tensor:
        """For each row, its group's part of a table."""
        if self.ends is None:
            return table.reshape(1, -1)
        return by_group(table.reshape(self.ends.shape[0], -1), self.ends, self.values.shape[0])

    def results(self, numbers: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
        count = numbers.shape[0]
        scales = numbers.new_zeros(count, dtype=torch.float32) if scales is None else scales.float()
        if self.ends is not None:
            after = torch.arange(count, device=numbers.device) >= self.ends[-1]
            numbers, scales = numbers.masked_fill(after[:, None], 0), scales.masked_fill(after, 0)
        return numbers.unflatten(0, self.shape), scales.view(self.shape)


def _halves(rows: Tensor, left: bool) -> tuple[Tensor, Tensor]:
    """The half that is activated, and the half that it multiplies."""
    first, second = rows.chunk(2, -1)
    return (first, second) if left else (second, first)


def _check_gate(name: str, x: Tensor, groups: Tensor | None, mode: int) -> tuple[int, int]:
    """Gives the number of groups, and the length of half a row."""
    check(name, x.dim() > 1 and x.shape[-1] % 2 == 0, "x must have rows of even length")
    check(name, mode in (0, 1), "quant_mode must be 0 (static) or 1 (dynamic)")
    if groups is None:
        return 1, x.shape[-1] // 2
    fits = groups.dim() == 1 and groups.shape[0] and not groups.is_floating_point()
    check(name, fits, "group_index must be a vector of integers")
    return groups.shape[0], x.shape[-1] // 2


def swiglu_quant(
    x: Tensor,
    factors: Tensor | None,
    offsets: Tensor | None,
    groups: Tensor | None,
    are_sizes: bool,
    left: bool,
    dynamic: bool,
    four_bits: bool,
) -> tuple[Tensor, Tensor]:
    """Unlike the others, it gives the factors that it has multiplied by."""
    rows, scales = _Rows(widened(x), groups, are_sizes), None
    gate, value = _halves(rows.values, left)
    y = F.silu(gate) * value
    if factors is not None:
        y = y * rows.spread(factors)
    if dynamic:
        scales = (7 if four_bits else 127) / y.abs().amax(-1)
        y = y * scales[:, None]
    elif offsets is not None:
        y = y + rows.spread(offsets)
    numbers = narrowed(y, torch.int32 if four_bits else torch.int8)
    return rows.results(numbers.view(torch.int8), scales)


def npu_swiglu_quant(
    x: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    offsets: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    group_list_type: int = 0,
    dst_type: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """As in torch_npu, the dynamic mode does not read ``offsets``."""
    name = "npu_swiglu_quant"
    count, half = _check_gate(name, x, group_index, quant_mode)
    check(name, group_list_type in (0, 1), "group_list_type must be 0 or 1")
    four_bits = holder_of(name, dst_type) == torch.int32
    check(name, not four_bits or half % 8 == 0, "for int4, a row must be a multiple of 16 long")
    if smooth_scales is None:
        check(
            name, quant_mode and group_index is None, "groups and quant_mode 0 need smooth_scales"
        )
    else:
        fits = smooth_scales.shape in ((count,), (count, half))
        check(name, fits, f"smooth_scales must have shape [{count}] or [{count}, {half}]")
        fits = quant_mode == 1 or (offsets is not None and offsets.shape == smooth_scales.shape)
        check(name, fits, "quant_mode 0 needs offsets of the shape of smooth_scales")
    flags = bool(group_list_type), activate_left, bool(quant_mode), four_bits
    return npu._swiglu_quant(x, smooth_scales, offsets, group_index, *flags)


def dequant_swiglu_quant(
    x: Tensor,
    weight_scale: Tensor | None,
    by_token: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    offset: Tensor | None,
    sizes: Tensor | None,
    left: bool,
    dynamic: bool,
    variant: int,
    limit: float,
    alpha: float,
    shift: float,
) -> tuple[Tensor, Tensor]:
    rows = _Rows(x, sizes, True)
    y = rows.values
    if bias is not None and not bias.is_floating_point():
        y, bias = y + rows.spread(bias), None
    y = y.float()
    if weight_scale is not None:
        y = y * rows.spread(weight_scale)
    if by_token is not None:
        y = y * by_token.reshape(-1, 1)
    if bias is not None:
        y = y + rows.spread(bias)
    gate, value = (y[:, ::2], y[:, 1::2]) if variant == NEIGHBOURS_CLAMPED else _halves(y, left)
    if variant == PLAIN:
        y = F.silu(gate) * value
    else:
        gate = gate.clamp(max=limit)
        y = gate * (alpha * gate).sigmoid() * (value.clamp(-limit, limit) + shift)
    if scale is not None:
        y = y * rows.spread(scale) if dynamic else y / rows.spread(scale)
    if dynamic:
        return rows.results(*quantize_rows(y))
    return rows.results(narrowed(y if offset is None else y + rows.spread(offset)), None)


def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: int | torch.dtype | None = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int = PLAIN,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> tuple[Tensor, Tensor]:
    name = "npu_dequant_swiglu_quant"
    count, half = _check_gate(name, x, group_index, quant_mode)
    plain = dst_type in (None, 1, torch.int8) and activate_dim in (None, -1, x.dim() - 1)
    check(
        name, plain and not round_mode, "dst_type, round_mode and activate_dim need an Ascend 950"
    )
    check(name, swiglu_mode in range(3), "swiglu_mode must be 0, 1 or 2")
    fits = clamp_limit > 0 and math.isfinite(clamp_limit + glu_alpha + glu_bias)
    check(name, fits, "clamp_limit must be positive, and it, glu_alpha and glu_bias finite")

    def has_rows(table: Tensor | None, length: int) -> bool:
        return table is None or table.shape in ((count, length), (length,) if count == 1 else None)

    fits = x.dtype == torch.int32 or (weight_scale is activation_scale is bias is None)
    check(name, fits, "only an int32 x takes weight_scale, activation_scale and bias")
    fits = has_rows(weight_scale, 2 * half) and has_rows(bias, 2 * half)
    check(name, fits, "weight_scale and bias must have a row as long as x's for each group")
    fits = activation_scale is None or activation_scale.numel() == x.shape[:-1].numel()
    check(name, fits, "activation_scale must have an entry for each row")
    if quant_scale is not None and not has_rows(quant_scale, half):
        fits = quant_scale.numel() == count and (not quant_mode or group_index is None)
        check(name, fits, "quant_scale must have half a row for each group")
    if quant_offset is not None:
        fits = (
            not quant_mode and quant_scale is not None and quant_offset.shape == quant_scale.shape
        )
        check(name, fits, "quant_offset needs quant_mode 0, and a quant_scale of its shape")
    return npu._dequant_swiglu_quant(
        *(x, weight_scale, activation_scale, bias, quant_scale, quant_offset, group_index),
        *(activate_left, bool(quant_mode), swiglu_mode, clamp_limit, glu_alpha, glu_bias),
    )


OPERATORS = [
    VendorOperator(
        "npu::npu_swiglu_quant(Tensor x, *, Tensor? smooth_scales=None, Tensor? offsets=None,"
        " Tensor? group_index=None, bool activate_left=False, int quant_mode=0,"
        " int group_list_type=0, ScalarType? dst_type=None) -> (Tensor, Tensor)",
        npu_swiglu_quant,
        composite=True,
    ),
    VendorOperator(
        "npu::_swiglu_quant(Tensor x, Tensor? factors, Tensor? offsets, Tensor? groups,"
        " bool are_sizes, bool left, bool dynamic, bool four_bits) -> (Tensor, Tensor)",
        swiglu_quant,
    ),
    VendorOperator(
        "npu::npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None,"
        " Tensor? activation_scale=None, Tensor? bias=None, Tensor? quant_scale=None,"
        " Tensor? quant_offset=None, Tensor? group_index=None, bool activate_left=False,"
        " int quant_mode=0, int? dst_type=None, int? round_mode=None, int? activate_dim=None,"
        " int swiglu_mode=0, float clamp_limit=7., float glu_alpha=1.702, float glu_bias=1.)"
        " -> (Tensor, Tensor)",
        npu_dequant_swiglu_quant,
        composite=True,
    ),
    VendorOperator(
        "npu::_dequant_swiglu_quant(Tensor x, Tensor? weight_scale, Tensor? by_token, Tensor? bias,"
        " Tensor? scale, Tensor? offset, Tensor? sizes, bool left, bool dynamic, int variant,"
        " float limit, float alpha, float shift) -> (Tensor, Tensor)",
        dequant_swiglu_quant,
    ),
]
