"""Sending tokens to their experts for inference, and gathering what comes back."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check, refuse_options, widened
from devicehub_npu.fused.quantized.quantization import DTYPES, narrowed, quantize_rows

RUNNING_TOTALS, COUNTS, PAIRS = range(3)
PLAIN, STATIC, DYNAMIC = range(-1, 2)


def _check_choices(name: str, x: Tensor, expert_idx: Tensor) -> None:
    matrices = x.dim() == expert_idx.dim() == 2 and x.shape[0] == expert_idx.shape[0]
    check(name, matrices, "x must be [tokens, size], and expert_idx [tokens, k]")
    check(name, expert_idx.dtype == torch.int32, "expert_idx must be int32")


def _routed_rows(
    x: Tensor,
    tokens: Tensor,
    experts: Tensor,
    span: int,
    scale: Tensor | None,
    offset: Tensor | None,
    mode: int,
) -> tuple[Tensor, Tensor]:
    """The rows of these tokens for these experts, and the rows' scales."""
    name, rows = "npu_moe_init_routing_v2", x.index_select(0, tokens)
    no_scales = x.new_zeros(tokens.shape, dtype=torch.float32)
    if mode == STATIC:
        if scale is None or offset is None or not scale.shape == offset.shape == (1,):
            raise RuntimeError(f"{name}: quant_mode 0 needs a scale and an offset of one entry.")
        return narrowed(widened(rows) * scale + offset), no_scales
    check(name, offset is None, "only quant_mode 0 takes an offset")
    if mode == PLAIN:
        fits = scale is None or scale.shape == x.shape[:1]
        check(name, fits, "scale must have an entry for each token")
        return rows, no_scales if scale is None else scale[tokens].float()
    fits = scale is None or scale.shape in ((1, x.shape[1]), (span, x.shape[1]))
    check(name, fits, "scale must have one row, or one for each expert in the range")
    smoothing = 1 if scale is None else scale.expand(span, -1)[experts.clamp(max=span - 1)]
    return quantize_rows((widened(rows) * smoothing).detach())


def _pairs(counts: Tensor, first: int, length: int) -> Tensor:
    """The experts that have tokens, each beside its count, and then zeros."""
    order = (counts == 0).int().argsort(stable=True)
    sizes = counts[order]
    pairs = torch.stack([(order + first) * (sizes > 0), sizes], 1)
    return functional.pad(pairs, (0, 0, 0, length - counts.shape[0]))


def _to_capacity(
    experts: Tensor, capacity: int, rows: Tensor, places: Tensor, counts: Tensor, scales: Tensor
) -> tuple[Tensor, ...]:
    """Each expert's first rows, and then zeros."""
    starts = counts.cumsum(0) - counts
    turns = places - starts[experts.clamp(max=counts.shape[0] - 1)]
    places = (experts * capacity + turns).masked_fill((turns >= capacity) | (places < 0), -1)
    slots = torch.arange(capacity, device=rows.device)
    sources = (starts[:, None] + slots).clamp(max=rows.shape[0] - 1)
    unused = slots >= counts[:, None]
    scales = scales[sources].masked_fill(unused, 0).flatten()
    return rows[sources].masked_fill(unused[..., None], 0), places.int(), counts, scales


def init_routing(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None,
    offset: Tensor | None,
    active_num: int,
    expert_capacity: int,
    expert_num: int,
    drop_pad_mode: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: Sequence[int],
    row_idx_type: int,
    x_dtype: int | None,
) -> tuple[Tensor, ...]:
    """The rows, each choice's row or else each row's choice, the counts, and the rows' scales.

    The rows of experts outside the range, which torch_npu leaves undefined, come last as zeros.
    """
    name = "npu_moe_init_routing_v2"
    retyped = x_dtype is not None and DTYPES.get(x_dtype) != x.dtype
    refused = {"of an x_dtype other than x's own": retyped}
    refused["of a quant_mode other than -1, 0 and 1"] = quant_mode not in (PLAIN, STATIC, DYNAMIC)
    refuse_options(name, **refused)
    _check_choices(name, x, expert_idx)
    first, end = active_expert_range or (0, expert_num)
    check(name, 0 <= first < end <= expert_num, "active_expert_range must lie within expert_num")
    known = expert_tokens_num_type in (RUNNING_TOTALS, COUNTS, PAIRS) and row_idx_type in (0, 1)
    check(name, known, "expert_tokens_num_type is 0, 1 or 2, and row_idx_type 0 or 1")

    if x.shape[0] == 0 and quant_mode != STATIC:
        scale = None  # as in torch_npu, whose own test passes one of the wrong shape

    # The choices outside the range get an expert past its last.
    span, experts = end - first, expert_idx.flatten().long()
    order = experts.masked_fill(experts < first, expert_num).argsort(stable=True)
    experts = (experts - first).masked_fill((experts < first) | (experts >= end), span)
    tokens, outside = order // max(expert_idx.shape[1], 1), experts[order] == span
    rows, scales = _routed_rows(x, tokens, experts[order], span, scale, offset, quant_mode)
    rows, scales = rows.masked_fill(outside[:, None], 0), scales.masked_fill(outside, 0)
    places = order.argsort().masked_fill(experts == span, -1)
    counts = experts.new_zeros(span + 1).index_add(0, experts, torch.ones_like(experts))[:span]

    if drop_pad_mode:
        whole = drop_pad_mode == 1 and span == expert_num and row_idx_type == 0
        check(name, whole, "drop_pad_mode is 0, or 1 with all the experts and row_idx_type 0")
        check(name, 0 < expert_capacity <= x.shape[0], "expert_capacity must be 1 to the tokens")
        counted = expert_tokens_num_type == COUNTS or not expert_tokens_num_flag
        check(name, counted, "with drop_pad_mode, expert_tokens_num_type must be 1")
        return _to_capacity(experts, expert_capacity, rows, places, counts, scales)
    if expert_tokens_num_type != COUNTS:
        paired = expert_tokens_num_type == PAIRS
        counts = _pairs(counts, first, expert_num) if paired else counts.cumsum(0)
    kept = active_num if active_num > 0 else None
    return rows[:kept], (order if row_idx_type else places).int(), counts, scales[:kept]


