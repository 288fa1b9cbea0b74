"""Rewrites results that have more than one right answer into a form that has only one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from devicehub.verdict import traits


def settle_ties(
    name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], results: list[Any]
) -> list[Any]:
    """Replace indices by the values that they pick, and drop arbitrary signs and orders.

    ``name`` is an operator ("aten::max.dim") or a function ("linalg.svd").
    """
    name = traits.short_name(name)
    if not (args and results and all(isinstance(t, torch.Tensor) for t in (args[0], *results))):
        return results
    if (signed := traits.UP_TO_SIGN.get(name)) and len(results) > 1:
        return [t.abs() if i in signed else t for i, t in enumerate(results)]
    source, indices = args[0].detach(), results[-1]
    has_indices = len(results) == (1 if name.startswith("arg") else 2)
    if not has_indices or indices.dtype != torch.int64 or 0 in (source.numel(), indices.numel()):
        return results
    if "max_pool" in name:
        planes = source.dim() - int(name.partition("max_pool")[2][0])
        picked = _pick(source.flatten(planes), -1, indices.flatten(planes), distinct=False)
        return [results[0], picked.view(indices.shape)]
    if name not in traits.SELECTS or kwargs.get("stable"):
        return results

    position, default = traits.SELECTS.get(name)
    dim = args[position] if len(args) > position else kwargs.get("dim", default)
    if dim is None or source.dim() == 0:
        source, dim, along = source.flatten(), 0, indices.flatten()
    else:
        along = indices if indices.dim() == source.dim() else indices.unsqueeze(dim)
    picked = _pick(source, dim, along, distinct=name in ("sort", "argsort", "topk"))
    settled = [*results[:-1], picked.reshape(indices.shape)]
    if name == "topk" and not (args[4] if len(args) > 4 else kwargs.get("sorted", True)):
        return [t.sort(dim).values for t in settled]
    return settled


def _pick(source: torch.Tensor, dim: int, indices: torch.Tensor, distinct: bool) -> torch.Tensor:
    """The values at the indices. An index out of range, or repeated, picks an impossible value."""
    valid = indices.clamp(0, source.shape[dim] - 1)
    bad = valid != indices
    if distinct:
        uses = torch.zeros_like(source, dtype=torch.int64)
        bad |= uses.scatter_add_(dim, valid, torch.ones_like(valid)).gather(dim, valid) > 1
    picked = source.gather(dim, valid)
    if picked.is_floating_point():
        return picked.masked_fill(bad, torch.nan)
    return picked.long().masked_fill(bad, torch.iinfo(torch.int64).min)
