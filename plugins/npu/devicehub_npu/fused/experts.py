"""Mixtures of experts: sorting tokens by expert, a product for each group, and the way back."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import refuse_options, widened

npu = torch.ops.npu

UNGROUPED, BY_ROWS, BY_DEPTH = -1, 0, 2


def _choices(indices: Tensor) -> int:
    return indices.shape[1] if indices.dim() == 2 else 1


def permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None, padded_mode: bool
) -> tuple[Tensor, Tensor]:
    """The second result says which row each choice went to. A negative count drops that many."""
    refuse_options("npu_moe_token_permute", padded_mode=padded_mode)
    if tokens.dim() != 2 or indices.dim() not in (1, 2) or indices.shape[0] != tokens.shape[0]:
        raise RuntimeError("tokens must be [tokens, size], and indices [tokens] or [tokens, k].")
    order = indices.flatten().argsort(stable=True)
    sources = order[: num_out_tokens or None] // _choices(indices)
    return tokens.index_select(0, sources), order.argsort().int()


def _rows_at(permuted: Tensor, places: Tensor) -> Tensor:
    """Each choice's row, or zeros if it was dropped."""
    dropped = permuted.new_zeros(places.shape[0] - permuted.shape[0], permuted.shape[1])
    return widened(torch.cat([permuted, dropped]).index_select(0, places))


def permute_grad(
    tokens: Tensor, grad: Tensor, indices: Tensor, places: Tensor, padded_mode: bool
) -> Tensor:
    refuse_options("npu_moe_token_permute_grad", padded_mode=padded_mode)
    rows = _rows_at(grad, places).unflatten(0, (tokens.shape[0], _choices(indices)))
    return rows.sum(1).to(tokens.dtype)


def _permute_gradients(gradients: Any, call: Any, places: Tensor) -> dict[str, Tensor]:
    return {
        "tokens": npu.npu_moe_token_permute_grad(call.tokens, gradients[0], call.indices, places)
    }


def unpermute(
    permuted: Tensor, places: Tensor, probs: Tensor | None, padded_mode: bool, restore_shape: Any
) -> Tensor:
    """As in torch_npu, ``restore_shape`` belongs to the padded mode alone."""
    refuse_options("npu_moe_token_unpermute", padded_mode=padded_mode)
    if permuted.dim() != 2 or places.dim() != 1 or permuted.shape[0] > places.shape[0]:
        raise RuntimeError("permuted_tokens must be a matrix, with a sorted index for each row.")
    rows = _rows_at(permuted, places)
    if probs is not None:
        if probs.dim() != 2 or probs.numel() != places.shape[0]:
            raise RuntimeError("probs must be [tokens, k], with an entry for each sorted index.")
        rows = (rows.unflatten(0, probs.shape) * probs[..., None]).sum(1)
    return rows.to(permuted.dtype)


def unpermute_grad(
    permuted: Tensor,
    grad: Tensor,
    places: Tensor,
    probs: Tensor | None,
    padded_mode: bool,
    restore_shape: Any,
) -> tuple[Tensor, Tensor]:
    refuse_options("npu_moe_token_unpermute_grad", padded_mode=padded_mode)
    of_rows, of_probs = widened(grad), grad.new_empty(0)
    if probs is not None:
        rows = _rows_at(permuted, places).unflatten(0, probs.shape)
        of_probs = (rows * of_rows[:, None]).sum(-1).to(probs.dtype)
        of_rows = (of_rows[:, None] * probs[..., None]).flatten(0, 1)
    choices = places.long().argsort()[: permuted.shape[0]]
    return of_rows.index_select(0, choices).to(permuted.dtype), of_probs


def _unpermute_gradients(gradients: Any, call: Any) -> dict[str, Tensor]:
    of_tokens, of_probs = npu.npu_moe_token_unpermute_grad(
        call.permuted_tokens, gradients[0], call.sorted_indices, call.probs
    )
    return {"permuted_tokens": of_tokens, "probs": of_probs}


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
    VendorOperator(
        "npu::npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None,"
        " bool padded_mode=False) -> (Tensor, Tensor)",
        permute,
        _permute_gradients,
        saved_results=(1,),
        side_results=(1,),
    ),
    VendorOperator(
        "npu::npu_moe_token_permute_grad(Tensor tokens, Tensor grad_permuted_tokens,"
        " Tensor indices, Tensor sorted_indices, bool padded_mode=False) -> Tensor",
        permute_grad,
    ),
    VendorOperator(
        "npu::npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices,"
        " Tensor? probs=None, bool padded_mode=False, int[]? restore_shape=None) -> Tensor",
        unpermute,
        _unpermute_gradients,
    ),
    VendorOperator(
        "npu::npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens,"
        " Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False,"
        " int[]? restore_shape=None) -> (Tensor, Tensor)",
        unpermute_grad,
    ),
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
