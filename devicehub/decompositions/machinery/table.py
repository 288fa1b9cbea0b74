"""Where the core's decompositions are listed, and the decorators that list them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import FLOATS, HALVES, require, wide

Function = TypeVar("Function", bound=Callable[..., Any])

DENSE: dict[str, list[Callable[..., Any]]] = {}
#: For calls with a sparse or nested argument.
SPARSE: dict[str, list[Callable[..., Any]]] = {}
#: For calls in a dtype that CUDA's kernel has and the CPU's lacks.
CUDA: dict[str, list[Callable[..., Any]]] = {}


def decomposes(
    *ops: str, dtypes: Collection[torch.dtype] | None = None, sparse: bool = False
) -> Callable[[Function], Function]:
    """Register a function for overloads such as ``"relu"`` or ``"add.Tensor"``.

    The functional overload also serves the in-place and ``out=`` ones. ``dtypes`` are those that
    the first argument may have: a call that the CPU refuses has to reach the CPU.
    """

    def register(function: Function) -> Function:
        def checked(first: Tensor, *args: Any, **kwargs: Any) -> Any:
            require(dtypes and first.dtype in dtypes)
            return function(first, *args, **kwargs)

        for op in ops:
            listed = (SPARSE if sparse else DENSE).setdefault(f"aten::{op}", [])
            listed.append(checked if dtypes else function)
        return function

    return register


def in_float32(function: Function) -> Function:
    """Compute half precision in float32. The first result gets the first argument's dtype back."""

    @functools.wraps(function)
    def widened(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        if first.dtype not in HALVES:
            return function(first, *args, **kwargs)
        result = function(
            *(wide(each) if isinstance(each, Tensor) else each for each in (first, *args)), **kwargs
        )
        if isinstance(result, Tensor):
            return result.to(first.dtype)
        return (None if result[0] is None else result[0].to(first.dtype), *result[1:])

    return cast(Function, widened)


def common_dtype(operands: Sequence[Any]) -> torch.dtype:
    """torch's type promotion, for any number of tensors and numbers."""
    if len(operands) <= 2:
        return torch.result_type(operands[0], operands[-1])
    # Only the operands of the highest rank (number, 0-dim, other) and of a higher kind count.
    winner = operands[0]
    for other in operands[1:]:
        dimensions = any(isinstance(each, Tensor) and each.dim() for each in (winner, other))
        dtype = torch.result_type(winner, other)
        winner = torch.empty((0,) * dimensions, dtype=dtype, device="cpu")
    return cast(torch.dtype, winner.dtype)


def promoting(
    function: Callable[..., Tensor],
    places: Sequence[int],
    dtypes: Collection[torch.dtype],
    to_float: bool,
) -> Callable[..., Tensor]:
    """Give a pointwise function the operands at ``places`` on the device, in their common dtype.

    That has to be one of ``dtypes``, and half precision arrives as float32. With ``to_float``,
    integers become the default dtype first.
    """

    def promoted(*args: Any, **kwargs: Any) -> Any:
        operands = [args[place] for place in places]
        dtype = common_dtype(operands)
        if to_float and not (dtype.is_floating_point or dtype.is_complex):
            dtype = torch.get_default_dtype()
        require(dtype in dtypes)
        working = torch.float32 if dtype in HALVES else dtype
        device = next(x.device for x in operands if isinstance(x, Tensor) and not x.is_cpu)
        arguments = list(args)
        for place, operand in zip(places, operands, strict=True):
            if not isinstance(operand, Tensor):
                arguments[place] = torch.full((), operand, dtype=working, device=device)
            elif operand.dim() or operand.dtype == dtype:
                arguments[place] = operand.to(device, dtype).to(working)
            else:
                arguments[place] = operand.to(device, working)
        result = function(*arguments, **kwargs)
        return result.to(dtype) if result.dtype == working else result

    return promoted


def pointwise(
    *ops: str, dtypes: Collection[torch.dtype] = FLOATS, to_float: bool = False
) -> Callable[[Function], Function]:
    """Register a function, ``promoting`` the parameters that are annotated ``Tensor``."""

    def register(function: Function) -> Function:
        annotations = inspect.get_annotations(function).values()
        count = function.__code__.co_argcount
        places = [i for i, kind in enumerate(annotations) if kind == "Tensor" and i < count]
        decomposes(*ops)(promoting(function, places, dtypes, to_float))
        return function

    return register