def route_numbered(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, ...]:
    """``row_idx`` numbers the choices, so that a number modulo the tokens is its token."""
    name = "npu_moe_init_routing"
    _check_choices(name, x, expert_idx)
    alike = row_idx.shape == expert_idx.shape and row_idx.dtype == expert_idx.dtype
    check(name, alike, "row_idx must have the shape and dtype of expert_idx")
    check(name, active_num >= 0, "active_num must not be negative")
    experts, order = expert_idx.flatten().sort(stable=True)
    numbers = row_idx.flatten()[order].long()
    tokens = numbers[: active_num * expert_idx.shape[1]] % max(x.shape[0], 1)
    return x.index_select(0, tokens), numbers.argsort().int(), experts


def expert_ends(experts: Tensor, count: int) -> Tensor:
    """Where each expert's rows end, among rows that are sorted by expert."""
    fits = experts.dim() == 1 and experts.dtype == torch.int32 and count > 0
    check("npu_moe_compute_expert_tokens", fits, "it takes an int32 vector, and some experts")
    return (experts <= torch.arange(count, device=experts.device)[:, None]).sum(1).int()


def finalize(
    expanded: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    places: Tensor,
    experts: Tensor | None,
    mode: int | None,
    k: int | None,
) -> Tensor:
    """Modes 0 and 1 list every token's first choice first. A choice at -1 adds only its bias."""
    name, mode = "npu_moe_finalize_routing", mode or 0
    fits = mode in range(4) and expanded.dim() == 2 + mode % 2
    check(name, fits, "the rows are a matrix in drop_pad_mode 0 and 2, and a stack in 1 and 3")
    k = (k or 1) if scales is None else scales.shape[-1]
    fits = places.dim() == 1 and k > 0 and places.shape[0] % k == 0
    check(name, fits, f"each token needs {k} places")
    tokens, size = places.shape[0] // k, expanded.shape[-1]
    for given, columns in (skip1, size), (skip2, size), (scales, k), (experts, k):
        fits = given is None or given.shape == (tokens, columns)
        check(name, fits, f"skips must be {[tokens, size]}, and scales and experts {[tokens, k]}")
    places = places.view(k, tokens).T if mode < 2 else places.view(tokens, k)
    rows = widened(expanded.flatten(0, -2)[places]).masked_fill(places[..., None] < 0, 0)
    if bias is not None:
        check(name, experts is not None, "a bias needs each token's experts")
        check(name, bias.shape[1:] == (size,), "bias must have a row for each expert")
        rows = rows + bias[experts]
    total = (rows if scales is None else rows * scales[..., None]).sum(1)
    return sum((skip for skip in (skip1, skip2) if skip is not None), total).to(expanded.dtype)


OPERATORS = [
    VendorOperator(
        "npu::npu_moe_init_routing(Tensor x, Tensor row_idx, Tensor expert_idx, int active_num)"
        " -> (Tensor, Tensor, Tensor)",
        route_numbered,
        side_results=(1, 2),
    ),
    VendorOperator(
        "npu::npu_moe_compute_expert_tokens(Tensor sorted_expert_for_source_row, int num_expert)"
        " -> Tensor",
        expert_ends,
    ),
    VendorOperator(
        "npu::npu_moe_finalize_routing(Tensor expanded_permuted_rows, Tensor? skip1, Tensor? skip2,"
        " Tensor? bias, Tensor? scales, Tensor expanded_src_to_dst_row,"
        " Tensor? export_for_source_row, int? drop_pad_mode=0, int? k=1) -> Tensor",
        finalize,
    ),
    VendorOperator(
        "npu::npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None,"
        " Tensor? offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1,"
        " int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False,"
        " int quant_mode=-1, int[] active_expert_range=[], int row_idx_type=0, int? x_dtype=None)"
        " -> (Tensor, Tensor, Tensor, Tensor)",
        init_routing,
        side_results=(1, 2, 3),
    ),
]
