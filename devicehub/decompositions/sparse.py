"""Sparse operators in terms of their dense indices and values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from devicehub.decompositions.table import decomposes


def _flat_positions(sparse: Tensor) -> Tensor:
    indices = sparse._indices()
    positions = indices.new_zeros(indices.shape[1])
    for row, size in zip(indices, sparse.shape, strict=False):
        positions = positions * size + row
    return positions


@decomposes("add.Tensor", sparse=True)
def add_to_dense(dense: Tensor, sparse: Any, *, alpha: Any = 1) -> Any:
    if not (isinstance(sparse, Tensor) and sparse.is_sparse and dense.layout == torch.strided):
        return NotImplemented
    if dense.shape != sparse.shape or dense.numel() == 0:
        return NotImplemented
    dtype = torch.result_type(dense, sparse)
    total = dense.to(dtype, copy=True, memory_format=torch.contiguous_format)
    rows = total.view(-1, *dense.shape[sparse.sparse_dim() :])
    rows.index_add_(0, _flat_positions(sparse), sparse._values().to(dtype), alpha=alpha)
    return total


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
