import pytest
import torch
from torch.testing import assert_close

import devicehub

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

DENSE = torch.tensor([[0.1, 0, 0.2], [0, 0, 0], [-0.3, 0.4, 0]])
LAYOUTS = [torch.sparse_csr, torch.sparse_coo]
UNARY = [
    "abs",
    "sgn",
    "asin",
    "asinh",
    "atan",
    "ceil",
    "erf",
    "expm1",
    "floor",
    "frac",
    "log1p",
    "neg",
    "round",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
    "sign",
    "atanh",
    "erfinv",
]


def pair(device, layout, dtype=torch.float32):
    sparse = DENSE.to(dtype).to_sparse(layout=layout)
    return sparse.to(device), sparse


def assert_same(on_device, expected):
    assert on_device.layout == expected.layout
    assert_close(on_device.cpu(), expected, equal_nan=True)


def test_csr_from_its_parts(device):
    parts = torch.tensor([0, 2, 4]), torch.tensor([0, 1, 0, 1]), torch.tensor([0.1, 0.2, 0.3, 0.4])
    expected = torch.sparse_csr_tensor(*parts, dtype=torch.float64)
    sparse = torch.sparse_csr_tensor(*(part.to(device) for part in parts), dtype=torch.float64)
    assert sparse._nnz() == 4
    for accessor in ("crow_indices", "col_indices", "values", "to_dense"):
        result = getattr(sparse, accessor)()
        assert result.device.type == device.type
        assert_close(result.cpu(), getattr(expected, accessor)())


def test_coo_with_repeated_indices(device):
    indices, values = torch.tensor([[0, 2, 0], [1, 0, 1]]), torch.tensor([1.0, 2, 3])
    expected = torch.sparse_coo_tensor(indices, values, (3, 2))
    sparse = torch.sparse_coo_tensor(indices.to(device), values.to(device), (3, 2))
    assert_same(sparse.to_dense(), expected.to_dense())
    devicehub.use(fallback="allow")
    assert_same(sparse.coalesce(), expected.coalesce())


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_unary_functions_in_all_three_forms(device, layout, dtype):
    for name in UNARY:
        sparse, expected = pair(device, layout, dtype)
        result = getattr(expected, name)()
        assert_same(getattr(sparse, name)(), result)
        assert_same(getattr(torch, name)(sparse, out=sparse.clone()), result)
        assert_same(getattr(sparse, f"{name}_")(), result)
    sparse, expected = pair(device, layout, dtype)
    assert_same(sparse.signbit(), expected.signbit())
    assert_same(sparse.relu(), expected.relu())


@pytest.mark.devices("cpu_ref", "npu", "opaque")
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_kernels_that_read_memory_never_see_the_devices(device, layout):
    devicehub.use(fallback="allow")
    for function in (
        lambda s, d: s + s,
        lambda s, d: s * s,
        lambda s, d: d + s,
        lambda s, d: s @ d,
        lambda s, d: s.to_dense(),
        lambda s, d: s.sum(),
        lambda s, d: d.to_sparse(layout=s.layout),
        lambda s, d: s.clone().add_(d.flip(0).to_sparse(layout=s.layout)),
        lambda s, d: d.clone().add_(s, alpha=2),
    ):
        sparse, expected = pair(device, layout)
        assert_same(function(sparse, DENSE.to(device)), function(expected, DENSE))


@pytest.mark.devices("cpu_ref", "npu", "opaque")
def test_sparse_gradients_train_an_embedding(device):
    devicehub.use(fallback="allow")
    weights = []
    for place in (device, "cpu"):
        table = torch.nn.Embedding.from_pretrained(DENSE.clone(), freeze=False, sparse=True).to(
            place
        )
        table(torch.tensor([0, 2, 0], device=place)).square().sum().backward()
        assert table.weight.grad.is_sparse
        torch.optim.SparseAdam(table.parameters()).step()
        weights.append(table.weight.detach().cpu())
    assert_close(*weights)


@pytest.mark.devices("npu")
def test_a_sparse_optimizer_leaves_its_tables_on_the_card(device):
    from devicehub import _bridge

    def train(where):
        torch.manual_seed(0)
        table = torch.nn.Embedding(10_000, 8, sparse=True).to(where)
        optimizer = torch.optim.SparseAdam(table.parameters(), 0.1)
        for ids in ([3, 9, 3], [9, 9_999]):
            optimizer.zero_grad()
            table(torch.tensor(ids, device=where)).square().sum().backward()
            optimizer.step()
        return table.weight.detach()

    devicehub.use(fallback="allow")
    before = _bridge.downloaded_bytes()
    trained = train(device)
    assert _bridge.downloaded_bytes() - before < trained.nbytes / 100
    torch.testing.assert_close(trained.cpu(), train("cpu"))
