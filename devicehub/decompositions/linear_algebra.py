"""Factorizations and solvers for small matrices, a column of the whole batch at a time."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from devicehub.decompositions.machinery.common import COMPLEX, FULL_FLOATS, positions, require
from devicehub.decompositions.machinery.table import decomposes

_DTYPES = FULL_FLOATS | COMPLEX
#: Each column costs several launches, so larger matrices are better off with LAPACK on the CPU.
_MOST_COLUMNS = 128


def _columns(count: int) -> range:
    require(count <= _MOST_COLUMNS)
    return range(count)


def _require_square(matrix: Tensor) -> None:
    require(matrix.dim() >= 2 and matrix.shape[-1] == matrix.shape[-2])


def _identity(like: Tensor) -> Tensor:
    return (positions(like, -1) == positions(like, -2)).to(like.dtype).expand_as(like)


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(0, -2, -1)


def _batched(matrix: Tensor, other: Tensor) -> Tensor:
    """A copy of ``matrix`` with the batch dimensions of both."""
    batch = torch.broadcast_tensors(matrix[..., :0, :0], other[..., :0, :0])[0].shape[:-2]
    return matrix.new_empty(batch + matrix.shape[-2:]).copy_(matrix)


def _take_away(matrix: Tensor, column: Tensor, row: Tensor) -> None:
    if matrix.dtype == torch.float32:
        matrix.addcmul_(column, row, value=-1)
    else:
        matrix.sub_(column * row)


def _first_failure(failed: Tensor) -> Tensor:
    """LAPACK's ``info``: the first column that failed, counting from 1, or 0."""
    if failed.shape[-1] == 0:
        return failed.sum(-1).int()
    return ((failed.long().argmax(-1) + 1) * failed.any(-1)).int()


@decomposes("linalg_solve_triangular", dtypes=_DTYPES)
def solve_triangular(
    matrix: Tensor, given: Tensor, *, upper: bool, left: bool, unitriangular: bool
) -> Tensor:
    if not left:
        options = {"upper": not upper, "left": True, "unitriangular": unitriangular}
        return solve_triangular(matrix.mT, given.mT, **options).mT
    result, rows = _batched(given, matrix), _columns(matrix.shape[-1])
    for row in reversed(rows) if upper else rows:
        here, rest = slice(row, row + 1), slice(0, row) if upper else slice(row + 1, None)
        if not unitriangular:
            result[..., here, :].div_(matrix[..., here, here])
        _take_away(result[..., rest, :], matrix[..., rest, here], result[..., here, :])
    return result


@decomposes("triangular_solve", dtypes=_DTYPES)
def triangular_solve(
    given: Tensor, matrix: Tensor, upper: bool, transpose: bool, unit: bool
) -> tuple[Tensor, Tensor]:
    used = matrix.mT if transpose else matrix
    result = torch.linalg.solve_triangular(
        used, given, upper=upper != transpose, unitriangular=unit
    )
    return result, _batched(matrix, given)


@decomposes("linalg_cholesky_ex", dtypes=_DTYPES)
def cholesky(matrix: Tensor, *, upper: bool, check_errors: bool) -> tuple[Tensor, Tensor]:
    work = (matrix.mH if upper else matrix).clone()
    for column in _columns(work.shape[-1]):
        here, rest = slice(column, column + 1), slice(column + 1, None)
        below = work[..., rest, here].div_(work[..., here, here].real.sqrt())
        _take_away(work[..., rest, rest], below, below.mH)
    _diagonal(work).copy_(_diagonal(work).real.sqrt())
    info = _first_failure(~(_diagonal(work).real > 0))
    require(not check_errors or not info.any())
    return work.tril().mH if upper else work.tril(), info


@decomposes("cholesky", dtypes=_DTYPES)
def checked_cholesky(matrix: Tensor, upper: bool) -> Tensor:
    _require_square(matrix)
    return cholesky(matrix, upper=upper, check_errors=True)[0].mT.contiguous().mT


