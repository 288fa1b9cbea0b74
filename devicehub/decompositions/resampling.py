"""Padding, interpolation and average pooling: weighted sums along one axis after another.

Which pixels each result reads depends only on sizes, so it is worked out on the host.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from devicehub.decompositions.convolution import per_dimension
from devicehub.decompositions.machinery.common import (
    FLOATS,
    HALVES,
    INEXACT,
    NUMBERS,
    aten,
    require,
    resized,
)
from devicehub.decompositions.machinery.table import decomposes, in_float32


class Taps(NamedTuple):
    """For each result along an axis, the pixels that it reads and their weights.

    Without weights it copies one pixel. The pixel after the last one reads as zero.
    """

    pixels: Tensor
    weights: Tensor | None = None

    def _weights_for(self, x: Tensor, dim: int) -> Tensor:
        assert self.weights is not None
        return self.weights.to(x.dtype).to(x.device)[(..., *[None] * (-1 - dim))]

    def read(self, x: Tensor, dim: int) -> Tensor:
        if self.pixels.max() == x.shape[dim]:
            x = torch.constant_pad_nd(x, [0, 0] * (-1 - dim) + [0, 1])
        taken = x.index_select(dim, self.pixels.reshape(-1).to(x.device))
        if self.weights is None:
            return taken
        return (taken.unflatten(dim, self.pixels.shape) * self._weights_for(x, dim)).sum(dim)

    def spread(self, grad: Tensor, dim: int, size: int) -> Tensor:
        """The transpose of ``read``."""
        if self.weights is not None:
            shares = grad.unsqueeze(dim) * self._weights_for(grad, dim)
            grad = shares.flatten(dim - 1, dim)
        total = grad.new_zeros(resized(grad.shape, dim, size + 1))
        total.index_add_(dim, self.pixels.reshape(-1).to(grad.device), grad)
        return total.narrow(dim, 0, size)


def _read(x: Tensor, axes: Sequence[Taps]) -> Tensor:
    for dim, taps in enumerate(axes, -len(axes)):
        x = taps.read(x, dim)
    return x


@in_float32
def _spread(grad: Tensor, axes: Sequence[Taps], shape: Sequence[int]) -> Tensor:
    for dim, taps in enumerate(axes, -len(axes)):
        grad = taps.spread(grad, dim, shape[dim])
    return grad


_weigh = in_float32(_read)


def _padding(mode: str, rank: int) -> None:
    def axes(x: Tensor, padding: list[int]) -> list[Taps]:
        require(len(padding) == 2 * rank and x.dim() - rank in (1, 2))
        pad_line = getattr(aten, f"{mode}_pad1d")
        return [
            Taps(pad_line(torch.arange(x.shape[-1 - i])[None], padding[2 * i : 2 * i + 2])[0])
            for i in reversed(range(rank))
        ]

    @decomposes(f"{mode}_pad{rank}d", dtypes=NUMBERS)
    def forward(x: Tensor, padding: list[int]) -> Tensor:
        return _read(x, axes(x, padding))

    @decomposes(f"{mode}_pad{rank}d_backward", dtypes=INEXACT)
    def backward(grad: Tensor, x: Tensor, padding: list[int]) -> Tensor:
        return _spread(grad, axes(x, padding), x.shape)


def _sources(size: int, count: int, dtype: torch.dtype, corners: bool, scale: Any) -> Tensor:
    """Where each result lies among the input's pixels."""
    results = torch.arange(count, dtype=dtype)
    if corners:
        return results * (results.new_tensor(size - 1) / max(count - 1, 1))
    ratio = results.new_tensor(1 / scale) if scale else results.new_tensor(size) / count
    return (results + 0.5) * ratio - 0.5


def _nearest(line: Callable[..., Tensor], size: int, count: int, dtype: Any, scale: Any) -> Taps:
    require(size <= 2**24)
    return Taps(line(torch.arange(size, dtype=dtype)[None, None], [count], scale)[0, 0].long())


def _linear(size: int, count: int, dtype: torch.dtype, corners: bool, scale: Any) -> Taps:
    if size == count:
        return Taps(torch.arange(size))
    sources = _sources(size, count, dtype, corners, scale).clamp_min(0)
    below = sources.floor().clamp_max(size - 1)
    share = (sources - below).clamp_max(1)
    pixels = (below.long()[:, None] + torch.arange(2)).clamp_max(size - 1)
    return Taps(pixels, torch.stack([1 - share, share], 1))


