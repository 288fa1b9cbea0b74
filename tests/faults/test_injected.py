"""A training step on npu, with each of its CANN calls failing in turn."""

import gc
import itertools
import re

import pytest
import torch
from devicehub_npu.faults import failing, live
from faults.training import FirstStep

from devicehub.plugin import block_launches, forget_plans

pytestmark = pytest.mark.devices("npu")

OPERATOR = r"aten::[\w.]+\((float32|int64|bool)\[[\d, ]*\]"
# The step goes on: without a kept executor, or by asking for the memory again.
SURVIVED = {"aclSetAclOpExecutorRepeatable", "aclrtMallocAlign32"}


@pytest.fixture
def first_step(device):
    first_step = FirstStep(device)
    first_step.reset()  # torch's first optimizer is caught in a cycle, which only gc frees
    return first_step


def sweep(first_step, fault, cold):
    """Yields the function that failed and the error, or None, for each N in ``fault``.

    Whatever ends without an error must be right, the next step too, and nothing may leak.
    """

    def start_afresh():
        first_step.reset()
        if cold:
            forget_plans()
            torch.npu.empty_cache()

    def clean_run():
        start_afresh()
        return first_step.step(), first_step.weights(), live(), torch.npu.memory_allocated()

    gc.collect()
    *_, expected = (clean_run() for _ in range(3))
    for n in itertools.count(1):
        start_afresh()
        error = None
        with failing(fault.format(n)) as injected:
            try:
                loss = first_step.step()
            except RuntimeError as raised:
                error = type(raised), str(raised)
        if injected.hit is None:
            assert error is None
            return
        if error is None:
            assert (loss, first_step.weights()) == expected[:2], injected.hit
        yield injected.hit, error
        after = clean_run()
        if injected.hit == "aclSetAclOpExecutorRepeatable":
            # The call may now be in CANN's cache, and can then not be kept again.
            assert all(map(int.__le__, after[2], expected[2]))
            expected = (*expected[:2], after[2], expected[3])
        assert after == expected, injected.hit


@pytest.mark.parametrize("cold", [True, False], ids=["new plans", "kept plans"])
def test_every_call_fails_with_the_operator_its_arguments_and_canns_message(first_step, cold):
    failed = set()
    for function, error in sweep(first_step, "call:{}", cold):
        failed.add(function)
        if function not in SURVIVED:
            assert error, function
            kind, message = error
            assert kind is torch.AcceleratorError, message
            assert re.search(OPERATOR, message), message
            assert "injected fault" in message
    expected = {"aclnnConvolution", "aclnnLayerNormBackward", "aclrtMemcpy", "aclSetTensorAddr"}
    if cold:
        expected = expected - {"aclSetTensorAddr"} | {"aclCreateTensor", "aclrtMallocAlign32"}
    assert failed >= expected


def test_an_allocation_that_keeps_failing_names_the_operator(first_step):
    ((_, (kind, message)),) = sweep(first_step, "allocation:{}+", cold=True)
    assert kind is torch.OutOfMemoryError
    assert re.search(OPERATOR, message), message


def test_a_late_failure_names_canns_operator_and_how_to_find_ours(first_step):
    outcomes = list(sweep(first_step, "kernel:{}", cold=False))
    assert len(outcomes) > 40
    for operator, (_, message) in outcomes:
        assert operator in message and "block_launches()" in message


def test_with_blocking_launches_a_late_failure_names_our_operator(first_step):
    block_launches()
    try:
        outcomes = list(sweep(first_step, "kernel:{}", cold=False))
    finally:
        block_launches(False)
    named = {operator: re.search(OPERATOR, message)[0] for operator, (_, message) in outcomes}
    assert named["aclnnConvolution"] == "aten::convolution(float32[2, 2, 3, 3]"
    assert named["aclnnGeluV2"] == "aten::gelu(float32[2, 8, 3, 3]"


def test_a_lost_card_is_an_error_at_every_point(first_step):
    outcomes = list(sweep(first_step, "card:{}", cold=False))
    assert len(outcomes) > 40
    assert all(re.search(OPERATOR, message) for _, (_, message) in outcomes)


def test_memory_is_not_freed_under_work_that_could_not_be_waited_for(device):
    torch.npu.empty_cache()
    reserved = torch.npu.memory_reserved()
    kept = torch.zeros(8, device=device)
    kept.copy_(torch.ones(8 << 20, device=device)[:8])
    with failing("sync:1"), pytest.raises(torch.AcceleratorError):
        torch.npu.empty_cache()
    assert kept.tolist() == [1] * 8
    del kept
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == reserved
