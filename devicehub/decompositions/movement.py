"""Factories, and operators that only rearrange elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import (
    FLOATS,
    NUMBERS,
    positions,
    require,
    resized,
)
from devicehub.decompositions.machinery.table import common_dtype, decomposes, in_float32


@decomposes("zero_")
def zero(x: Tensor) -> Tensor:
    return x.fill_(0)


@decomposes("fill_.Scalar", dtypes={torch.uint64})
def fill_with_large_number(x: Tensor, value: Any) -> Tensor:
    """A kernel's integers end where int64 does."""
    require(isinstance(value, int) and value >= 2**63)
    x.view(torch.int64).fill_(value - 2**64)
    return x


@decomposes("fill_.Tensor")
def fill_with_tensor(x: Tensor, value: Tensor) -> Tensor:
    require(value.dim() == 0)
    return x.fill_(value.item()) if value.is_cpu else x.copy_(value.clone())


@decomposes("eye.out", "eye.m_out")
def eye(*sizes: int, out: Tensor) -> Tensor:
    return out.copy_(positions(out, 0) == positions(out, 1))


@decomposes("range.out")
def closed_range(start: Any, end: Any, step: Any, *, out: Tensor) -> Tensor:
    return torch.arange(start, start + step * (out.numel() - 0.5), step, out=out)


def _evenly_spaced(start: Any, end: Any, out: Tensor) -> Tensor:
    """Each half is measured from its own end, so that both ends are exact."""
    require(out.dtype in NUMBERS and (out.is_complex() or complex not in (type(start), type(end))))
    last = out.numel() - 1
    working = torch.promote_types(out.dtype, torch.float32)
    if not (out.is_floating_point() or out.is_complex()):
        start, end, working = int(start), int(end), torch.float64
    index = torch.arange(last + 1, device=out.device)
    step = (end - start) / max(last, 1)
    from_start, from_end = index.to(working) * step + start, (index - last).to(working) * step + end
    return torch.where(index < max((last + 1) // 2, 1), from_start, from_end)


@decomposes("linspace.out")
def linspace(start: Any, end: Any, steps: int, *, out: Tensor) -> Tensor:
    return out.copy_(_evenly_spaced(start, end, out))


@decomposes("logspace.out")
def logspace(start: Any, end: Any, steps: int, base: float, *, out: Tensor) -> Tensor:
    require(out.dtype in FLOATS)
    # The power magnifies an error in the exponent, so the CPU too forms it in double precision.
    exponents = _evenly_spaced(start, end, out.new_empty(steps, dtype=torch.float64))
    return out.copy_(torch.pow(base, exponents))


@decomposes("cat")
def cat(tensors: list[Tensor], dim: int) -> Tensor:
    parts = [part for part in tensors if part.shape != (0,)]
    lengths = [part.shape[dim] for part in parts]
    shape = resized(parts[0].shape, dim, sum(lengths))
    result = parts[0].new_empty(shape, dtype=common_dtype(tensors))
    for place, part in zip(result.split(lengths, dim), parts, strict=True):
        place.copy_(part)
    return result


@decomposes("flip")
def flip(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims if x.dim() else []:
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1, device=x.device))
    return x


@decomposes("roll")
def roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    if not dims:
        return roll(x.reshape(-1), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        front, back = x.tensor_split([-shift % x.shape[dim]], dim)
        x = torch.cat([back, front], dim)
    return x


@decomposes("tril")
def tril(x: Tensor, diagonal: int) -> Tensor:
    return x.masked_fill(positions(x, -1) - positions(x, -2) > diagonal, 0)


@decomposes("triu")
def triu(x: Tensor, diagonal: int) -> Tensor:
    return x.masked_fill(positions(x, -1) - positions(x, -2) < diagonal, 0)


def _triangle_indices(name: str, triangle: Callable[[Tensor, int], Tensor]) -> None:
    @decomposes(name)
    def indices(rows: int, columns: int, offset: int, **options: Any) -> Tensor:
        require(options["dtype"] in (None, torch.int64, torch.int32))
        everywhere = torch.ones(rows, columns, dtype=torch.bool, device=options["device"])
        return (
            triangle(everywhere, offset)
            .nonzero()
            .T.to(options["dtype"] or torch.int64)
            .contiguous()
        )


_triangle_indices("tril_indices", torch.tril)
_triangle_indices("triu_indices", torch.triu)


@decomposes("channel_shuffle")
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    require(x.dim() > 2 and groups > 0 and x.shape[1] % groups == 0)
    grouped = x.unflatten(1, (groups, x.shape[1] // groups))
    return torch.empty_like(x).copy_(grouped.transpose(1, 2).flatten(1, 2))


@decomposes("unfold_backward")
@in_float32
def unfold_backward(grad: Tensor, shape: list[int], dim: int, size: int, step: int) -> Tensor:
    require(step > 0)
    if not shape:
        return grad.sum().to(grad.dtype)
    dim %= len(shape)
    if size <= 4 * step:
        # Within a step's width, the windows do not overlap.
        result = grad.new_zeros(shape)
        for start in range(0, size, step):
            part = slice(start, start + step)
            result.unfold(dim, size, step)[..., part].add_(grad[..., part])
        return result
    index = torch.arange(shape[dim], device=grad.device).unfold(0, size, step)
    windows = grad.movedim(-1, dim + 1).flatten(dim, dim + 1)
    return grad.new_zeros(shape).index_add(dim, index.reshape(-1), windows)
