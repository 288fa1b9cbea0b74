"""Sparse operators in terms of their dense indices and values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from devicehub._torch import private
from devicehub.decompositions.machinery.common import require
from devicehub.decompositions.machinery.table import decomposes


def _flat_positions(sparse: Tensor) -> Tensor:
    indices = private.indices(sparse)
    positions = indices.new_zeros(indices.shape[1])
    for row, size in zip(indices, sparse.shape, strict=False):
        positions = positions * size + row
    return positions


def _rows(dense: Tensor, sparse: Any) -> Tensor:
    """``dense`` with one row for each position that ``sparse`` could have."""
    require(isinstance(sparse, Tensor) and sparse.is_sparse and dense.layout == torch.strided)
    require(dense.shape == sparse.shape and dense.numel() > 0 and dense.is_contiguous())
    return dense.view(-1, *dense.shape[sparse.sparse_dim() :])


@decomposes("add_.Tensor", sparse=True)
def add_into_dense(dense: Tensor, sparse: Any, *, alpha: Any = 1) -> Tensor:
    rows = _rows(dense, sparse)
    require(torch.result_type(dense, sparse) == dense.dtype)
    rows.index_add_(0, _flat_positions(sparse), private.values(sparse).to(dense.dtype), alpha=alpha)
    return dense


@decomposes("add.Tensor", sparse=True)
def add_to_dense(dense: Tensor, sparse: Any, *, alpha: Any = 1) -> Tensor:
    require(dense.layout == torch.strided)
    dtype = torch.result_type(dense, sparse)
    total = dense.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return add_into_dense(total, sparse, alpha=alpha)


@decomposes("sparse_mask", sparse=True)
def sparse_mask(dense: Tensor, mask: Tensor) -> Tensor:
    rows = _rows(dense, mask)
    require(mask.is_coalesced())
    values = rows.index_select(0, _flat_positions(mask))
    return torch.sparse_coo_tensor(
        private.indices(mask).clone(), values, mask.shape, is_coalesced=True, check_invariants=False
    )


@decomposes("_convert_indices_from_csr_to_coo")
def expand_compressed(
    compressed: Tensor, plain: Tensor, *, out_int32: bool = False, transpose: bool = False
) -> Any:
    if compressed.dim() != 1:
        return NotImplemented
    entries = torch.arange(plain.numel(), dtype=compressed.dtype, device=plain.device)
    expanded = torch.searchsorted(compressed, entries, right=True) - 1
    return torch.stack([plain, expanded] if transpose else [expanded, plain])


@decomposes("_convert_indices_from_coo_to_csr")
def compress(indices: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    starts = torch.arange(size + 1, dtype=indices.dtype, device=indices.device)
    return torch.searchsorted(indices.contiguous(), starts)
