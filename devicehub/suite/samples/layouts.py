"""The same values in other places in memory, with guard elements around them.

Each function returns None for a tensor that it does not apply to.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

#: Odd, so that the offset is aligned to nothing but one element.
GUARD = 67
#: As any floating-point dtype this byte is NaN or huge, so reading a guard spoils the result too.
GUARD_BYTE = 0x7F


def guards(count: int, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:
        return torch.arange(count) % 2 == 0
    return torch.full((count * dtype.itemsize,), GUARD_BYTE, dtype=torch.uint8).view(dtype)


def _laid_out(
    tensor: torch.Tensor, order: Sequence[int], step: int = 1, margin: int = GUARD
) -> torch.Tensor:
    """``order`` lists the dimensions, outermost first; ``step`` is the innermost stride."""
    strides = [0] * tensor.dim()
    for dim in reversed(order):
        strides[dim] = step
        step *= max(tensor.shape[dim], 1)
    buffer = guards(step + 2 * margin, tensor.dtype)
    return buffer.as_strided(tensor.shape, strides, margin).copy_(tensor.detach())


def offset(tensor: torch.Tensor) -> torch.Tensor | None:
    return _laid_out(tensor, range(tensor.dim())) if tensor.numel() else None


def permuted(tensor: torch.Tensor) -> torch.Tensor | None:
    if tensor.numel() == 0 or sum(size > 1 for size in tensor.shape) < 2:
        return None
    return _laid_out(tensor, range(tensor.dim())[::-1])


def strided(tensor: torch.Tensor) -> torch.Tensor | None:
    """Permuted, with a guard after every element."""
    return _laid_out(tensor, range(tensor.dim())[::-1], step=2) if tensor.numel() > 1 else None


def channels_last(tensor: torch.Tensor) -> torch.Tensor | None:
    if tensor.numel() == 0 or tensor.dim() not in (4, 5):
        return None
    return _laid_out(tensor, (0, *range(2, tensor.dim()), 1))


def broadcast(tensor: torch.Tensor) -> torch.Tensor | None:
    """One slice repeated by a stride of zero. Alone among the layouts, it changes the values."""
    dim = next((dim for dim, size in enumerate(tensor.shape) if size > 1), None)
    if dim is None or tensor.numel() == 0:
        return None
    return _laid_out(tensor.narrow(dim, 0, 1), range(tensor.dim())).expand(tensor.shape)


def whole(tensor: torch.Tensor) -> torch.Tensor | None:
    """Fills its storage, as a tensor that is cast to a format does."""
    return _laid_out(tensor, range(tensor.dim()), margin=0) if tensor.numel() else None


def between_rows(tensor: torch.Tensor) -> torch.Tensor | None:
    """All but the first and last rows of a tensor, which can be cast to a format."""
    if tensor.numel() == 0 or tensor.dim() == 0:
        return None
    return _laid_out(tensor, range(tensor.dim()), margin=math.prod(tensor.shape[1:]))
