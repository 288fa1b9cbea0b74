"""Fault injection."""

import contextlib

import pytest
from devicehub_npu import emulate
from devicehub_npu.faults import failing, live
from emulator import client
from emulator.client import CannError, Plan, Tensor, call, in_fresh_process, launch, make, new_event


def step():
    x = Tensor.of([1])
    launch("aclnnInplaceMuls", x, 2)
    return x.read()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("allocation:2", "^207001: aclrtMalloc"),
        ("copy:3", "aclrtMemcpy"),
        ("launch:2", r"aclnnInplaceMuls \("),
        ("sync:2", "aclrtSynchronizeDevice"),
        ("kernel:2", "aclrtSynchronizeDevice.*aclnnInplaceMuls failed on its stream"),
        ("aclnnInplaceMulsGetWorkspaceSize:2", "GetWorkspaceSize"),
    ],
)
def test_the_nth_of_a_kind_fails_once(fault, message):
    with failing(fault):
        assert step() == 2
        with pytest.raises(CannError, match=f"{message}.*injected fault"):
            step()
        assert step() == 2


def test_a_plus_fails_all_that_follow():
    with failing("allocation:2+"):
        assert step() == 2
        for _ in range(2):
            with pytest.raises(CannError, match="aclrtMalloc"):
                step()
    assert step() == 2


def test_each_call_can_fail_in_turn_and_tells_its_name():
    x, hits = Tensor([1]), []
    while not hits or hits[-1]:
        with failing(f"call:{len(hits) + 1}") as fault, contextlib.suppress(CannError):
            call("aclrtFree", make("aclrtMalloc", 8, 0))
            launch("aclnnInplaceMuls", x, 2)
            x.read()
        hits.append(fault.hit)
    assert hits == [
        *("aclrtMalloc", "aclCreateScalar", "aclnnInplaceMulsGetWorkspaceSize"),
        *("aclnnInplaceMuls", "aclrtSynchronizeDevice", "aclrtMemcpy", None),
    ]


def test_a_lost_card_stays_lost_and_spares_the_other():
    event = new_event()
    with failing("card:2") as fault:
        assert step() == 2
        for use in [step, step, lambda: call("aclrtSynchronizeEvent", event)]:
            with pytest.raises(CannError, match=r"^507010.*card 0 is lost"):
                use()
        call("aclrtSetDevice", 1)
        assert step() == 2
    assert fault.hit == "aclnnInplaceMuls"
    call("aclrtSetDevice", 0)
    assert step() == 2


@pytest.mark.parametrize(
    ("count", "create", "destroy"),
    [
        ("device_allocations", lambda: make("aclrtMalloc", 8, 0), "aclrtFree"),
        ("pinned_allocations", lambda: make("aclrtMallocHost", 8), "aclrtFreeHost"),
        ("descriptors", lambda: Tensor([1]), "aclDestroyTensor"),
        ("executors", lambda: Plan("aclnnInplaceZero", Tensor([1])), "aclDestroyAclOpExecutor"),
        ("events", lambda: make("aclrtCreateEvent"), "aclrtDestroyEvent"),
        ("streams", lambda: client.new_stream(), "aclrtDestroyStream"),
    ],
)
def test_what_is_not_released_is_counted(count, create, destroy):
    before = getattr(live(), count)
    handle = create()
    with failing("release:1"), pytest.raises(CannError, match=destroy):
        call(destroy, handle)
    assert getattr(live(), count) == before + 1
    call(destroy, handle)
    assert getattr(live(), count) == before


def test_a_failed_launch_spends_its_executor():
    before = live().executors
    with failing("launch:1"), pytest.raises(CannError):
        step()
    assert live().executors == before


@pytest.mark.parametrize(
    "fault", ["launch", "launch:0", "launch:-1", "lunch:1", "launch:+", "+", ""]
)
def test_a_fault_must_be_well_formed(fault):
    kinds = ", ".join(emulate.FAULT_KINDS)  # those that the command line offers
    with pytest.raises(ValueError, match=f"KIND:N.* of {kinds}, or a function"), failing(fault):
        pass


def test_the_settings_can_fail_initialisation():
    done = in_fresh_process("call('aclInit', None)", "fail=aclInit:1", check=False)
    assert "aclInit (emulated): injected fault" in done.stderr


def test_a_fault_that_never_happens_is_mentioned():
    assert "aclrtMaloc:1 never happened" in in_fresh_process("start()", "fail=aclrtMaloc:1").stderr
