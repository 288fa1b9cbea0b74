"""Small steps of generating a token: writing to a cache, a product for each head, and sampling."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from devicehub.plugin import VendorOperator
from devicehub_npu.fused.common import check, refuse_options, widened

npu = torch.ops.npu

KEPT, TOKENS_FIRST, TURNED = (0, 1, 2), (1, 0, 2), (0, 2, 1)


def top_k_top_p(logits: Tensor, p: Tensor | None, k: Tensor | None) -> Tensor:
    """Logits that tie with the kth largest stay, and so does the largest, however small p is."""
    name, limits = "npu_top_k_top_p", [limit for limit in (p, k) if limit is not None]
    check(name, limits, "it needs p, k or both")
    fits = logits.dim() == 2 and all(limit.shape == logits.shape[:1] for limit in limits)
    check(name, fits, "logits must be a matrix, and p and k have an entry for each row")
    rising, order = widened(logits).sort(dim=1, stable=True)
    if k is not None:
        check(name, not k.is_floating_point(), "k must hold integers; p comes before it")
        least = rising.gather(1, logits.shape[1] - k[:, None].long())
        rising = rising.masked_fill(rising < least, -torch.inf)
    if p is not None:
        unlikely = rising.softmax(1).cumsum(1) <= 1 - widened(p)[:, None]
        unlikely[:, -1:] = False
        rising = rising.masked_fill(unlikely, -torch.inf)
    return rising.scatter(1, order, rising).to(logits.dtype)


def _check_scatter(x: Tensor, indices: Tensor, updates: Tensor) -> None:
    name = "npu_scatter_nd_update"
    fits = indices.dim() > 1 and 0 < indices.shape[-1] <= x.dim()
    check(name, fits, "indices must have rows of one index for each leading dimension")
    check(name, indices.dtype in (torch.int32, torch.int64), "indices must be int32 or int64")
    fits = updates.shape == indices.shape[:-1] + x.shape[indices.shape[-1] :]
    check(name, fits and updates.dtype == x.dtype, "updates must be like the parts they replace")


def scatter_nd_(x: Tensor, indices: Tensor, updates: Tensor) -> None:
    """A negative index marks padding, whose update is left out."""
    _check_scatter(x, indices, updates)
    used = (indices >= 0).all(-1)
    x.index_put_(indices[used].unbind(-1), updates[used])


def npu_scatter_nd_update_(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    npu._scatter_nd_(self, indices, updates)
    return self


def npu_scatter_nd_update(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return npu_scatter_nd_update_(self.clone(), indices, updates)


def transpose_batchmatmul(
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None,
    scale: Tensor | None,
    perm_x1: Sequence[int] | None,
    perm_x2: Sequence[int] | None,
    perm_y: Sequence[int] | None,
    batch_split_factor: int | None,
) -> Tensor:
    """With several parts, each has some of the heads side by side."""
    name = "npu_transpose_batchmatmul"
    refuse_options(name, bias=bias, scale=scale)
    first, second = tuple(perm_x1 or KEPT), tuple(perm_x2 or KEPT)
    check(name, first in (KEPT, TOKENS_FIRST), f"perm_x1 must be {KEPT} or {TOKENS_FIRST}")
    check(name, second in (KEPT, TURNED), f"perm_x2 must be {KEPT} or {TURNED}")
    check(name, tuple(perm_y or TOKENS_FIRST) == TOKENS_FIRST, f"perm_y must be {TOKENS_FIRST}")
    check(name, x.dim() == weight.dim() == 3, "input and weight must have three dimensions")
    parts = 1 if batch_split_factor is None else batch_split_factor
    divides = parts > 0 and weight.shape[0] % parts == 0
    check(name, divides, "batch_split_factor must divide the batch")
    out = x.permute(first).bmm(weight.permute(second)).transpose(0, 1)
    return out if parts == 1 else out.unflatten(1, (parts, -1)).flatten(2).transpose(0, 1)


OPERATORS = [
    VendorOperator(
        "npu::npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor", top_k_top_p
    ),
    VendorOperator(
        "npu::npu_scatter_nd_update(Tensor self, Tensor indices, Tensor updates) -> Tensor",
        npu_scatter_nd_update,
        composite=True,
    ),
    VendorOperator(
        "npu::npu_scatter_nd_update_(Tensor(a!) self, Tensor indices, Tensor updates)"
        " -> Tensor(a!)",
        npu_scatter_nd_update_,
        composite=True,
    ),
    VendorOperator(
        "npu::_scatter_nd_(Tensor(a!) x, Tensor indices, Tensor updates) -> ()",
        scatter_nd_,
        fake=_check_scatter,
    ),
    VendorOperator(
        "npu::npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None,"
        " Tensor? scale=None, int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None,"
        " int? batch_split_factor=1) -> Tensor",
        transpose_batchmatmul,
    ),
]
