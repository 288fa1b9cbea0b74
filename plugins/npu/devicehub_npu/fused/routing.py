"""``npu_moe_init_routing_v2``: tokens sorted by expert, for some of the experts, and counted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check, refuse_options, widened
from devicehub_npu.fused.quantization import quantize_rows

npu = torch.ops.npu

RUNNING_TOTALS, COUNTS, PAIRS = range(3)
PLAIN, STATIC, DYNAMIC = range(-1, 2)


def route(
    x: Tensor, experts: Tensor, scale: Tensor | None, count: int, quantize: bool, sources: bool
) -> tuple[Tensor, ...]:
    """The rows, their sources or else each choice's row, each expert's count, and the scales."""
    choices = experts.flatten().long()
    order = choices.argsort(stable=True)
    tokens = order // max(experts.shape[1], 1)
    rows = x.index_select(0, tokens)
    if quantize:
        smoothing = 1 if scale is None else scale[choices[order]]
        rows, scales = quantize_rows((widened(rows) * smoothing).detach())
    elif scale is None:
        scales = x.new_zeros(order.shape, dtype=torch.float32)
    else:
        scales = scale.index_select(0, tokens).float()
    counts = choices.new_zeros(count).index_add(0, choices, torch.ones_like(choices))
    return rows, (order if sources else order.argsort()).int(), counts, scales


def _pairs(counts: Tensor, first: int, length: int) -> Tensor:
    """The experts that have tokens, each beside its count, and then zeros."""
    order = (counts == 0).int().argsort(stable=True)
    sizes = counts[order]
    pairs = torch.stack([(order + first) * (sizes > 0), sizes], 1)
    return functional.pad(pairs, (0, 0, 0, length - counts.shape[0]))


def init_routing(
    router: Callable[..., tuple[Tensor, ...]],
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = RUNNING_TOTALS,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = PLAIN,
    active_expert_range: Sequence[int] = (),
    row_idx_type: int = 0,
    x_dtype: int | None = None,
) -> tuple[Tensor, ...]:
    """The rows of experts outside the range, which torch_npu leaves undefined, come last."""
    name, quantize = "npu_moe_init_routing_v2", quant_mode == DYNAMIC
    refused = {"offset": offset, "drop_pad_mode": drop_pad_mode, "x_dtype": x_dtype is not None}
    refused["of a quant_mode other than -1 and 1"] = quant_mode not in (PLAIN, DYNAMIC)
    refuse_options(name, **refused)
    matrices = x.dim() == expert_idx.dim() == 2 and x.shape[0] == expert_idx.shape[0]
    check(name, matrices, "x must be [tokens, size], and expert_idx [tokens, k]")
    check(name, expert_idx.dtype == torch.int32, "expert_idx must be int32")
    first, end = active_expert_range or (0, expert_num)
    check(name, 0 <= first < end <= expert_num, "active_expert_range must lie within expert_num")
    known = expert_tokens_num_type in (RUNNING_TOTALS, COUNTS, PAIRS) and row_idx_type in (0, 1)
    check(name, known, "expert_tokens_num_type is 0, 1 or 2, and row_idx_type 0 or 1")

    # CANN gets one more expert, which stands for those before the range, and so writes all rows.
    count, span = expert_num - first + 1, end - first
    experts = (expert_idx.masked_fill(expert_idx < first, expert_num) - first).clamp(max=count - 1)
    if scale is not None and x.shape[0] == 0:
        scale = None
    elif scale is not None and quantize:
        fits = scale.shape in ((1, x.shape[1]), (span, x.shape[1]))
        check(name, fits, "scale must have one row, or one for each expert in the range")
        scale = functional.pad(scale.expand(span, -1), (0, 0, 0, count - span), value=1)
    elif scale is not None:
        check(name, scale.shape == x.shape[:1], "scale must have an entry for each token")
    rows, indices, counts, scales = router(x, experts, scale, count, quantize, row_idx_type == 1)

    counts = counts[:span]
    if row_idx_type == 0:
        indices = indices.masked_fill(experts.flatten() >= span, -1)
    if expert_tokens_num_type != COUNTS:
        paired = expert_tokens_num_type == PAIRS
        counts = _pairs(counts, first, expert_num) if paired else counts.cumsum(0)
    kept = active_num if active_num > 0 else None
    return rows[:kept], indices, counts, scales[:kept]


def npu_moe_init_routing_v2(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    return init_routing(npu._route, *args, **kwargs)


OPERATORS = [
    VendorOperator(
        "npu::npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None,"
        " Tensor? offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1,"
        " int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False,"
        " int quant_mode=-1, int[] active_expert_range=[], int row_idx_type=0, int? x_dtype=None)"
        " -> (Tensor, Tensor, Tensor, Tensor)",
        npu_moe_init_routing_v2,
        composite=True,
    ),
    VendorOperator(
        "npu::_route(Tensor x, Tensor experts, Tensor? scale, int count, bool quantize,"
        " bool sources) -> (Tensor, Tensor, Tensor, Tensor)",
        route,
        side_results=(1, 2, 3),
    ),
]
