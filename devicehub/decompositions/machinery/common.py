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
WORKSPACE = 1 << 21
# Up to this size a scan takes the fewest launches, and beyond it work in proportion to the size.
_SMALL_SCAN = 1 << 14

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
    """An inclusive scan. ``combine(*earlier, *later)`` is associative.

    The parts that it does not return keep their later values.
    """

    def fold(lines: list[Tensor], earlier: slice, later: slice) -> None:
        targets = [line[later] for line in lines]
        values = combine(*(line[earlier] for line in lines), *targets)
        for target, value in zip(targets, values, strict=False):
            target.copy_(value)

    def in_place(lines: list[Tensor]) -> None:
        length = len(lines[0])
        if length > 2 and lines[0].numel() > _SMALL_SCAN:
            fold(lines, slice(0, length - 1, 2), slice(1, None, 2))
            in_place([line[1::2] for line in lines])
            fold(lines, slice(1, length - 1, 2), slice(2, None, 2))
            return
        for step in range(max(length - 1, 0).bit_length()):
            fold(lines, slice(length - (1 << step)), slice(1 << step, None))

    results = [part.clone(memory_format=torch.contiguous_format) for part in parts]
    if parts[0].dim():
        in_place([result.movedim(dim, 0) for result in results])
    return results
