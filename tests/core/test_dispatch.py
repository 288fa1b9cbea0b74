"""What the core does around a kernel, and how it chooses a route."""

import warnings

import pytest
import torch
from torch.testing import assert_close

import devicehub
from devicehub import formats
from devicehub.plugin import forget_plans

pytestmark = pytest.mark.devices("spy")


@pytest.fixture
def prepared(device):
    import spy

    forget_plans()
    spy.prepared.clear()
    return spy.prepared


def test_a_plain_kernel_gets_promoted_broadcast_contiguous_inputs(device, prepared):
    a, b = torch.arange(6).reshape(3, 2).t(), torch.tensor([0.5, 1.5, 2.5], dtype=torch.float16)
    result = a.to(device) + b.to(device)
    assert_close(result.cpu(), a + b)
    assert result.stride() == (a + b).stride()
    ((_, *operands, _),) = (call for call in prepared if call[0] == "aten::add.Tensor")
    assert {(x.dtype, x.shape, x.strides) for x in operands} == {(torch.float16, (2, 3), (3, 1))}


def test_a_capable_kernel_gets_the_call_as_it_is(device, prepared):
    x = torch.arange(12.0).reshape(3, 4)
    assert_close((x.to(device)[1:, ::2] * 2.5).cpu(), x[1:, ::2] * 2.5)
    ((_, _, operand, number),) = prepared
    assert (operand.strides, operand.offset, number) == ((4, 2), 4, 2.5)


def test_one_kernel_serves_in_place_and_out(device):
    x, out = torch.ones(3).to(device), torch.empty(0, dtype=torch.float64, device=device)
    with devicehub.routes() as routes:
        assert x.add_(x, alpha=2) is x
        assert torch.add(x, 1, out=out) is out
    assert (x.tolist(), out.tolist()) == ([3] * 3, [4] * 3)
    assert routes.native["aten::add_.Tensor"] == routes.native["aten::add.out"] == 1


def test_a_kernel_never_overwrites_what_it_still_reads(device):
    x = torch.arange(6.0).reshape(2, 3)
    assert_close(x.to(device).cumsum_(1).cpu(), x.cumsum(1))


@pytest.mark.devices("spy", "opaque", "cpu_ref", "npu")
@pytest.mark.parametrize(
    "invalid",
    [
        lambda x: x + x[:2],
        lambda x: x[:1].add_(x.clone()),
        lambda x: x.long().add_(x),
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x[:1].expand(4).add_(x),
        lambda x: torch.add(x, x, out=x.long()),
        lambda x: x.cumsum(3),
        lambda x: x[None] @ x[:, None].double(),
    ],
)
def test_invalid_calls_raise_the_cpus_error_and_change_nothing(device, invalid):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        invalid(torch.arange(4.0))
    devicehub.use(fallback="allow" if device.type == "opaque" else "error")
    x = torch.arange(4.0).to(device)
    for _ in range(3):
        with pytest.raises(expected.type) as raised:
            invalid(x)
        assert str(raised.value) == str(expected.value)
    assert x.tolist() == [0, 1, 2, 3]


def test_a_recurring_call_is_prepared_no_more(device, prepared):
    x = torch.ones(7).to(device)
    for _ in range(10):
        x * 3
    assert len(prepared) <= 2
    assert (x * 4).tolist() == [4] * 7


def test_what_is_learnt_from_one_shape_is_not_applied_to_other_calls(device):
    for size in (2, 3, 4):
        x = torch.ones(size, dtype=torch.int32)
        for other in (x, x.half(), 2, 2.5, torch.tensor(2.5).double(), x.view(-1, 1)):
            moved = other.to(device) if isinstance(other, torch.Tensor) else other
            assert_close((x.to(device) * moved).cpu(), x * other)
        torch.add(x.to(device), 1, alpha=2)
        with pytest.raises(RuntimeError, match="alpha must not be a floating point"):
            torch.add(x.to(device), 1, alpha=2.5)


@pytest.mark.devices("spy", "npu")
def test_half_precision_is_scaled_by_a_number_that_it_cannot_hold(device):
    x, scale = torch.tensor([1e-3, 0.25], dtype=torch.float16), torch.tensor(65536.0)
    assert_close((x.to(device) * scale.to(device)).cpu(), x * scale)
    assert_close(x.to(device).mul_(scale).cpu(), x * scale)


