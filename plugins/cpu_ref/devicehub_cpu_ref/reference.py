"""The reference: torch's CPU kernels, in double precision."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from devicehub.reference import mirror


def widen(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def reference(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """Call ``function`` on widened CPU copies of the arguments, ``dtype`` arguments included.

    The copies keep strides, offsets and aliasing. To see what it wrote to them, return them.
    """
    arguments = mirror((args, dict(kwargs)), "cpu", widen)
    wide_args, wide_kwargs = pytree.tree_map_only(torch.dtype, widen, arguments)
    return function(*wide_args, **wide_kwargs)
