"""Dtype sets and small helpers for writing decompositions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from devicehub.plugin import Declined

HALVES = frozenset({torch.float16, torch.bfloat16})
FULL_FLOATS = frozenset({torch.float32, torch.float64})
FLOATS = HALVES | FULL_FLOATS
COMPLEX = frozenset({torch.complex64, torch.complex128})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
BOOL = frozenset({torch.bool})
INEXACT = FLOATS | COMPLEX
REALS = FLOATS | INTEGERS
ORDERED = REALS | BOOL
NUMBERS = REALS | COMPLEX
EVERY = NUMBERS | BOOL

#: The most elements that a temporary may have where it can be far larger than the operands.
WORKSPACE = 1 << 24

Gradients = tuple[Tensor | None, ...]

aten = torch.ops.aten


def overload(name: str) -> Any:
    """The operator of a name such as ``"relu"`` or ``"add.Tensor"``."""
    packet, _, rest = name.partition(".")
    return getattr(getattr(aten, packet), rest or "default")


def require(condition: Any) -> None:
    """Leave the call to the CPU, which runs or refuses it, unless the condition holds.

    A tensor as the condition waits for the device.
    """
    if not condition:
        raise Declined("the decomposition does not cover this call")


def wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALVES else x


def dims_of(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """A reduction's dimensions, non-negative and in order. None given means all of them."""
    given = [dims] if isinstance(dims, int) else dims
    if not given or x.dim() == 0:
        return list(range(x.dim()))
    return sorted(dim % x.dim() for dim in given)


def all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """A view that broadcasts as dimension ``dim`` of ``rank``."""
    return vector.reshape([vector.numel() if each == dim % rank else 1 for each in range(rank)])


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's index in one dimension, ready to broadcast over ``x``."""
    return along(torch.arange(x.shape[dim], device=x.device), dim, x.dim())


def resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    sizes = list(shape)
    sizes[dim] = size
    return sizes


def in_chunks(count: int, cost: int) -> list[slice]:
    """Split ``count`` items that need ``cost`` temporary elements each, to fit the workspace."""
    step = max(WORKSPACE // max(cost, 1), 1)
    return [slice(start, start + step) for start in range(0, max(count, 1), step)]


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def only(wanted: Sequence[bool], *gradients: Callable[[], Tensor]) -> Gradients:
    """Compute the gradients that a backward operator's mask asks for."""
    return tuple(each() if want else None for want, each in zip(wanted, gradients, strict=True))


def scan(combine: Callable[..., Sequence[Tensor]], dim: int, *parts: Tensor) -> list[Tensor]:
    """An inclusive scan in log2(length) steps. ``combine(*earlier, *later)`` is associative."""
    results = [part.clone(memory_format=torch.contiguous_format) for part in parts]
    length = parts[0].shape[dim] if parts[0].dim() else 1
    shift = 1
    while shift < length:
        earlier = [result.narrow(dim, 0, length - shift) for result in results]
        later = [result.narrow(dim, shift, length - shift) for result in results]
        for target, value in zip(later, combine(*earlier, *later), strict=False):
            target.copy_(value)
        shift *= 2
    return results