def test_plans_follow_the_default_dtype(device):
    x = torch.ones(2, dtype=torch.int64).to(device)
    assert {(x * 0.5).dtype for _ in range(3)} == {torch.float32}
    torch.set_default_dtype(torch.float64)
    try:
        assert (x * 0.5).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_changing_numbers_neither_grow_the_cache_nor_push_plans_out(device, prepared):
    from devicehub import _bridge

    x = torch.ones(2).to(device)
    for step in range(500):
        x * 0.25, x * (step + 0.5), x * (step + 0.5)
    assert _bridge.plan_count() <= 16
    assert sum(call[-1] == 0.25 for call in prepared) <= 2


def test_new_shapes_are_kept_at_once_only_while_they_come_back(device, prepared):
    from devicehub import _bridge

    for length in range(100, 200):
        x = torch.ones(length).to(device)
        x * x, x * x, x * x
    assert len(prepared) <= 101
    kept = _bridge.plan_count()
    for length in range(200, 300):
        x = torch.ones(length).to(device)
        x * x
    assert _bridge.plan_count() <= kept + 8


def test_a_kernel_can_make_its_own_outputs(device):
    x, mask = torch.arange(4.0).to(device), torch.tensor([True, False, False, True]).to(device)
    assert x.masked_select(mask).tolist() == [0, 3]
    assert torch.masked_select(x, mask, out=x.new_empty(0)).tolist() == [0, 3]


def test_a_decomposition_serves_all_variants(device):
    x = torch.arange(3.0).to(device)
    with devicehub.routes() as routes:
        assert (
            (-x).tolist()
            == torch.neg(x, out=x.new_empty(0)).tolist()
            == x.neg_().tolist()
            == [0, -1, -2]
        )
    assert routes.decomposed == {"aten::neg": 1, "aten::neg.out": 1, "aten::neg_": 1}


def test_a_decomposition_that_needs_the_cpu_is_dropped_for_one_fallback(device):
    devicehub.use(fallback="allow")
    with devicehub.routes() as routes:
        assert_close(torch.ones(2).to(device).cos().cpu(), torch.ones(2).cos())
    assert (routes.fallback, routes.decomposed) == ({"aten::cos": 1}, {})
    assert "needs aten::sin" in routes.reasons["aten::cos"]


def test_a_kernel_may_decline_on_its_first_run(device):
    devicehub.use(fallback="allow")
    with devicehub.routes() as routes:
        for _ in range(3):
            assert_close(torch.ones(2).to(device).erf().cpu(), torch.ones(2).erf())
    assert "changed its mind" in routes.reasons["aten::erf"] and "aten::erf" not in routes.native


def test_a_kernels_exception_reaches_the_user(device):
    with pytest.raises(ZeroDivisionError, match="a slip") as raised:
        torch.ones(1).to(device).tan()
    assert raised.traceback[-1].name == "broken"


def test_a_forbidden_fallback_changes_nothing(device):
    x = torch.ones(2).to(device)
    with pytest.raises(
        devicehub.FallbackError, match=r"aten::sin_ would run on the CPU.*no kernel"
    ):
        x.sin_()
    assert x.tolist() == [1, 1]


def test_a_fallback_warns_once_at_the_users_line(device):
    devicehub.use(fallback="warn")
    x = torch.ones(2).to(device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x.digamma(), x.digamma()
    assert [(w.category, w.filename) for w in caught] == [(devicehub.FallbackWarning, __file__)]


def test_routes_count_autograds_thread_and_stop_at_the_end(device):
    x = torch.ones(2).to(device).requires_grad_()
    y, gradient = x * 2, torch.ones(2).to(device)
    with devicehub.routes() as routes, torch.autograd.set_multithreading_enabled(True):
        y.backward(gradient)
    x * 2
    assert routes.native == {"aten::mul.Tensor": 1}


def test_a_packed_storage_is_really_repacked_and_its_views_stay_aliases(device, prepared):
    from spy import REVERSED

    devicehub.use(fallback="allow")
    expected = torch.arange(6.0).reshape(2, 3)
    x = expected.to(device)
    row = x[1]
    formats.cast_(x, REVERSED)
    assert formats.packing(row) == (REVERSED, torch.float32, (2, 3), (2, 3, 2))
    row.add_(10), x[0].sin_(), expected[1].add_(10), expected[0].sin_()
    assert formats.packing(x).format == REVERSED
    assert_close(x.cpu(), expected)

    # The kernel is offered the packed tensor first, and the base format once it has declined.
    prepared.clear()
    assert_close((expected.to(device) * x).cpu(), expected * expected)
    assert [call[-1].format for call in prepared if call[0] == "aten::mul.Tensor"] == [
        REVERSED,
        None,
    ]

    with pytest.warns(UserWarning, match="a number has no order"):
        assert formats.packing(formats.cast(x[0, 0], REVERSED)) is None
