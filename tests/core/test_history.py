"""No result, route or random number depends on the calls before it."""

import itertools

import pytest
import torch
from on_device import checked_plans
from processes import environment_with_test_plugins, run_on
from torch.testing import assert_close

import devicehub
from devicehub.plugin import forget_plans


@pytest.fixture(autouse=True)
def new_checked_plans(request):
    if "device" not in request.fixturenames:
        yield
        return
    forget_plans()
    with checked_plans():
        yield


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8], ids=str)
@pytest.mark.filterwarnings("ignore:indexing with dtype")
def test_a_mask_on_the_cpu_after_an_empty_one(device, dtype):
    x = torch.arange(4.0, device=device)
    for count in (0, 0, 0, 2, 3, 0, 1):
        assert x[(torch.arange(4) < count).to(dtype)].tolist() == [*range(count)]


def test_a_valid_call_keeps_its_route_after_an_invalid_one(device):
    good, bad = torch.tensor([[1, 2], [-1, 2]], device=device).unbind()
    for _ in range(3):
        good.clone().bincount()
    with pytest.raises(RuntimeError, match="non-negative"):
        bad.clone().bincount()
    assert good.clone().bincount().tolist() == [0, 1, 1]  # a fallback would raise


def test_numbers_past_int64_are_told_apart(device):
    x = torch.zeros(2, dtype=torch.float64, device=device)
    for number in (2**63, 2**63, 2**63, 2**64 - 2048):
        assert x.clamp(min=number).tolist() == [float(number)] * 2


@pytest.mark.devices("npu")
def test_strides_do_not_come_from_an_earlier_call(device):
    for shape in itertools.product((0, 1, 2), repeat=3):
        for order, operand in itertools.product(itertools.permutations(range(3)), range(4)):
            x, y = torch.ones(shape).permute(order), torch.ones([1] * operand)
            moved = torch.empty_strided(x.shape, x.stride(), device=device)
            assert (moved * y.to(device)).stride() == (x * y).stride()


@pytest.mark.devices("npu", "primitives")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_a_seed_gives_the_same_numbers_from_the_first_call_on(device, dtype):
    devicehub.use(fallback="allow")
    x = torch.full((9,), 3.0, dtype=dtype, device=device)
    for draw in (torch.poisson, torch.randn_like, lambda x: x.clone().cauchy_(), torch.rrelu):
        runs = [
            (torch.manual_seed(0), draw(x).cpu(), torch.rand(3, device=device))[1:]
            for _ in range(4)
        ]
        assert_close(runs[1:], runs[:1] * 3, rtol=0, atol=0)


def test_an_abandoned_draw_and_a_changing_plan():
    code = """
        from devicehub.plugin import check_plans

        x = torch.ones(4, device=device)
        for draw in (x.uniform_, x.normal_):
            runs = {(torch.manual_seed(0), draw().sum().item())[1] for _ in range(4)}
            assert len(runs) == 1, draw

        check_plans()
        with pytest.raises(RuntimeError, match="aten::neg.* depends on earlier calls"):
            for _ in range(9):
                x.neg()
    """
    run_on("fickle", code, {"fallback": "allow"}, env=environment_with_test_plugins())
