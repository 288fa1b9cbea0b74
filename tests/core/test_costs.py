"""Memory and work that must follow the size of the job. Nothing here is timed."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import devicehub
from devicehub import _bridge

pytestmark = pytest.mark.devices("npu")
MIB = 1 << 20


def on_both(function, *arguments):
    results = []
    for device in ("npu", "cpu"):
        with devicehub.routes() as routes:
            results.append(function(*(each.to(device, copy=True) for each in arguments)))
        assert not routes.fallback
    assert_close(*results, check_device=False, equal_nan=True)


def peak_of(function):
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    function()
    return torch.npu.max_memory_allocated() - before


def test_plans_for_long_lists_push_out_only_each_other(device):
    x = torch.ones(1, device=device)
    devicehub.plugin.forget_plans()
    for size in [*range(2, 42)] * 2:
        x.expand(size).sin()
    short = _bridge.plan_count()
    for length in range(8000, 8030):
        for _ in range(2):
            assert torch.cat([x] * length).shape == (length,)
    assert short >= 40 and short < _bridge.plan_count() < short + 15


@pytest.mark.parametrize(
    "select", [torch.nonzero, torch.unique, torch.unique_consecutive, lambda x: x[x > 0]]
)
def test_a_small_result_keeps_a_small_block(device, select):
    x = torch.zeros(256, 1024)
    x[3, 5] = 2
    on_card = x.to(device)
    before, result = torch.npu.memory_allocated(), select(on_card)
    assert torch.npu.memory_allocated() - before < 4096
    assert_close(result.cpu(), select(x))


def test_deleted_graphs_give_their_memory_back(device):
    x, reserved = torch.ones(1000, device=device), []
    for _ in range(10):
        with torch.npu.graph(torch.npu.NPUGraph()):
            x * 2
        reserved.append(torch.npu.memory_reserved())
    assert reserved[-1] <= reserved[0]


def test_a_padding_mask_is_not_spelt_out_for_each_head(device):
    q, mask = torch.zeros(1, 16, 512, 8, device=device), torch.zeros(1, 1, 1, 512, device=device)
    assert peak_of(lambda: functional.scaled_dot_product_attention(q, q, q, mask)) < 4 * MIB


@pytest.mark.parametrize("shape", [(1, 1, 1, 7), (2, 1, 1, 7), (1, 3, 1, 7), (2, 3, 1, 7), (1, 1)])
@pytest.mark.parametrize("expanded", [False, True])
def test_attention_with_one_row_of_mask(device, shape, expanded):
    def attend(q, k, mask):
        mask = mask.expand(2, 3, 5, 7) if expanded else mask
        q, k = q.requires_grad_(), k.requires_grad_()
        result = functional.scaled_dot_product_attention(q, k, k.sin(), mask)
        return result, *torch.autograd.grad(result.square().sum(), (q, k))

    mask = torch.randn(shape)
    mask[..., 2::3] = -torch.inf
    on_both(attend, torch.randn(2, 3, 5, 8), torch.randn(2, 3, 7, 8), mask)


def test_a_full_mask_is_not_spelt_out_for_each_head(device):
    q, mask = torch.zeros(2, 32, 512, 1, device=device), torch.zeros(2, 1, 512, 512, device=device)
    assert peak_of(lambda: functional.scaled_dot_product_attention(q, q, q, mask)) < 20 * MIB


@pytest.mark.parametrize("keys", [6, 3])
def test_attention_in_several_launches(device, keys):
    def attend(q, k, mask):
        q, k = q.requires_grad_(), k.requires_grad_()
        result = functional.scaled_dot_product_attention(q, k, k.sin(), mask, enable_gqa=True)
        return result, *torch.autograd.grad(result.square().sum(), (q, k))

    mask = torch.randn(2, 1, 600, 600)
    mask[..., 2::3] = mask[1, :, 70] = -torch.inf
    on_both(attend, torch.randn(2, 6, 600, 4), torch.randn(2, keys, 600, 4), mask)


def launches_of(function, *arguments):
    from devicehub_npu import faults

    arguments, before = [each.npu() for each in arguments], faults.launches()
    function(*arguments)
    return faults.launches() - before


@pytest.mark.parametrize("size", [3, 128, 200])
def test_an_inverse_takes_few_launches(device, size):
    matrix = torch.eye(size) + torch.randn(2, size, size) / (4 * size)
    on_both(torch.linalg.inv_ex, matrix)
    assert launches_of(torch.linalg.inv, matrix) < 10


def test_a_singular_matrix_never_reaches_canns_inverse(device):
    matrices = torch.tensor([[[2.0, 1], [1, 1]], [[1, 2], [2, 4]]])
    with devicehub.routes() as routes:
        on_both(lambda x: torch.linalg.inv_ex(x).info, matrices)
    assert "npu::_log_determinant" in routes.native and "npu::_inverse" not in routes.native


def test_an_inverse_in_a_graph(device):
    matrix, graph = torch.eye(3, device=device), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        inverse = torch.linalg.inv_ex(matrix).inverse
    matrix.mul_(2)
    graph.replay()
    assert_close(inverse.cpu(), torch.eye(3) / 2)


@pytest.mark.parametrize("dim", [1, 2, -1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("index", [[3], [39, 0, 7]])
def test_rows_of_a_large_cache(device, dim, dtype, index):
    cache = (torch.randn(3, 40, 50, 60) * 9).to(dtype)
    rows = cache.narrow(dim, 9, len(index)).mT.contiguous().mT
    on_both(lambda x, at, y: x.index_copy_(dim, at, y), cache, torch.tensor(index), rows)
    on_both(lambda x, at, y: x.index_copy(dim, at, y), cache, torch.tensor(index), rows)


@pytest.mark.parametrize("place", [-1, 4096])
def test_a_row_outside_a_large_cache_is_an_error(device, place):
    cache, row = torch.zeros(4, 4096, 16, device=device), torch.ones(4, 1, 16, device=device)
    with pytest.raises(torch.AcceleratorError, match="out of bounds"):
        cache.index_copy_(1, torch.tensor([place], device=device), row).cpu()


@pytest.mark.parametrize("reduce", ["amax", "amin", "prod"])
@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("whole_rows", [False, True])
def test_large_scatters_that_reduce(device, reduce, include_self, dim, whole_rows):
    def scatter(x, index, source):
        index = index[:, :1].expand_as(index) if whole_rows else index
        x, index, source = (each.movedim(0, dim) for each in (x, index, source))
        return x.scatter_reduce(dim, index, source, reduce, include_self=include_self)

    x, source = 1 + torch.randn(300, 35) / 99, 1 + torch.randn(2003, 34) / 99
    source[5, 6] = torch.nan
    index = (torch.rand(2001, 33) ** 4 * 290).long()
    on_both(scatter, x, index, source)


@pytest.mark.parametrize("length", [16385, 40001, 65536])
def test_long_scans(device, length):
    x = torch.randn(length, 2, dtype=torch.float64)
    on_both(lambda x: (x.logcumsumexp(0), x.t().logcumsumexp(1), x.to(torch.int16).cummax(0)), x)


def test_the_largest_of_large_bags(device):
    table = torch.randn(500, 16)
    table[::50, 3] = torch.nan
    indices, offsets = torch.randint(500, (3000,)), torch.randint(3000, (90,)).sort().values
    offsets[0] = 0

    def largest(table, indices, offsets):
        bags = functional.embedding_bag(
            indices, table.requires_grad_(), offsets, mode="max", padding_idx=7
        )
        return bags, *torch.autograd.grad(bags.sum(), table)

    on_both(largest, table, indices, offsets)


def test_views_of_one_buffer_share_a_launch_unless_they_meet(device):
    def add(buffer, shift):
        parts = [buffer[start : start + 8] for start in torch.randperm(50).mul(8).tolist()]
        with devicehub.routes() as routes:
            torch._foreach_add_([*parts, buffer[400 - shift :]], 1)
        assert buffer.is_cpu or bool(routes.decomposed) == bool(shift)
        return buffer

    for shift in (0, 1):
        on_both(lambda buffer, shift=shift: add(buffer, shift), torch.zeros(410))
