"""Fourier transforms as products with small DFT matrices, in O(n log n) for every length.

Matrix units take no complex numbers, so a product sees each as two real ones, side by side.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import COMPLEX, FULL_FLOATS, require
from devicehub.decompositions.machinery.table import decomposes

_LARGEST_MATRIX = 64
#: The sign of the exponent.
_FORWARD, _INVERSE = -1, 1


def _pairs(z: Tensor) -> Tensor:
    return torch.view_as_real(z.resolve_conj().resolve_neg())


def _on_device(values: Tensor, like: Tensor) -> Tensor:
    dtype = like.dtype.to_complex() if values.is_complex() else like.dtype.to_real()
    return values.to(dtype).contiguous().to(like.device)


def _roots(steps: Tensor, count: int, sign: int) -> Tensor:
    return (steps.remainder(count).double() * (sign * 1j * math.tau / count)).exp()


@functools.lru_cache(maxsize=16)
def _twiddles(rows: int, columns: int, count: int, sign: int) -> Tensor:
    return _roots(torch.arange(rows).outer(torch.arange(columns)), count, sign)


@functools.lru_cache(maxsize=16)
def _matrix(count: int, sign: int) -> Tensor:
    """Each input has a row for its real part, and one for its imaginary part."""
    roots = _twiddles(count, count, count, sign)
    return torch.view_as_real(torch.stack([roots, roots * 1j], 1)).view(2 * count, 2 * count)


def _by_matrix(z: Tensor, sign: int, scale: float) -> Tensor:
    matrix, rows = _matrix(z.shape[-1], sign) * scale, z.contiguous()
    rows, matrix = (_pairs(rows).flatten(-2), matrix) if z.is_complex() else (rows, matrix[::2])
    return torch.view_as_complex((rows @ _on_device(matrix, z)).unflatten(-1, (-1, 2)))


def _radix(count: int) -> int:
    """A factor, or 1. Factors of like size make for the least work in the fewest stages."""
    stages = math.ceil(math.log(count, _LARGEST_MATRIX) - 1e-9)
    factors = [each for each in range(2, _LARGEST_MATRIX + 1) if count % each == 0]
    enough = [each for each in factors if each**stages >= count]
    return min(enough, default=max(factors, default=1))


def _transform(z: Tensor, sign: int, scale: float = 1) -> Tensor:
    """Of the last dimension, which may be real."""
    count = z.shape[-1]
    if count <= _LARGEST_MATRIX:
        return _by_matrix(z, sign, scale)
    if (radix := _radix(count)) == 1:
        return _by_convolution(z, sign, scale)
    columns = _by_matrix(z.unflatten(-1, (radix, -1)).mT, sign, scale)
    turned = columns * _on_device(_twiddles(count // radix, radix, count, sign), z)
    return _transform(turned.mT, sign).mT.flatten(-2)


def _by_convolution(z: Tensor, sign: int, scale: float) -> Tensor:
    """Bluestein's algorithm, for lengths with no small factor."""
    count = z.shape[-1]
    longer = 1 << (2 * count - 1).bit_length()
    chirp = _roots(torch.arange(count).square(), 2 * count, sign)
    kernel = torch.cat([chirp, chirp.new_zeros(longer - 2 * count + 1), chirp[1:].flip(0)]).conj()
    response, turns = _on_device(torch.fft.fft(kernel), z), _on_device(chirp, z)
    padded = torch.constant_pad_nd(_pairs(z * turns), (0, 0, 0, longer - count))
    spectrum = _transform(torch.view_as_complex(padded.contiguous()), _FORWARD) * response
    return _transform(spectrum, _INVERSE, scale / longer)[..., :count] * turns


def _along(z: Tensor, dims: list[int], sign: int, normalization: int, scale: float = 1) -> Tensor:
    """``normalization`` is the power of the length's square root to divide by."""
    for dim in dims:
        require(z.numel() > 0)
        divided = scale * z.shape[dim] ** (-normalization / 2)
        lines = z.movedim(dim, -1)
        # Each stage adds a dimension, of which a device may allow only a few.
        rows = lines.flatten(0, -2) if lines.dim() > 3 else lines
        z = _transform(rows, sign, divided).view(lines.shape).movedim(-1, dim)
    return z


@decomposes("_fft_c2c", dtypes=COMPLEX)
def complex_to_complex(z: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    return _along(z, dims, _FORWARD if forward else _INVERSE, normalization)


@decomposes("_fft_r2c", dtypes=FULL_FLOATS)
def real_to_complex(x: Tensor, dims: list[int], normalization: int, one_sided: bool) -> Tensor:
    *others, last = dims
    kept = x.shape[last] // 2 + 1 if one_sided else x.shape[last]
    half = _along(x, [last], _FORWARD, normalization).narrow(last, 0, kept)
    return _along(half, others, _FORWARD, normalization)


@decomposes("_fft_c2r", dtypes=COMPLEX)
def complex_to_real(z: Tensor, dims: list[int], normalization: int, count: int) -> Tensor:
    """The half of the spectrum that is not given adds as much again to the real part."""
    *others, last = dims
    half = _along(z.narrow(last, 0, count // 2 + 1), others, _INVERSE, normalization)
    lines = half.movedim(last, -1)
    pairs = _pairs(lines.reshape(-1, lines.shape[-1]))
    whole = pairs.new_zeros(len(pairs), count, 2)
    whole[:, : pairs.shape[1]].copy_(pairs)
    # The ends count only once, and have no imaginary part, whatever is stored there.
    ends = whole[:, :1] if count % 2 else whole[:, :: count // 2]
    ends[..., 0].mul_(0.5)
    ends[..., 1].zero_()
    signal = _along(torch.view_as_complex(whole), [1], _INVERSE, normalization, 2).real
    return signal.view(*lines.shape[:-1], count).movedim(-1, last)
