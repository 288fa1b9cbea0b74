"""Mixtures of experts: sorting tokens by expert, and the way back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import refuse_options, widened

npu = torch.ops.npu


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
]
