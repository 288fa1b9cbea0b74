"""The judge: silent over rounding, ties and declared precision, and loud over faults."""

import pytest
import torch
import torch.nn.functional as F

from devicehub.verdict import Tolerance, judge
from devicehub.verdict.judging import working_bits
from devicehub.verdict.reference import find_reference

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def one_by_one(a, b, accumulator):
    total = torch.zeros(a.shape[0], b.shape[1], dtype=accumulator)
    for k in reversed(range(a.shape[1])):
        total += (a[:, k, None].float() * b[k].float()).to(accumulator)
    return total.to(a.dtype)


def ten_bits(tensor):
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def test_reference_keeps_strides_offsets_and_aliasing():
    base = torch.arange(12.0).half()
    a, b = base[2:8].view(2, 3).t(), base[2:]

    def function(a, b, index, dtype):
        index += 1
        return a.zero_(), b, dtype

    index = torch.tensor([1])
    wide_a, wide_b, dtype = find_reference()(function, (a, b, index), {"dtype": torch.complex64})
    assert (wide_a.dtype, wide_a.stride(), wide_a.storage_offset()) == (torch.float64, (1, 3), 2)
    assert wide_b.tolist() == [0] * 6 + [8, 9, 10, 11]
    assert dtype == torch.complex128
    assert base.tolist() == list(range(12)) and index.item() == 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 4096, 1), (64, 512, 64), (3, 5, 2)])
def test_another_order_of_summation_is_rounding(dtype, shape):
    rows, inner, columns = shape
    a = (torch.randn(rows, inner) * torch.logspace(-2, 1, rows)[:, None]).to(dtype)
    b = torch.randn(inner, columns).to(dtype)
    assert judge(one_by_one(a, b, torch.float32), torch.mm, (a, b)).ok
    assert judge(one_by_one(a.abs(), b.abs(), torch.float32), torch.mm, (a.abs(), b.abs())).ok


def test_a_sum_that_cancels_is_rounding():
    x = torch.randn(1, 2000)
    x = torch.cat([x, -x], 1)
    got = one_by_one(x, torch.ones(4000, 1), torch.float32).squeeze()
    assert got != x.sum()
    assert judge(got, torch.sum, (x,)).kind == "rounding"
    assert judge(got + 0.05, torch.sum, (x,)).kind == "value"


@pytest.mark.parametrize("dtype", FLOATS)
def test_accumulating_in_half_precision_is_a_fault(dtype):
    a, b = torch.randn(32, 256).to(dtype), torch.randn(256, 32).to(dtype)
    accumulator = torch.float16 if dtype == torch.float32 else dtype
    verdict = judge(one_by_one(a, b, accumulator), torch.mm, (a, b))
    assert verdict.kind == "value"
    assert verdict.error > 4 * verdict.cpu_error


def test_reduced_precision_is_a_fault_unless_declared():
    x, weight = torch.randn(2, 8, 32, 32), torch.randn(16, 8, 3, 3)
    got = F.conv2d(ten_bits(x), ten_bits(weight))
    bits = working_bits({"aten::convolution": 10}, ["aten::convolution.default", "aten::add"])
    assert judge(got, F.conv2d, (x, weight), bits=bits).kind == "rounding"
    assert not judge(got, F.conv2d, (x, weight)).ok
    assert not judge(got * 1.05, F.conv2d, (x, weight), bits=bits).ok


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_wrong_element_among_many_is_found(dtype):
    x = torch.randn(300, 300).to(dtype)
    got = x.exp()
    got[250, 7] *= 1.25
    assert judge(got, torch.exp, (x,)).element == (250, 7)


def test_huge_mask_values_hide_nothing():
    scores, mask = torch.randn(16, 16), torch.full((16, 16), -1e9).triu(1)
    assert not judge(scores * 1.01 + mask, torch.add, (scores, mask)).ok


def test_a_jump_excuses_nothing():
    x = torch.tensor([0.5, 2.5, 3.2])
    assert not judge((x + 0.5).floor(), torch.round, (x,)).ok
    assert not judge(x > x, torch.ge, (x, x)).ok


