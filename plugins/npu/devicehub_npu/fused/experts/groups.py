"""Groups of rows, and the tensors that belong to each."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch import Tensor


def group_slices(ends: Sequence[int], limit: int) -> list[slice]:
    bounds = [0, *ends]
    if bounds != sorted(bounds) or bounds[-1] > limit:
        raise RuntimeError(f"group_list must describe groups within {limit}, not end at {ends}.")
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def each_group(tensors: Sequence[Tensor], rank: int) -> Sequence[Tensor]:
    """A list holds a tensor of this rank for each group, or one stack of them."""
    return tensors[0].unbind() if len(tensors) == 1 and tensors[0].dim() > rank else tensors


def slices_of(groups: Tensor, are_sizes: int | None, limit: int) -> list[slice]:
    return group_slices((groups.cumsum(0) if are_sizes else groups).tolist(), limit)