def _cubic(size: int, count: int, dtype: torch.dtype, corners: bool, scale: Any) -> Taps:
    sources = _sources(size, count, dtype, corners, scale)[:, None]
    pixels = sources.floor() + torch.arange(-1, 3)
    gap, sharpness = (sources - pixels).abs().double(), -0.75
    near = ((sharpness + 2) * gap - (sharpness + 3)) * gap * gap + 1
    far = (((gap - 5) * gap + 8) * gap - 4) * sharpness
    return Taps(pixels.long().clamp(0, size - 1), torch.where(gap <= 1, near, far))


def _interpolation(name: str, taps: Callable[..., Taps]) -> None:
    def axes(x: Tensor, shape: Sequence[int], counts: list[int], options: Any) -> list[Taps]:
        rank, dtype = len(counts), torch.promote_types(x.dtype, torch.float32)
        sizes, flags, scales = shape[-rank:], options[:-rank], options[-rank:]
        return [
            taps(size, count, dtype, *flags, scale)
            for size, count, scale in zip(sizes, counts, scales, strict=True)
        ]

    @decomposes(name, dtypes=FLOATS | ({torch.uint8} if "nearest" in name else set()))
    def forward(x: Tensor, counts: list[int], *options: Any) -> Tensor:
        return _weigh(x, axes(x, x.shape, counts, options))

    @decomposes(f"{name}_backward", dtypes=FLOATS)
    def backward(grad: Tensor, counts: list[int], shape: list[int], *options: Any) -> Tensor:
        return _spread(grad, axes(grad, shape, counts, options), shape)


def adaptive_windows(size: int, count: int) -> tuple[Tensor, Tensor]:
    """The first pixel of each window, and the one after its last."""
    results = torch.arange(count)[:, None]
    return results * size // count, ((results + 1) * size + count - 1) // count


def window_starts(size: int, span: int, stride: int, padding: int, ceil_mode: bool) -> Tensor:
    count = (size + 2 * padding - span + (stride - 1) * ceil_mode) // stride + 1
    starts = torch.arange(count)[:, None] * stride - padding
    return starts[:-1] if ceil_mode and starts[-1] >= size else starts


def _sums(starts: Tensor, stops: Tensor, size: int, divisors: Tensor) -> Taps:
    pixels = starts + torch.arange(int((stops - starts).max()))
    inside = (pixels >= 0) & (pixels < stops.clamp_max(size))
    return Taps(pixels.where(inside, size), inside / divisors.double())


def _average_pooling(rank: int) -> None:
    def axes(x: Tensor, kernel: Any, stride: Any, padding: Any, *flags: Any) -> list[Taps]:
        require(rank == 2 or x.dtype not in HALVES)
        ceil_mode, counts_padding, divisor = flags
        settings = (per_dimension(each, rank) for each in (kernel, stride or kernel, padding))
        result: list[Taps] = []
        for size, span, step, margin in zip(x.shape[-rank:], *settings, strict=True):
            starts = window_starts(size, span, step, margin, ceil_mode)
            stops = (starts + span).clamp_max(size + margin)
            divisors = stops - starts if counts_padding else stops.clamp_max(size) - starts.relu()
            if divisor:
                divisors = torch.tensor(1 if result else divisor)
            result.append(_sums(starts, stops, size, divisors))
        return result

    def adaptive_axes(x: Tensor, counts: Sequence[int]) -> list[Taps]:
        windows = zip(x.shape[-rank:], counts[-rank:], strict=True)
        bounds = [(*adaptive_windows(size, count), size) for size, count in windows]
        return [_sums(starts, stops, size, stops - starts) for starts, stops, size in bounds]

    register = functools.partial(decomposes, dtypes=FLOATS)
    register(f"avg_pool{rank}d")(lambda x, *options: _weigh(x, axes(x, *options)))
    register(f"avg_pool{rank}d_backward")(
        lambda grad, x, *options: _spread(grad, axes(x, *options), x.shape)
    )
    register(f"_adaptive_avg_pool{rank}d")(lambda x, counts: _weigh(x, adaptive_axes(x, counts)))
    register(f"_adaptive_avg_pool{rank}d_backward")(
        lambda grad, x: _spread(grad, adaptive_axes(x, grad.shape), x.shape)
    )


for _rank, _linear_name in enumerate(("linear", "bilinear", "trilinear"), 1):
    _padding("reflection", _rank)
    _padding("replication", _rank)
    _interpolation(f"upsample_{_linear_name}{_rank}d", _linear)
    for _name in ("upsample_nearest", "_upsample_nearest_exact"):
        _line = getattr(aten, f"{_name}1d")
        _interpolation(f"{_name}{_rank}d", functools.partial(_nearest, _line))
_interpolation("upsample_bicubic2d", _cubic)
_average_pooling(2)
_average_pooling(3)
