"""The reference: torch's CPU kernels, in double precision."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from devicehub.verdict import mirror, tensors_in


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

    def call(retype: Callable[[torch.dtype], torch.dtype]) -> Any:
        wide_args, wide_kwargs = mirror((args, dict(kwargs)), "cpu", retype)
        return function(*wide_args, **wide_kwargs)

    result = call(widen)
    inputs = tensors_in((args, {key: value for key, value in kwargs.items() if key != "out"}))
    only_integers = inputs and not any(_inexact(tensor.dtype) for tensor in inputs)
    stayed_narrow = any(widen(t.dtype) != t.dtype for t in tensors_in((result, kwargs.get("out"))))
    if only_integers and stayed_narrow:
        # As in sin(integers). torch's default dtype would widen that too, but for every thread.
        with contextlib.suppress(RuntimeError, IndexError, TypeError):
            return call(lambda dtype: widen(dtype) if _inexact(dtype) else torch.float64)
    return result


def _inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
