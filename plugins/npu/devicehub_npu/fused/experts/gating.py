"""Choosing each token's experts from the router's logits."""

from __future__ import annotations

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check, refuse_options, widened


def _best(scores: Tensor, count: int) -> Tensor:
    """Where the largest scores are. The first of equals comes first."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None,
    input_ids: Tensor | None,
    tid2eid: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """The bias sways only the choice. The scores come back even without ``out_flag``."""
    name = "npu_moe_gating_top_k"
    refuse_options(name, input_ids=input_ids, tid2eid=tid2eid)
    known = {norm_type, renorm, group_select_mode} <= {0, 1}
    check(name, known, "norm_type, renorm and group_select_mode must be 0 or 1")
    check(name, x.dim() == 2, "x must be [tokens, experts]")
    check(name, bias is None or bias.shape == x.shape[1:], "bias needs an entry for each expert")
    equal = 0 < k_group <= group_count and x.shape[1] % group_count == 0
    check(name, equal, "group_count must divide the experts, and k_group be 1 to group_count")
    size = x.shape[1] // group_count
    check(name, 0 < k <= k_group * size, f"k must be 1 to {k_group * size}")
    check(name, size > group_select_mode, "group_select_mode 1 needs two experts in a group")

    scores = widened(x).sigmoid() if norm_type else widened(x).softmax(1)
    groups = (scores if bias is None else scores + bias).unflatten(1, (group_count, size))
    worth = groups.topk(1 + group_select_mode).values.sum(-1)
    dropped = torch.ones_like(worth, dtype=torch.bool).scatter(1, _best(worth, k_group), False)
    chosen = _best(groups.masked_fill(dropped[..., None], -torch.inf).flatten(1), k)
    weights = scores.gather(1, chosen)
    if norm_type or renorm:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), chosen.int(), scores.float()


def top_k_softmax(x: Tensor, finished: Tensor | None, k: int) -> tuple[Tensor, ...]:
    """A finished token gets an expert past the last. The third result numbers the choices, every
    token's first choice first."""
    name = "npu_moe_gating_top_k_softmax"
    check(name, x.dim() in (2, 3), "x must have two or three dimensions")
    check(name, 0 <= k <= x.shape[-1], "k must be from 0 to the number of experts")
    scores = widened(x).softmax(-1)
    chosen = _best(scores, k)
    weights = scores.gather(-1, chosen).to(x.dtype)
    if finished is not None:
        fits = finished.shape == x.shape[:-1] and finished.dtype == torch.bool
        check(name, fits, "finished must have a bool for each token")
        chosen = chosen.masked_fill(finished[..., None], x.shape[-1])
    numbers = torch.arange(chosen.numel(), dtype=torch.int32, device=x.device)
    return weights, chosen.int(), numbers.view(k, *x.shape[:-1]).movedim(0, -1)


OPERATORS = [
    VendorOperator(
        "npu::npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None,"
        " Tensor? tid2eid=None, int k_group=1, int group_count=1, int group_select_mode=0,"
        " int renorm=0, int norm_type=0, bool out_flag=False, float routed_scaling_factor=1.0,"
        " float eps=1e-20) -> (Tensor, Tensor, Tensor)",
        top_k,
        side_results=(1, 2),
    ),
    VendorOperator(
        "npu::npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1)"
        " -> (Tensor, Tensor, Tensor)",
        top_k_softmax,
        side_results=(1, 2),
    ),
]