def test_nan_and_infinity():
    x = torch.tensor([1.0, torch.nan, torch.inf, -2.0])
    assert judge(x.relu() * (1 + 1e-7), torch.relu, (x,)).ok
    assert judge(x.relu().nan_to_num(0, torch.inf), torch.relu, (x,)).kind == "nan"
    assert judge(x.relu().clamp(max=3e38), torch.relu, (x,)).kind == "infinity"
    assert not judge(x.nan_to_num() * torch.tensor([2, 1, 1, 1]), torch.nan_to_num, (x,)).ok
    edge = torch.tensor([65504.0, 8.0]).half()
    assert judge(torch.tensor(torch.inf).half(), torch.sum, (edge,)).ok
    assert not judge(torch.tensor(torch.inf).half(), torch.sum, (edge / 2,)).ok


def test_complex_parts_share_one_magnitude():
    z = torch.randn(50, dtype=torch.complex64)
    assert judge(z * z.conj() + 1e-8j * z.abs() ** 2, torch.mul, (z, z.conj())).ok
    assert not judge(z * z, torch.mul, (z, z.conj())).ok


def test_ties_may_fall_either_way():
    x = torch.tensor([[3.0, 1.0, 3.0, 2.0]])

    def top(*indices):
        got = torch.tensor([[3.0, 3.0]]), torch.tensor([indices])
        return judge(got, torch.topk, (x, 2), name="aten::topk").ok

    assert top(0, 2) and top(2, 0)
    assert not (top(0, 0) or top(0, 3) or top(0, 9))
    assert judge(torch.tensor(2), torch.argmax, (x,), name="argmax").ok
    assert not judge(torch.tensor(3), torch.argmax, (x,), name="argmax").ok
    swapped = x.sort().values, torch.tensor([[1, 3, 2, 0]])
    assert judge(swapped, torch.sort, (x,), name="sort").ok
    assert not judge(swapped, torch.sort, (x,), {"stable": True}, name="sort").ok


def test_shape_dtype_and_structure():
    x = torch.ones(2, 3)
    results = [x.t(), x.half(), (x, x), None]
    kinds = [judge(got, torch.abs, (x,)).kind for got in results]
    assert kinds == ["shape", "dtype", "structure", "structure"]


def test_a_tolerance_replaces_the_allowance():
    x = torch.rand(100) + 1
    assert judge(x * 1.001, torch.abs, (x,), tolerance=Tolerance(rtol=0.01)).ok
    assert not judge(x * (1 + 3e-7), torch.abs, (x,), tolerance=Tolerance(rtol=1e-8)).ok
    with pytest.raises(ValueError, match="rtol"):
        Tolerance(rtol=-1)


def test_a_number_held_in_float32_is_rounding():
    def moving_average(x, beta):
        return x * (1 - beta)

    x = torch.rand(100)
    assert judge(x * (1 - torch.tensor(0.999)), moving_average, (x, 0.999), terms=1).ok
    assert not judge(x * (1 - torch.tensor(0.999).half()), moving_average, (x, 0.999), terms=1).ok


def test_terms_rounded_to_the_inputs_dtype_are_rounding():
    def dot(a, b):
        return (a.to(torch.promote_types(a.dtype, torch.float32)) * b).sum(1)

    a, b = torch.randn(2, 64, 500).bfloat16()
    assert judge((a * b).float().sum(1), dot, (a, b)).ok
    assert not judge((a * b)[:, 5:].float().sum(1), dot, (a, b)).ok


def test_cancellation_inside_an_operator_is_rounding():
    def function(x):
        return (x + 0.25) - x

    x = torch.tensor([64.0])
    assert function(x) == 0.25
    assert judge(function(x) + 2**-17, function, (torch.tensor([63.9]),), terms=1).ok
    assert not judge(function(x) + 0.01, function, (torch.tensor([63.9]),), terms=1).ok


@pytest.mark.parametrize("has_float64", [True, False])
def test_more_results_in_doubt_need_no_more_runs(has_float64):
    def runs(count):
        dtypes = []

        def function(x):
            dtypes.append(x.dtype)
            if x.dtype == torch.float64 and not has_float64:
                raise NotImplementedError
            return [(x + 0.25) - x] * count

        x = torch.tensor([63.9])
        assert judge([each + 2**-17 for each in function(x)], function, (x,), terms=1).ok
        return len(dtypes)

    assert runs(20) == runs(1) > 3


def test_integers_that_become_floats_are_widened_too():
    exact = find_reference()(torch.sin, (torch.tensor([22]),), {})
    assert exact.dtype == torch.float64 and exact == torch.tensor(22.0).double().sin()
    assert find_reference()(torch.neg, (torch.tensor([2**60 + 1]),), {}) == -(2**60) - 1


