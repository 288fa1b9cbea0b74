"""Sparse tensors."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from devicehub.suite.contract.asserts import clause, numbers, require, require_equal


def _mostly_zeros() -> torch.Tensor:
    return numbers(6, 8) * (torch.rand(6, 8) < 0.4)


@clause
def layouts_convert_and_move(device: torch.device) -> None:
    dense = _mostly_zeros()
    for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        made = dense.to(device).to_sparse(layout=layout)
        moved = dense.to_sparse(layout=layout).to(device)
        for tensor in (made, moved):
            require(tensor.layout == layout, f"{layout} became {tensor.layout}")
            require(tensor.values().device.type == device.type, f"{layout} left the device")
            require_equal(tensor, dense, f"{layout}")
            require_equal(tensor.to_dense(), dense, f"{layout} made dense")


@clause
def coalescing_adds_duplicates(device: torch.device) -> None:
    indices, values = torch.randint(3, (2, 20)), numbers(20)
    expected = torch.sparse_coo_tensor(indices, values, (3, 3)).coalesce()
    actual = torch.sparse_coo_tensor(indices.to(device), values.to(device), (3, 3)).coalesce()
    require_equal(actual.indices(), expected.indices(), "coalesced indices")
    require_equal(actual.values(), expected.values(), "coalesced values")


@clause
def arithmetic_matches_dense(device: torch.device) -> None:
    left, right, dense = _mostly_zeros(), _mostly_zeros(), numbers(8, 5)
    a, b = left.to_sparse().to(device), right.to_sparse().to(device)
    require_equal(a + b, left + right, "a sparse sum")
    require_equal(a * b, left * right, "a sparse product")
    require_equal(right.to(device) + a, left + right, "dense plus sparse")
    require_equal(torch.sparse.mm(a, dense.to(device)), left @ dense, "sparse.mm")
    require_equal(left.to_sparse_csr().to(device) @ dense.to(device), left @ dense, "CSR matmul")


@clause
def embeddings_have_sparse_gradients(device: torch.device) -> None:
    table, indices = numbers(10, 4), torch.tensor([1, 7, 1, 3])

    def gradient(where: torch.device | str) -> torch.Tensor:
        weight = table.to(where, copy=True).requires_grad_()
        looked_up = F.embedding(indices.to(where), weight, sparse=True)
        return torch.autograd.grad(looked_up.sum(), weight)[0]

    require(gradient(device).is_sparse, "the gradient is dense")
    require_equal(gradient(device), gradient("cpu"), "a sparse gradient")
