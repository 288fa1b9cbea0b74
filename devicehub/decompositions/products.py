"""Matrix products and distances."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.complex_numbers import parts
from devicehub.decompositions.machinery.common import (
    FLOATS,
    FULL_FLOATS,
    NUMBERS,
    in_chunks,
    joined,
    require,
    wide,
)
from devicehub.decompositions.machinery.table import common_dtype, decomposes, in_float32


def _by_summing(left: Tensor, right: Tensor) -> Tensor:
    """The partial sums take an eighth of the workspace, so that they can stay in a cache."""
    first, *others = in_chunks(left.shape[2], 8 * math.prod(left.shape[:2]) * right.shape[2])
    sums = left[:, :, first, None] * right[:, None, first]
    for terms in others:
        factors = left[:, :, terms, None]
        sums[:, :, : factors.shape[2]].addcmul_(factors, right[:, None, terms])
    return sums.sum(2, dtype=sums.dtype)


@decomposes("bmm", dtypes=NUMBERS)
def bmm(left: Tensor, right: Tensor) -> Tensor:
    """For the dtypes that matrix units lack. Any other is better off on the CPU."""
    if left.is_complex():
        (a, b), (c, d) = parts(left), parts(right)
        multiply = _by_summing if a.dtype == torch.float64 else torch.bmm
        return torch.complex(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))
    require(left.dtype == torch.float64 or not left.is_floating_point() or left.numel() == 0)
    return _by_summing(left, right)


@decomposes("mm")
def mm(left: Tensor, right: Tensor) -> Tensor:
    return left[None].bmm(right[None])[0]


def _plus(product: Tensor, x: Tensor, beta: Any, alpha: Any) -> Tensor:
    """With a ``beta`` of 0, not even a NaN in ``x`` counts."""
    if not (product.is_floating_point() or product.is_complex()):
        beta, alpha = int(beta), int(alpha)
    scaled = product if alpha == 1 else product * alpha
    return scaled if beta == 0 else torch.add(scaled, x, alpha=beta)


@decomposes("addmm")
@in_float32
def addmm(x: Tensor, left: Tensor, right: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    x.expand(len(left), right.shape[1])
    return _plus(left.mm(right), x, beta, alpha)


@decomposes("_addmm_activation")
def addmm_activation(*operands: Tensor, beta: Any, alpha: Any, use_gelu: bool) -> Tensor:
    x, left, right = operands
    result = torch.addmm(x, left, right, beta=beta, alpha=alpha)
    return torch.nn.functional.gelu(result) if use_gelu else result.relu()


@decomposes("baddbmm")
@in_float32
def baddbmm(x: Tensor, left: Tensor, right: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    return _plus(left.bmm(right), x, beta, alpha)


@decomposes("addbmm")
def addbmm(x: Tensor, left: Tensor, right: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    return x.addmm(left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes("addmv")
@in_float32
def addmv(x: Tensor, matrix: Tensor, vector: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    return _plus(matrix.mm(vector[:, None])[:, 0], x, beta, alpha)


@decomposes("addr")
def addr(x: Tensor, left: Tensor, right: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    """torch's own would scale each operand in that operand's dtype."""
    dtype = common_dtype((x, left, right))
    require(dtype in FLOATS and left.dim() == right.dim() == 1)
    require(all(type(each) in (int, float) for each in (beta, alpha)))
    x, left, right = (wide(each.to(dtype)) for each in (x, left, right))
    return _plus(left.outer(right), x.expand(len(left), len(right)), beta, alpha).to(dtype)


@decomposes("dot")
@in_float32
def dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dtype=left.dtype)


@decomposes("vdot")
def vdot(left: Tensor, right: Tensor) -> Tensor:
    return dot(left.conj(), right)


@decomposes("_int_mm", dtypes={torch.int8})
def int_mm(left: Tensor, right: Tensor) -> Tensor:
    require(right.dtype == torch.int8)
    return left.int().mm(right.int())


@decomposes("linalg_cross", dtypes=NUMBERS)
@in_float32
def cross(left: Tensor, right: Tensor, *, dim: int) -> Tensor:
    require(left.dtype == right.dtype)
    return (left * right.roll(-1, dim) - left.roll(-1, dim) * right).roll(-1, dim)


def _row_chunks(rows: Tensor, others: Tensor) -> list[slice]:
    """Chunks of rows whose differences from all the others fit the workspace."""
    batch = torch.broadcast_tensors(rows[..., :0, :0], others[..., :0, :0])[0].shape[:-2]
    return in_chunks(rows.shape[-2], math.prod(batch) * math.prod(others.shape[-2:]))


@decomposes("_cdist_forward", dtypes=FULL_FLOATS)
def cdist(rows: Tensor, others: Tensor, order: float, compute_mode: int | None) -> Tensor:
    require(rows.dim() >= 2 and others.dim() >= 2 and rows.shape[-1] == others.shape[-1])
    require(rows.dtype == others.dtype and order >= 0)

    def for_rows(chunk: slice) -> Tensor:
        difference = rows[..., chunk, None, :] - others[..., None, :, :]
        if order == 0 or rows.shape[-1] == 0:
            return difference.abs().ceil().clamp_max(1).sum(-1)
        if order == math.inf:  # here the CPU passes over NaN
            difference = difference.masked_fill(difference.isnan(), 0)
        return torch.linalg.vector_norm(difference, order, -1)

    return joined([for_rows(chunk) for chunk in _row_chunks(rows, others)], -2)


@decomposes("_cdist_backward", dtypes=FLOATS)
@in_float32
def cdist_backward(
    grad: Tensor, rows: Tensor, others: Tensor, order: float, distances: Tensor
) -> Tensor:
    def for_rows(chunk: slice) -> Tensor:
        difference = rows[..., chunk, None, :] - others[..., None, :, :]
        if order == 2:
            apart = distances[..., chunk, :]
            weights = (grad[..., chunk, :] / apart).masked_fill(apart == 0, 0)
            return (weights[..., None, :] @ difference)[..., 0, :]
        size = difference.abs()
        if order == math.inf:
            # Not the saved distances, which half precision has rounded.
            slope = difference.sign() * (size == size.amax(-1, True))
        else:
            slope = difference.sign() * (size / distances[..., chunk, :, None]).pow(order - 1)
        slope = slope.masked_fill((difference == 0) | (order == 0), 0)
        return (slope * grad[..., chunk, :, None]).sum(-2)

    return joined([for_rows(chunk) for chunk in _row_chunks(rows, others)], -2)


def _pairs(rows: Tensor) -> tuple[Tensor, ...]:
    return torch.triu_indices(len(rows), len(rows), 1, device=rows.device).unbind()


@decomposes("_pdist_forward", dtypes=FULL_FLOATS)
def pdist(rows: Tensor, order: float) -> Tensor:
    return cdist(rows, rows, order, None)[_pairs(rows)]


@decomposes("_pdist_backward", dtypes=FULL_FLOATS)
def pdist_backward(grad: Tensor, rows: Tensor, order: float, distances: Tensor) -> Tensor:
    pairs, square = _pairs(rows), rows.new_zeros(len(rows), len(rows))
    grad, distances = (square.index_put(pairs, each) for each in (grad, distances))
    return cdist_backward(grad + grad.T, rows, rows, order, distances + distances.T)