@decomposes("_cholesky_solve_helper", dtypes=_DTYPES)
def cholesky_solve(given: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mH if upper else factor
    halfway = torch.linalg.solve_triangular(lower, given, upper=False)
    return torch.linalg.solve_triangular(lower.mH, halfway, upper=True)


@decomposes("cholesky_inverse", dtypes=_DTYPES)
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    _require_square(factor)
    require(_diagonal(factor).all())
    return cholesky_solve(_identity(factor), factor, upper)


def _swap_first_row(matrix: Tensor, others: Tensor) -> None:
    index = others[..., None, None].expand(*matrix.shape[:-2], 1, matrix.shape[-1])
    own, theirs = matrix[..., :1, :].clone(), matrix.gather(-2, index)
    matrix.scatter_(-2, index, own)[..., :1, :].copy_(theirs)


@decomposes("linalg_lu_factor_ex", dtypes=_DTYPES)
def lu_factor(matrix: Tensor, *, pivot: bool, check_errors: bool) -> tuple[Tensor, Tensor, Tensor]:
    require(pivot)
    work = matrix.clone(memory_format=torch.contiguous_format)
    distances = work.new_empty((*work.shape[:-2], min(work.shape[-2:])), dtype=torch.int64)
    for column in _columns(distances.shape[-1]):
        here, rest = slice(column, column + 1), slice(column + 1, None)
        entries = work[..., column:, column]
        sizes = entries.real.abs() + entries.imag.abs() if work.is_complex() else entries.abs()
        _swap_first_row(work[..., column:, :], torch.argmax(sizes, -1, out=distances[..., column]))
        divisor = work[..., here, here]
        below = work[..., rest, here].div_(divisor + (divisor == 0))
        _take_away(work[..., rest, rest], below, work[..., here, rest])
    info = _first_failure(_diagonal(work) == 0)
    require(not check_errors or not info.any())
    return work, (distances + positions(distances, -1) + 1).int(), info


def _row_order(factors: Tensor, pivots: Tensor) -> Tensor:
    """Which row of the matrix each row of its factors stands for, as a column.

    Each swap is a permutation, and neighbours are composed in pairs until one is left.
    """
    require(pivots.shape[-1] <= _MOST_COLUMNS)
    rows = torch.arange(factors.shape[-2], device=factors.device)
    if not pivots.numel():
        return rows[:, None].expand(*factors.shape[:-1], 1)
    own, other = rows[: pivots.shape[-1], None], pivots[..., None].long() - 1
    # The gather raises for a pivot that is out of range.
    other = rows.expand(*other.shape[:-1], -1).gather(-1, other)
    orders = torch.where(rows == own, other, torch.where(rows == other, own, rows))
    while (count := orders.shape[-2]) > 1:
        pairs = orders[..., : count - 1 : 2, :].gather(-1, orders[..., 1::2, :])
        orders = torch.cat([pairs, orders[..., -1:, :]], -2) if count % 2 else pairs
    return orders.mT


@decomposes("lu_unpack", dtypes=_DTYPES)
def lu_unpack(
    factors: Tensor, pivots: Tensor, wants_factors: bool, wants_pivots: bool
) -> tuple[Tensor, Tensor, Tensor]:
    permutation = lower = upper = factors.new_empty(0)
    rank = min(factors.shape[-2:])
    if wants_pivots:
        require(pivots.shape == (*factors.shape[:-2], rank))
        permutation = positions(factors, -2) == _row_order(factors, pivots).mT
    if wants_factors:
        lower = factors[..., :rank].tril(-1) + _identity(factors[..., :rank])
        upper = factors[..., :rank, :].triu()
    return permutation, lower, upper


@decomposes("linalg_lu", dtypes=_DTYPES)
def lu(matrix: Tensor, *, pivot: bool) -> tuple[Tensor, Tensor, Tensor]:
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrix, pivot=pivot)
    return lu_unpack(factors, pivots, True, True)


@decomposes("linalg_lu_solve", dtypes=_DTYPES)
def lu_solve(
    factors: Tensor, pivots: Tensor, given: Tensor, *, left: bool, adjoint: bool
) -> Tensor:
    if not left:
        return lu_solve(factors, pivots, given.mH, left=True, adjoint=not adjoint).mH
    solve, given = torch.linalg.solve_triangular, _batched(given, factors)
    order = _row_order(factors, pivots).expand_as(given)
    if adjoint:
        halfway = solve(factors.mH, given, upper=False)
        return given.scatter(-2, order, solve(factors.mH, halfway, upper=True, unitriangular=True))
    halfway = solve(factors, given.gather(-2, order), upper=False, unitriangular=True)
    return solve(factors, halfway, upper=True)


@functools.cache
def _solve_factors_transposes() -> bool:
    """Older releases of torch do, and their derivative counts on it."""
    matrix = torch.tensor([[1.0, 1.0], [0.0, 1.0]], dtype=torch.float32, device="cpu")
    return bool(torch.ops.aten._linalg_solve_ex(matrix, matrix)[1][1, 0])


@decomposes("_linalg_solve_ex", dtypes=_DTYPES)
def solve(matrix: Tensor, given: Tensor, *, left: bool, check_errors: bool) -> tuple[Tensor, ...]:
    transposed = _solve_factors_transposes() and _is_transposed(matrix)
    factors, pivots, info = torch.linalg.lu_factor_ex(
        matrix.mT if transposed else matrix, check_errors=check_errors
    )
    vectors = given.dim() == 1 or given.shape == matrix.shape[:-1]
    result = torch.linalg.lu_solve(
        factors, pivots, given[..., None] if vectors else given, left=left, adjoint=transposed
    )
    return result[..., 0] if vectors else result, factors, pivots, info


