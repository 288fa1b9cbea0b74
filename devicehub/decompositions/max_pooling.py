"""Max pooling of every kind, and its inverse."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.convolution import per_dimension
from devicehub.decompositions.machinery.common import FLOATS, REALS, in_chunks, joined, require
from devicehub.decompositions.machinery.table import decomposes, in_float32
from devicehub.decompositions.resampling import adaptive_windows, window_starts


def _largest_in_windows(x: Tensor, axes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each axis has its pixels as [planes or 1, window, place in it]; a window may repeat some."""
    rank = len(axes)
    pixels = x.new_zeros((1, 1, 1), dtype=torch.int64)
    for size, axis in zip(x.shape[-rank:], axes, strict=True):
        combined = pixels[:, :, None, :, None] * size + axis.to(x.device)[:, None, :, None, :]
        pixels = combined.flatten(3).flatten(1, 2)
    planes = x.reshape(-1, math.prod(x.shape[-rank:]))
    index = pixels.flatten(1).expand(len(planes), -1)
    values, indices = [], []
    for chunk in in_chunks(len(planes), index.shape[1]):
        windows = planes[chunk].gather(1, index[chunk]).unflatten(1, pixels.shape[1:])
        value, place = windows.max(2, True)
        values.append(value)
        indices.append(index[chunk].view(windows.shape).gather(2, place))
    shape = (*x.shape[:-rank], *(axis.shape[1] for axis in axes))
    return joined(values, 0).view(shape), joined(indices, 0).view(shape)


def _operators(rank: int) -> None:
    @decomposes(f"max_pool{rank}d_with_indices", dtypes=REALS)
    def regular(
        x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> tuple[Tensor, Tensor]:
        settings = (per_dimension(e, rank) for e in (kernel, stride or kernel, padding, dilation))
        axes = []
        for size, count, step, margin, gap in zip(x.shape[-rank:], *settings, strict=True):
            starts = window_starts(size, gap * (count - 1) + 1, step, margin, ceil_mode)
            pixels = starts + torch.arange(count) * gap
            first = pixels.where(pixels >= 0, size).amin(1, True)
            require((first < size).all())
            axes.append(pixels.where((pixels >= 0) & (pixels < size), first)[None])
        return _largest_in_windows(x, axes)

    @decomposes(f"adaptive_max_pool{rank}d", dtypes=FLOATS)
    def adaptive(x: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
        axes = []
        for size, count in zip(x.shape[-rank:], counts, strict=True):
            starts, stops = adaptive_windows(size, count)
            axes.append((starts + torch.arange(int((stops - starts).max()))).minimum(stops - 1))
        return _largest_in_windows(x, [axis[None] for axis in axes])

    @decomposes(f"fractional_max_pool{rank}d", dtypes=FLOATS)
    def fractional(
        x: Tensor, kernel: list[int], counts: list[int], samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        batch = len(x) if x.dim() == rank + 2 else 1
        require(samples.shape == (batch, x.shape[-rank - 1], rank) and samples.dtype == x.dtype)
        # In two dimensions the width's sample comes first; in three, the depth's.
        by_axis = samples.reshape(-1, rank, 1, 1).unbind(1)[:: -1 if rank == 2 else 1]
        axes = []
        for size, span, count, sample in zip(x.shape[-rank:], kernel, counts, by_axis, strict=True):
            step = (torch.tensor(size - span, dtype=x.dtype) / max(count - 1, 1)).item()
            windows = torch.arange(count, device=x.device)[:, None]
            starts = ((windows + sample) * step).long() - (sample * step).long()
            starts = starts.masked_fill(windows == count - 1, size - span)
            axes.append(starts + torch.arange(span, device=x.device))
        return _largest_in_windows(x, axes)

    @decomposes(
        f"max_pool{rank}d_with_indices_backward",
        f"adaptive_max_pool{rank}d_backward",
        f"fractional_max_pool{rank}d_backward",
        dtypes=FLOATS,
    )
    @in_float32
    def backward(grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
        indices = settings[-1].flatten(-rank)
        planes = grad.new_zeros(x.shape).flatten(-rank)
        return planes.scatter_add(-1, indices, grad.flatten(-rank)).view(x.shape)

    @decomposes(f"max_unpool{rank}d", dtypes=FLOATS)
    def unpool(x: Tensor, indices: Tensor, sizes: list[int], *settings: Any) -> Tensor:
        planes = x.new_zeros(*x.shape[:-rank], math.prod(sizes))
        return planes.scatter(-1, indices.flatten(-rank), x.flatten(-rank)).unflatten(-1, sizes)


_operators(2)
_operators(3)
