"""Indexing, reductions and order statistics, where CANN differs from torch."""

import pytest
import torch
from npu.kernel_checks import check, leaf
from npu.traces import names, trace_of

pytestmark = [pytest.mark.devices("npu"), pytest.mark.usefixtures("device")]


@pytest.mark.parametrize("dim", [0, -2, 1])
def test_index_copy_leaves_its_input_alone(dim):
    arguments = torch.randn(3, 3), torch.tensor([2, 0, 1]), torch.randn(3, 3)
    check("aten::index_copy", lambda x, at, source: x.index_copy(dim, at, source), *arguments)


SCATTERS = {
    "aten::scatter.src": lambda x, index, source: x.scatter(0, index, source),
    "aten::scatter.value": lambda x, index, _: x.scatter(0, index, 2),
    "aten::scatter_add": lambda x, index, source: x.scatter_add(0, index, source),
}


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("native", SCATTERS)
def test_scattering_by_an_expanded_index_leaves_the_input_alone(native, width):
    def scatter(x, rows, source):
        return SCATTERS[native](x, rows.as_strided((2, width), (1, 0)), source)

    check(native, scatter, torch.randn(4, 3), torch.tensor([3, 1]), torch.randn(2, 3))


@pytest.mark.parametrize("shapes", [((), (1,), (1,)), ((3,), (), ()), ((3,), (), (2,))])
@pytest.mark.parametrize("native", SCATTERS)
def test_scattering_with_tensors_of_no_dimensions(native, shapes):
    x, index, source = (torch.randn(shape) for shape in shapes)
    check(native, SCATTERS[native], x, torch.zeros_like(index, dtype=torch.int64), source)


def test_indices_of_two_dtypes():
    arguments = torch.randn(3, 4), torch.tensor([2, 0], dtype=torch.int32), torch.tensor([1, 3])
    check("aten::index.Tensor", lambda x, i, j: x[i, j], *arguments)
    check("aten::_index_put_impl_", lambda x, i, j: x.index_put_((i, j), x[0, :2] + 1), *arguments)


@pytest.mark.parametrize("accumulate", [False, True])
def test_put_in_bfloat16(accumulate):
    x, source = torch.randn(2, 3).bfloat16(), torch.randn(2).bfloat16()
    arguments = x, torch.tensor([4, 1]), source
    check("aten::put_", lambda x, at, source: x.put_(at, source, accumulate), *arguments)


def test_a_count_past_the_integers_of_float32(device):
    count = 2**24 + 1
    assert torch.ones(1, count, dtype=torch.bool, device=device).sum(-1).item() == count


def test_empty_complex_reductions():
    x = torch.zeros(0, 2, dtype=torch.complex64)
    check("aten::sum.dim_IntList", lambda x: x.sum(0), x)
    check("aten::prod aten::prod.dim_int", lambda x: (x.prod(), x.prod(0)), x)


def test_the_product_along_the_last_axis_of_a_scalar():
    check("aten::prod.dim_int", lambda x: x.prod(-1), torch.tensor(3.0))


def test_var_mean_in_bfloat16():
    check("aten::var_mean.correction", lambda x: torch.var_mean(x, 1), torch.randn(3, 8).bfloat16())


ORDER_STATISTICS = {
    "aten::median": torch.median,
    "aten::nanmedian": torch.nanmedian,
    "aten::median.dim": lambda x: x.median(-1),
    "aten::nanmedian.dim": lambda x: x.nanmedian(-1, keepdim=True),
    "aten::kthvalue": lambda x: x.kthvalue(1),
}


@pytest.mark.parametrize("shape", [(), (1,), (3, 1)])
@pytest.mark.parametrize("native", ORDER_STATISTICS)
def test_order_statistics_of_one_bfloat16(native, shape):
    check(native, ORDER_STATISTICS[native], torch.randn(shape).bfloat16())


@pytest.mark.parametrize("order", [-1, 0.5, 2, 4, float("inf")])
def test_norms_of_any_order(order):
    check("", lambda x: torch.linalg.vector_norm(x, order, 1), leaf(3, 4))


def test_a_histogram_over_a_tiny_range():
    x = torch.tensor([1e-7, 4e-7, 4e-7, 1.0])
    check("", lambda x: x.histc(2, 0, 5e-7), x)


def test_cann_85_is_not_asked_for_a_norm_that_it_lacks():
    code = "torch.linalg.vector_norm(torch.ones(3, device='npu'), 4).item()"
    trace = " ".join(names(trace_of(code, cann="8.5")))
    assert "aclnnReduceSum" in trace
    assert "aclnnLinalgVectorNorm" not in trace


PAST_INT32 = """
import contextlib
x = torch.empty(1, dtype=torch.float16, device="npu").expand(2**31 + 8)
x.argmax(0)
with contextlib.suppress(torch.OutOfMemoryError):  # its decomposition numbers every element
    x.max(0)
"""


def test_an_axis_too_long_for_int32_indices():
    trace = " ".join(names(trace_of(PAST_INT32, kernels="null")))
    assert "aclnnGather" in trace
    assert "aclnnMaxDim" not in trace