@decomposes("linalg_inv_ex", dtypes=_DTYPES)
def inverse(matrix: Tensor, *, check_errors: bool) -> tuple[Tensor, Tensor]:
    factors, pivots, info = torch.linalg.lu_factor_ex(matrix, check_errors=check_errors)
    return torch.linalg.lu_solve(factors, pivots, _identity(matrix)), info


def _determinant_factors(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Numbers whose product is the determinant, and the factorization for the backward pass."""
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrix.mT if _is_transposed(matrix) else matrix)
    diagonal = _diagonal(factors)
    return diagonal.where(pivots == positions(pivots, -1) + 1, -diagonal), factors, pivots


def _is_transposed(matrix: Tensor) -> bool:
    """Whether torch's derivative expects the factors of the transpose."""
    return matrix.is_contiguous() and not matrix.is_complex()


@decomposes("_linalg_det", dtypes=_DTYPES)
def det(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    diagonal, factors, pivots = _determinant_factors(matrix)
    return diagonal.prod(-1), factors, pivots


@decomposes("_linalg_slogdet", dtypes=_DTYPES)
def slogdet(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    diagonal, factors, pivots = _determinant_factors(matrix)
    return diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1), factors, pivots


@decomposes("_linalg_eigh", dtypes=_DTYPES)
def eigh(matrix: Tensor, triangle: str, wants_vectors: bool) -> tuple[Tensor, Tensor]:
    """Shifted to be positive definite, a matrix has its eigenvectors as singular vectors."""
    lower = (matrix if triangle.upper() == "L" else matrix.mH).tril(-1)
    full = lower + lower.mH + _diagonal(matrix).real.diag_embed()
    bound = full.abs().sum(-1, True).amax(-2, True)
    require(bound.isfinite().all())
    vectors = torch.linalg.svd(full + _identity(full) * bound * 2).U
    # The singular values carry the shift's rounding, which these quotients do not.
    values, order = (vectors.conj() * (full @ vectors)).sum(-2).real.sort()
    vectors = vectors.gather(-1, order[..., None, :].expand_as(vectors))
    return values, vectors if wants_vectors else vectors.new_empty(0)


def _reflect(matrix: Tensor, reflectors: Tensor, scales: Tensor, column: int) -> None:
    """Apply the reflector that LAPACK keeps below the diagonal in this column."""
    vector = reflectors[..., column:, column : column + 1].clone()
    vector[..., 0, :].fill_(1)
    rows = matrix[..., column:, :]
    rows.sub_(vector * scales[..., column, None, None] * (vector.conj() * rows).sum(-2, True))


def _require_reflectors(reflectors: Tensor, scales: Tensor) -> None:
    require(reflectors.dim() >= 2 and scales.shape[:-1] == reflectors.shape[:-2])
    require(scales.dim() and scales.shape[-1] <= min(reflectors.shape[-2:]))
    require(scales.dtype == reflectors.dtype)


@decomposes("linalg_householder_product", dtypes=_DTYPES)
def householder_product(reflectors: Tensor, scales: Tensor) -> Tensor:
    _require_reflectors(reflectors, scales)
    require(reflectors.shape[-2] >= reflectors.shape[-1])
    result = _identity(reflectors).mT.clone(memory_format=torch.contiguous_format).mT
    for column in reversed(_columns(scales.shape[-1])):
        _reflect(result, reflectors, scales, column)
    return result


@decomposes("ormqr", dtypes=_DTYPES)
def ormqr(reflectors: Tensor, scales: Tensor, other: Tensor, left: bool, adjoint: bool) -> Tensor:
    _require_reflectors(reflectors, scales)
    require(other.dim() == reflectors.dim() and other.dtype == reflectors.dtype)
    if not left:
        return ormqr(reflectors, scales, other.mH, True, not adjoint).mH
    require(other.shape[:-1] == reflectors.shape[:-1])
    result, columns = other.clone(), _columns(scales.shape[-1])
    for column in columns if adjoint else reversed(columns):
        _reflect(result, reflectors, scales.conj() if adjoint else scales, column)
    return result


@decomposes("linalg_matrix_exp", dtypes=_DTYPES)
def matrix_exp(matrix: Tensor) -> Tensor:
    """A Taylor series of the matrix scaled to a norm of 1 at most, and then squared back."""
    _require_square(matrix)
    if matrix.shape[-1] <= 1 or matrix.numel() == 0:
        return matrix.exp()
    norms = matrix.abs().sum(-2, True).amax(-1, True)
    squarings = norms.log2().ceil().clamp_min(0)
    most = float(squarings.amax())
    require(math.isfinite(most))
    scaled, result = matrix / squarings.exp2(), _identity(matrix)
    for term in range(11 if norms.dtype == torch.float32 else 18, 0, -1):
        result = _identity(matrix) + scaled @ result / term
    for done in range(int(most)):
        result = torch.where(squarings > done, result @ result, result)
    return result
