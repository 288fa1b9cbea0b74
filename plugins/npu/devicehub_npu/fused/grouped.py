"""The grouped matrix product: a product for each expert's tokens."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import refuse_options

npu = torch.ops.npu

UNGROUPED, BY_ROWS, BY_DEPTH = -1, 0, 2


def _groups(ends: Sequence[int], limit: int) -> list[slice]:
    bounds = [0, *ends]
    if bounds != sorted(bounds) or bounds[-1] > limit:
        raise RuntimeError(f"group_list must describe groups within {limit}, not end at {ends}.")
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def _each(tensors: Sequence[Tensor], rank: int) -> Sequence[Tensor]:
    """A list holds a tensor of this rank for each group, or one stack of them."""
    return tensors[0].unbind() if len(tensors) == 1 and tensors[0].dim() > rank else tensors


def _products(
    inputs: Sequence[Tensor], weight: Sequence[Tensor], bias: Sequence[Tensor]
) -> list[Tensor]:
    weights, biases = _each(weight, 2), _each(bias, 1)
    if len(weights) != len(inputs) or len(biases) not in (0, len(inputs)):
        raise RuntimeError(f"Each of the {len(inputs)} groups needs one weight, and bias if any.")
    products = [x @ w for x, w in zip(inputs, weights, strict=True)]
    return [(y + b).to(y.dtype) for y, b in zip(products, biases, strict=False)] or products


def matmul_by_rows(x: Tensor, weight: list[Tensor], bias: list[Tensor], ends: Tensor) -> Tensor:
    """Rows after the last group give zeros."""
    groups = _groups(ends.tolist(), x.shape[0])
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
    return torch.stack([x[:, part] @ weight[part] for part in _groups(ends.tolist(), x.shape[1])])


def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    group_list: Tensor | Sequence[int] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    output_dtype: torch.dtype | None = None,
    tuning_config: Sequence[int] | None = None,
    **quantization: Any,
) -> list[Tensor]:
    """``split_item`` 2 and 3 give one tensor, and 0 and 1 give one for each group."""
    other_dtype = output_dtype not in (None, x[0].dtype)
    refuse_options("npu_grouped_matmul", output_dtype=other_dtype, **quantization)
    if (split_item or 0) not in range(4) or group_type not in (None, UNGROUPED, BY_ROWS, BY_DEPTH):
        raise RuntimeError("split_item must be 0, 1, 2 or 3, and group_type -1, 0 or 2.")
    if (group_list_type or 0) not in (0, 1):
        raise RuntimeError("group_list_type must be 0 (running totals) or 1 (sizes).")
    joined, bias = split_item in (2, 3), list(bias or ())
    if len(x) > 1 or group_list is None:
        products = _products(x, weight, bias)
        return [torch.cat(products)] if joined else products

    ends = torch.as_tensor(group_list).to(x[0].device, torch.int64)
    if x[0].dim() != 2 or ends.dim() != 1 or ends.shape[0] == 0:
        raise RuntimeError("With a group_list, which is a vector, x must hold one matrix.")
    if group_list_type:
        ends = ends.cumsum(0)
    if not isinstance(group_list, Tensor):  # a tensor's values are left to the card
        totals = itertools.accumulate(group_list) if group_list_type else group_list
        _groups(list(totals), x[0].shape[1 if group_type == BY_DEPTH else 0])
    if group_type == BY_DEPTH:
        if len(weight) != 1 or weight[0].dim() != 2 or bias:
            raise RuntimeError("group_type 2 takes one weight matrix, and no bias.")
        stack = npu._matmul_by_depth(x[0], weight[0], ends)
        return [stack] if joined else list(stack.unbind())
    if not joined:
        return _products([x[0][rows] for rows in _groups(ends.tolist(), len(x[0]))], weight, bias)
    return [npu._matmul_by_rows(x[0], list(weight), bias, ends)]


def _grouped_schema(overload: str, group_list: str) -> str:
    return (
        f"npu::npu_grouped_matmul{overload}(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None,"
        f" {group_list}? group_list=None, int? split_item=0, int? group_type=None,"
        " int? group_list_type=0, ScalarType? output_dtype=None, int[]? tuning_config=None)"
        " -> Tensor[]"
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
