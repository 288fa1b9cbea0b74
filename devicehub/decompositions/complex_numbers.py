"""Complex operators in terms of real and imaginary parts."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import COMPLEX, FULL_FLOATS, dims_of, require
from devicehub.decompositions.machinery.table import decomposes, pointwise


def parts(z: Tensor) -> tuple[Tensor, Tensor]:
    real, imaginary = torch.view_as_real(z.resolve_conj().resolve_neg()).unbind(-1)
    return real, imaginary


@decomposes("complex", dtypes=FULL_FLOATS)
def from_parts(real: Tensor, imaginary: Tensor) -> Tensor:
    require(real.dtype == imaginary.dtype)
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


@decomposes("_conj_physical", dtypes=COMPLEX)
def conjugate(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return torch.complex(real, -imaginary)


@decomposes("conj_physical.out", dtypes=COMPLEX)
def conjugate_into(z: Tensor, *, out: Tensor) -> Tensor:
    require(out.dtype == z.dtype and out.shape == z.shape)
    return out.copy_(conjugate(z))


@decomposes("conj_physical_", dtypes=COMPLEX)
def conjugate_in_place(z: Tensor) -> Tensor:
    return z.copy_(conjugate(z))


@decomposes("neg", dtypes=COMPLEX)
def neg(z: Tensor) -> Tensor:
    return torch.complex(*(part * -1 for part in parts(z)))


@decomposes("abs", dtypes=COMPLEX)
def length(z: Tensor) -> Tensor:
    return torch.hypot(*parts(z))


@decomposes("angle", dtypes=COMPLEX)
def angle(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return imaginary.atan2(real)


@pointwise("angle", to_float=True)
def angle_of_real(x: Tensor) -> Tensor:
    return x.clamp(-1, 0).floor().abs() * math.pi


@decomposes("sgn", dtypes=COMPLEX)
def direction(z: Tensor) -> Tensor:
    size = z.abs()
    return torch.complex(*((part / size).masked_fill(size == 0, 0) for part in parts(z)))


@pointwise("eq.Tensor", dtypes=COMPLEX)
def eq(z: Tensor, w: Tensor) -> Tensor:
    (a, b), (c, d) = parts(z), parts(w)
    return (a == c) & (b == d)


@pointwise("add.Tensor", dtypes=COMPLEX)
def add(z: Tensor, w: Tensor, *, alpha: Any) -> Tensor:
    (a, b), (c, d) = parts(z), parts(w if alpha == 1 else w * alpha)
    return torch.complex(a + c, b + d)


@pointwise("mul.Tensor", dtypes=COMPLEX)
def mul(z: Tensor, w: Tensor) -> Tensor:
    (a, b), (c, d) = parts(z), parts(w)
    return torch.complex(torch.add(a * c, b * d, alpha=-1), a * d + b * c)


@pointwise("div.Tensor", dtypes=COMPLEX)
def div(z: Tensor, w: Tensor) -> Tensor:
    (a, b), (c, d) = parts(z), parts(w)
    # Scaled first, so that the divisor's square neither overflows nor vanishes.
    scale = torch.maximum(c.abs(), d.abs())
    regular = (scale != 0) & (scale != math.inf)
    c, d = (c / scale).where(regular, 1.0), (d / scale).where(regular, 0.0)
    norm = (c * c + d * d) * scale
    return torch.complex((a * c + b * d) / norm, (b * c - a * d) / norm)


@decomposes("exp", dtypes=COMPLEX)
def exp(z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    size = real.exp()
    return torch.complex(
        size * imaginary.cos(), imaginary.where(imaginary == 0, size * imaginary.sin())
    )


@decomposes("log", dtypes=COMPLEX)
def log(z: Tensor) -> Tensor:
    return torch.complex(z.abs().log(), z.angle())


@decomposes("scatter_add", dtypes=COMPLEX)
def scatter_add(z: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    pairs = zip(parts(z), parts(source), strict=True)
    return torch.complex(*(part.scatter_add(dim, index, added) for part, added in pairs))


@decomposes("sum.dim_IntList", dtypes=COMPLEX)
def total(z: Tensor, dims: list[int] | None, keepdim: bool, *, dtype: torch.dtype | None) -> Tensor:
    require(dtype is None or dtype in COMPLEX)
    dims = dims_of(z, dims)
    return torch.complex(*(part.sum(dims, keepdim) for part in parts(z.to(dtype or z.dtype))))
