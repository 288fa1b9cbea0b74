"""The grouped matrix product: a product for each expert's tokens."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check, refuse_options
from devicehub_npu.fused.experts import grouped_quantized
from devicehub_npu.fused.experts.groups import each_group, group_slices, slices_of

npu = torch.ops.npu

UNGROUPED, BY_ROWS, BY_DEPTH = -1, 0, 2


def _products(
    inputs: Sequence[Tensor], weight: Sequence[Tensor], bias: Sequence[Tensor]
) -> list[Tensor]:
    weights, biases = each_group(weight, 2), each_group(bias, 1)
    if len(weights) != len(inputs) or len(biases) not in (0, len(inputs)):
        raise RuntimeError(f"Each of the {len(inputs)} groups needs one weight, and bias if any.")
    products = [x @ w for x, w in zip(inputs, weights, strict=True)]
    return [(y + b).to(y.dtype) for y, b in zip(products, biases, strict=False)] or products


def matmul_by_rows(x: Tensor, weight: list[Tensor], bias: list[Tensor], ends: Tensor) -> Tensor:
    """Rows after the last group give zeros."""
    groups = group_slices(ends.tolist(), x.shape[0])
    products = _products([x[rows] for rows in groups], weight, bias)
    return torch.cat([*products, x.new_zeros(x.shape[0] - groups[-1].stop, weight[0].shape[-1])])


def _by_rows_gradients(gradients: Any, call: Any) -> dict[str, Any]:
    grad, ends, found = gradients[0], call.ends, dict[str, Any]()

    def like(stack: Tensor, given: list[Tensor]) -> Any:
        return [stack] if given[0].dim() == stack.dim() else stack.unbind()

    if call.x.requires_grad:
        found["x"] = npu._matmul_by_rows(grad, [w.mT for w in call.weight], [], ends)
    if any(w.requires_grad for w in call.weight):
        found["weight"] = like(npu._matmul_by_depth(call.x.mT, grad, ends), call.weight)
    if any(b.requires_grad for b in call.bias):
        sums = npu._matmul_by_depth(grad.new_ones(1, grad.shape[0]), grad, ends)
        found["bias"] = like(sums[:, 0], call.bias)
    return found


def matmul_by_depth(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    if x.shape[1] != weight.shape[0]:
        raise RuntimeError(f"{list(x.shape)} and {list(weight.shape)} cannot be multiplied.")
    return torch.stack(
        [x[:, part] @ weight[part] for part in group_slices(ends.tolist(), x.shape[1])]
    )


def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    scale: Sequence[Tensor] | None = None,
    antiquant_scale: Sequence[Tensor] | None = None,
    antiquant_offset: Sequence[Tensor] | None = None,
    per_token_scale: Sequence[Tensor] | None = None,
    group_list: Tensor | Sequence[int] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    output_dtype: torch.dtype | None = None,
    tuning_config: Sequence[int] | None = None,
    **others: Any,
) -> list[Tensor]:
    """``split_item`` 2 and 3 give one tensor, and 0 and 1 give one for each group."""
    name = "npu_grouped_matmul"
    refuse_options(name, **others)
    check(name, len(x) and len(weight), "neither x nor weight may be an empty list")
    quantized = not weight[0].is_floating_point()
    if not quantized:
        unfit = scale, antiquant_scale, antiquant_offset, per_token_scale, act_type
        plain = not any(unfit) and output_dtype in (None, x[0].dtype)
        check(name, plain, "the option scale, and those like it, take a weight of int8 or int4")
    if (split_item or 0) not in range(4) or group_type not in (None, UNGROUPED, BY_ROWS, BY_DEPTH):
        raise RuntimeError("split_item must be 0, 1, 2 or 3, and group_type -1, 0 or 2.")
    if (group_list_type or 0) not in (0, 1):
        raise RuntimeError("group_list_type must be 0 (running totals) or 1 (sizes).")
    joined, bias = split_item in (2, 3), list(bias or ())
    if quantized:
        check(name, group_type != BY_DEPTH, "group_type 2 takes floats")
        factors = grouped_quantized.checked_factors(
            x[0], weight, bias, scale, antiquant_scale, antiquant_offset, per_token_scale
        )
        options = act_type or 0, output_dtype or x[0].dtype
    if len(x) > 1 or group_list is None:
        if quantized:
            products = grouped_quantized.one_by_one(x, factors, *options)
        else:
            products = _products(x, weight, bias)
        return [torch.cat(products)] if joined else products

    ends = torch.as_tensor(group_list).to(x[0].device, torch.int64)
    if x[0].dim() != 2 or ends.dim() != 1 or ends.shape[0] == 0:
        raise RuntimeError("With a group_list, which is a vector, x must hold one matrix.")
    if not isinstance(group_list, Tensor):  # a tensor's values are left to the card
        totals = itertools.accumulate(group_list) if group_list_type else group_list
        group_slices(list(totals), x[0].shape[1 if group_type == BY_DEPTH else 0])
    if quantized:
        y = grouped_quantized.by_rows(x[0], factors, ends, bool(group_list_type), *options)
        return [y] if joined else [y[rows] for rows in slices_of(ends, group_list_type, len(y))]
    if group_list_type:
        ends = ends.cumsum(0)
    if group_type == BY_DEPTH:
        if len(weight) != 1 or weight[0].dim() != 2 or bias:
            raise RuntimeError("group_type 2 takes one weight matrix, and no bias.")
        stack = npu._matmul_by_depth(x[0], weight[0], ends)
        return [stack] if joined else list(stack.unbind())
    if not joined:
        return _products(
            [x[0][rows] for rows in group_slices(ends.tolist(), len(x[0]))], weight, bias
        )
    return [npu._matmul_by_rows(x[0], list(weight), bias, ends)]


def _grouped_schema(overload: str, group_list: str) -> str:
    return (
        f"npu::npu_grouped_matmul{overload}(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None,"
        " Tensor[]? scale=None, Tensor[]? offset=None, Tensor[]? antiquant_scale=None,"
        " Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None,"
        f" {group_list}? group_list=None, int? split_item=0, int? group_type=None,"
        " int? group_list_type=0, int? act_type=0, ScalarType? output_dtype=None,"
        " int[]? tuning_config=None) -> Tensor[]"
    )


OPERATORS = [
    VendorOperator(_grouped_schema("", "Tensor"), npu_grouped_matmul, composite=True),
    VendorOperator(_grouped_schema(".List", "int[]"), npu_grouped_matmul, composite=True),
    VendorOperator(
        "npu::_matmul_by_rows(Tensor x, Tensor[] weight, Tensor[] bias, Tensor ends) -> Tensor",
        matmul_by_rows,
        _by_rows_gradients,
        fake=lambda x, weight, bias, ends: x.new_empty(x.shape[0], weight[0].shape[-1]),
    ),
    VendorOperator(
        "npu::_matmul_by_depth(Tensor x, Tensor weight, Tensor ends) -> Tensor",
        matmul_by_depth,
        fake=lambda x, weight, ends: x.new_empty(ends.shape[0], x.shape[0], weight.shape[1]),
    ),
]
