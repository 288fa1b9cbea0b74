"""Fourier transforms as products with small DFT matrices, in O(n log n) for every length.

A signal is a pair of real tensors, since matrix units take no complex numbers.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from devicehub.decompositions.complex_numbers import parts
from devicehub.decompositions.machinery.common import COMPLEX, FULL_FLOATS, positions, require
from devicehub.decompositions.machinery.table import decomposes

Signal = tuple[Tensor, Tensor]

_LARGEST_MATRIX = 64


def _on_device(values: Tensor, like: Tensor) -> Signal:
    planes = torch.view_as_real(values).movedim(-1, 0).to(like.dtype).contiguous().to(like.device)
    return planes[0], planes[1]


def _roots(steps: Tensor, count: int) -> Tensor:
    return (steps.remainder(count).double() * (-1j * math.tau / count)).exp()


@functools.lru_cache(maxsize=16)
def _twiddles(rows: int, columns: int, count: int) -> Tensor:
    return _roots(torch.arange(rows).outer(torch.arange(columns)), count)


def _times(z: Signal, w: Signal) -> Signal:
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def _forward(z: Signal) -> Signal:
    """The unscaled transform of the last dimension."""
    count = z[0].shape[-1]
    if count <= _LARGEST_MATRIX:
        cos, sin = _on_device(_twiddles(count, count, count), z[0])
        return z[0] @ cos - z[1] @ sin, z[0] @ sin + z[1] @ cos
    radix = max(factor for factor in range(1, _LARGEST_MATRIX + 1) if count % factor == 0)
    if radix == 1:
        return _by_convolution(z)
    real, imaginary = (part.unflatten(-1, (radix, -1)).mT for part in z)
    twiddles = _on_device(_twiddles(count // radix, radix, count), real)
    real, imaginary = _times(_forward((real, imaginary)), twiddles)
    real, imaginary = _forward((real.mT, imaginary.mT))
    return real.mT.flatten(-2), imaginary.mT.flatten(-2)


def _inverse(z: Signal) -> Signal:
    return _forward(z[::-1])[::-1]


def _by_convolution(z: Signal) -> Signal:
    """Bluestein's algorithm, for lengths with no small factor."""
    count = z[0].shape[-1]
    longer = 1 << (2 * count - 1).bit_length()
    chirp = _roots(torch.arange(count).square(), 2 * count)
    kernel = torch.cat([chirp, chirp.new_zeros(longer - 2 * count + 1), chirp[1:].flip(0)]).conj()
    response, turns = _on_device(torch.fft.fft(kernel) / longer, z[0]), _on_device(chirp, z[0])
    real, imaginary = (torch.constant_pad_nd(p, (0, longer - count)) for p in _times(z, turns))
    real, imaginary = _inverse(_times(_forward((real, imaginary)), response))
    return _times((real[..., :count], imaginary[..., :count]), turns)


def _along(z: Signal, dim: int, forward: bool, normalization: int) -> Signal:
    """``normalization`` is the power of the length's square root to divide by."""
    require(z[0].numel() > 0)
    scale = z[0].shape[dim] ** (-normalization / 2)
    moved = z[0].movedim(dim, -1), z[1].movedim(dim, -1)
    real, imaginary = (_forward if forward else _inverse)(moved)
    return (real * scale).movedim(-1, dim), (imaginary * scale).movedim(-1, dim)


def _along_each(z: Signal, dims: list[int], forward: bool, normalization: int) -> Signal:
    for dim in dims:
        z = _along(z, dim, forward, normalization)
    return z


@decomposes("_fft_c2c", dtypes=COMPLEX)
def complex_to_complex(z: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    return torch.complex(*_along_each(parts(z), dims, forward, normalization))


@decomposes("_fft_r2c", dtypes=FULL_FLOATS)
def real_to_complex(x: Tensor, dims: list[int], normalization: int, one_sided: bool) -> Tensor:
    *others, last = dims
    kept = x.shape[last] // 2 + 1 if one_sided else x.shape[last]
    whole = _along((x, torch.zeros_like(x)), last, True, normalization)
    half = whole[0].narrow(last, 0, kept), whole[1].narrow(last, 0, kept)
    return torch.complex(*_along_each(half, others, True, normalization))


@decomposes("_fft_c2r", dtypes=COMPLEX)
def complex_to_real(z: Tensor, dims: list[int], normalization: int, count: int) -> Tensor:
    *others, last = dims
    half = z.narrow(last, 0, count // 2 + 1)
    real, imaginary = _along_each(parts(half), others, False, normalization)
    # The ends of a real signal's spectrum have no imaginary part, whatever is stored there.
    places = positions(imaginary, last)
    imaginary = imaginary.masked_fill((places == 0) | (places * 2 == count), 0)
    mirrored = [p.narrow(last, 1, (count - 1) // 2).flip(last) for p in (real, imaginary)]
    whole = torch.cat([real, mirrored[0]], last), torch.cat([imaginary, -mirrored[1]], last)
    return _along(whole, last, False, normalization)[0]
