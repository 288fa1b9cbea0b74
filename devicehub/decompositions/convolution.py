"""Convolution as a matrix product with the image's windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import (
    FLOATS,
    INEXACT,
    Gradients,
    all_but_channels,
    along,
    in_chunks,
    joined,
    only,
)
from devicehub.decompositions.machinery.table import decomposes, in_float32

_DTYPES = FLOATS | {torch.int64}


def per_dimension(values: Sequence[int], count: int) -> list[int]:
    return list(values) * (count if len(values) == 1 else 1)


def _first_positions(windows: Tensor, counts: Sequence[int]) -> Tensor:
    """A transposed convolution's output padding can make room for a window that it lacks."""
    for dim, count in enumerate(counts, -len(counts)):
        windows = windows.narrow(dim, 0, count)
    return windows


@dataclass
class Windows:
    """How a kernel slides over the trailing dimensions of an image."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def __post_init__(self) -> None:
        self.rank = len(self.kernel)
        self.stride, self.padding, self.dilation = (
            per_dimension(each, self.rank) for each in (self.stride, self.padding, self.dilation)
        )
        self.spans = [d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True)]

    def of(self, image: Tensor, outside: int = 0) -> Tensor:
        """Shaped [..., *kernel, *positions]."""
        if any(self.padding):
            margins = [margin for margin in reversed(self.padding) for _ in range(2)]
            image = torch.constant_pad_nd(image, margins, outside)
        first = image.dim() - self.rank
        for axis, (span, stride) in enumerate(zip(self.spans, self.stride, strict=True)):
            image = image.unfold(first + axis, span, stride)[..., :: self.dilation[axis]]
        return image.movedim(tuple(range(-self.rank, 0)), tuple(range(first, first + self.rank)))

    def fold(self, windows: Tensor, sizes: Sequence[int], counts: Sequence[int] = ()) -> Tensor:
        """Add up rows of flattened windows into images. ``counts`` limits the positions."""
        area = math.prod(sizes)
        # The padding goes to a spare pixel.
        pixels = self.of(torch.arange(area, device=windows.device).view(*sizes), area)
        index = _first_positions(pixels, counts).reshape(-1)
        images = windows.new_zeros(len(windows), area + 1).index_add_(1, index, windows)
        return images[:, :area].unflatten(1, sizes)


@decomposes("im2col")
def im2col(image: Tensor, kernel: list[int], dilation: Any, padding: Any, stride: Any) -> Tensor:
    return Windows(kernel, stride, padding, dilation).of(image).flatten(-2).flatten(-4, -2)


@decomposes("col2im", dtypes=INEXACT)
@in_float32
def col2im(
    columns: Tensor, sizes: list[int], kernel: list[int], dilation: Any, padding: Any, stride: Any
) -> Tensor:
    rows = columns.reshape(-1, math.prod(kernel) * columns.shape[-1])
    images = Windows(kernel, stride, padding, dilation).fold(rows, per_dimension(sizes, 2))
    return images.unflatten(0, (*columns.shape[:-2], -1))


class _Convolution:
    """The three products that relate an image, a weight and the image's features.

    A transposed convolution has the same three, with its input as the features.
    """

    def __init__(
        self, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int
    ) -> None:
        self.windows = Windows(weight.shape[2:], stride, padding, dilation)
        self.weight_shape, self.groups = weight.shape, groups
        self.matrices = weight.reshape(groups, len(weight) // groups, -1)

    def _batches(self, batch: int, counts: Sequence[int]) -> list[slice]:
        return in_chunks(batch, self.groups * self.matrices.shape[2] * math.prod(counts))

    def _columns(self, image: Tensor, counts: Sequence[int]) -> Tensor:
        windows = _first_positions(self.windows.of(image), counts)
        by_window = windows.movedim(0, 1 + self.windows.rank)
        return by_window.reshape(*self.matrices.shape[::2], len(image) * math.prod(counts))

    def _grouped(self, features: Tensor) -> Tensor:
        return features.transpose(0, 1).flatten(1).unflatten(0, (self.groups, -1))

    def features(self, image: Tensor, counts: Sequence[int]) -> Tensor:
        products = [
            self.matrices.bmm(self._columns(image[chunk], counts))
            for chunk in self._batches(len(image), counts)
        ]
        return joined(products, 2).view(self.weight_shape[0], len(image), *counts).transpose(0, 1)

    def image(self, features: Tensor, sizes: Sequence[int]) -> Tensor:
        counts, kernel = features.shape[2:], math.prod(self.windows.kernel)
        channels = self.groups * self.weight_shape[1]

        def of_batch(part: Tensor) -> Tensor:
            columns = self.matrices.mT.bmm(self._grouped(part))
            windows = columns.view(channels, kernel, len(part), math.prod(counts)).movedim(2, 0)
            images = self.windows.fold(windows.flatten(2).flatten(0, 1), sizes, counts)
            return images.unflatten(0, (len(part), channels))

        return joined([of_batch(features[c]) for c in self._batches(len(features), counts)], 0)

    def weight(self, image: Tensor, features: Tensor) -> Tensor:
        counts, total = features.shape[2:], torch.zeros_like(self.matrices)
        for chunk in self._batches(len(image), counts):
            total += self._grouped(features[chunk]).bmm(self._columns(image[chunk], counts).mT)
        return total.reshape(self.weight_shape)


@decomposes("convolution", dtypes=_DTYPES)
@in_float32
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    extra: list[int],
    groups: int,
) -> Tensor:
    products = _Convolution(weight, stride, padding, dilation, groups)
    windows, extra = products.windows, per_dimension(extra, x.dim() - 2)
    axes = list(
        zip(x.shape[2:], windows.spans, windows.stride, windows.padding, extra, strict=True)
    )
    if transposed:
        sizes = [(n - 1) * step + span - 2 * margin + more for n, span, step, margin, more in axes]
        result = products.image(x, sizes)
    else:
        counts = [(n + 2 * margin - span) // step + 1 for n, span, step, margin, _ in axes]
        result = products.features(x, counts)
    return result if bias is None else result + along(bias, 1, x.dim())


@decomposes("_convolution")
def convolution_with_backend_flags(*args: Any) -> Tensor:
    return torch.convolution(*args[:9])


@decomposes("convolution_backward", dtypes=_DTYPES)
@in_float32
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    extra: list[int],
    groups: int,
    wanted: list[bool],
) -> Gradients:
    products = _Convolution(weight, stride, padding, dilation, groups)
    to_input = products.features if transposed else products.image
    return only(
        wanted,
        lambda: to_input(grad, x.shape[2:]),
        lambda: products.weight(grad, x) if transposed else products.weight(x, grad),
        lambda: grad.sum(all_but_channels(grad)),
    )