def test_declared_precision_covers_the_in_place_form():
    assert working_bits({"aten::addmm": 10}, ["aten::addmm_"]) == 10
    assert working_bits({"aten::addmm": 10}, ["aten::mm"]) is None


def test_either_part_of_a_complex_nan_will_do_in_arithmetic_but_not_in_a_copy():
    z, both = (torch.tensor([complex(torch.nan, part), 2j]) for part in (1.0, torch.nan))
    assert judge(both, torch.mul, (z, 1), name="mul").ok
    assert not judge(torch.tensor([1j, 2j]), torch.mul, (z, 1), name="mul").ok
    assert not judge(both, torch.clone, (z,), name="clone").ok


def test_cancellation_shows_in_an_expanded_operand():
    def centre(x):
        return (x - x.mean()) * 300

    x = torch.tensor([7.0]).expand(4)
    assert judge(torch.full((4,), 1e-4), centre, (x,)).ok
    assert not judge(torch.full((4,), 1.0), centre, (x,)).ok


def without_low_bits(tensor, count):
    return (tensor.view(torch.int32) >> count << count).view(torch.float32)


def test_what_moves_or_selects_values_is_exact():
    x = torch.randn(50)
    assert not judge(without_low_bits(x.flip(0), 4), torch.flip, (x, [0]), name="flip").ok
    assert not judge(without_low_bits(x.relu(), 1), torch.relu, (x,), name="aten::relu").ok
    truncated = without_low_bits(x, 16).bfloat16()
    assert not judge(truncated, torch.Tensor.to, (x, torch.bfloat16), name="aten::_to_copy").ok
    zero = torch.tensor([-0.0])
    assert not judge(-zero, torch.clone, (zero,), name="clone").ok
    assert judge(-zero.relu(), torch.relu, (zero,), name="relu").ok


def test_one_operation_rounds_once():
    a, b = (100 + torch.randn(2, 50)).bfloat16()
    assert not judge(torch.zeros_like(a), torch.sub, (a, b), name="aten::sub.Tensor").ok
    assert not judge(a, torch.add, (a, b / 50), name="add").ok
    x, tiny = torch.rand(50) + 1, torch.full((4,), 1e-40)
    assert not judge(x, torch.add, (x, x * 1e-6), name="add").ok
    assert not judge(tiny * 0, torch.add, (tiny, tiny), name="add").ok
    assert judge(x * (1 / 3), torch.div, (x, 3), name="div").kind == "rounding"
    near = torch.tensor([-0.1]).half()
    assert judge(near + torch.tensor([0.1]).half(), torch.add, (near, 0.1), name="add").ok
    big = torch.tensor([6e4]).half()
    assert not judge(torch.tensor([65504.0]).half(), torch.add, (big, big), name="add").ok


def test_a_large_input_does_not_excuse_a_wrong_value_at_a_jump():
    def equal(x):
        return (x == 0.1).to(x.dtype)

    x = torch.tensor([0.1, 6e4]).half()
    assert not judge(5 * equal(x), equal, (x,), terms=1).ok


def test_terms_that_cancel_exactly_may_leave_a_rounding():
    def centre(x):
        return x - x.cumsum(0) / torch.arange(1, len(x) + 1)

    x = torch.randn(200)
    got = centre(x)
    assert got[0] == 0
    assert judge(got.index_fill(0, torch.tensor(0), 3e-6), centre, (x,)).ok
    assert not judge(got.index_fill(0, torch.tensor(0), 1e-3), centre, (x,)).ok


def test_a_few_partial_sums_in_half_precision_are_a_fault():
    x = torch.randn(1024, 64).bfloat16()
    parts = x.view(64, 16, 64).sum(1)
    assert not judge(sum(parts), torch.sum, (x, 0), name="aten::sum.dim_IntList").ok
    assert judge(parts.sum(0), torch.sum, (x, 0), name="aten::sum.dim_IntList").ok


def test_softmax_may_not_leak_into_masked_places():
    x = torch.randn(8, 8) + torch.full((8, 8), -torch.inf).triu(1)
    assert not judge(x.softmax(1).clamp(min=1e-7), torch.softmax, (x, 1), name="aten::_softmax").ok
