"""What a call costs in CANN calls, read from the emulator's trace."""

from collections import Counter

import pytest
from devicehub_npu import emulate
from npu.traces import names, trace_of
from processes import run_on

PROGRAM = """
    import torch.nn.functional as F

    x, y = torch.randn(4, 8).to(device), torch.randn(4, 8).to(device)
    image, weight = torch.randn(2, 4, 5, 5).to(device), torch.randn(4, 4, 3, 3).to(device)
    results = []

    def section(function, repeats=10):
        for _ in range(3):
            results.append(function())
        torch.npu.Event().record()
        for _ in range(repeats):
            results.append(function())
        torch.npu.Event().record()

    section(lambda: x + y)
    section(lambda: x.mul_(1.0))
    section(lambda: torch.cat([x, y]))
    section(lambda: F.batch_norm(image, None, None, training=True))
    section(lambda: torch.rand_like(x))
    section(lambda: (x @ y.T, F.conv2d(image, weight)), 1)
    torch.npu.matmul.allow_hf32, torch.npu.conv.allow_hf32 = True, False
    section(lambda: (x @ y.T, F.conv2d(image, weight)), 1)
"""


@pytest.fixture(scope="module")
def trace():
    return trace_of(PROGRAM)


@pytest.fixture(scope="module")
def sections(trace):
    marks = [index for index, line in enumerate(trace) if line["call"] == "aclrtRecordEvent"]
    return [
        [line for line in trace[start:end] if "Event" not in line["call"]]
        for start, end in zip(marks[::2], marks[1::2], strict=True)
    ]


def calls(section):
    return Counter(names(section))


def test_a_repeated_call_is_one_launch_and_a_rebind_for_each_new_address(sections):
    assert calls(sections[0]) == {"aclnnAdd": 10, "aclSetTensorAddr": 10}
    assert calls(sections[1]) == {"aclnnMuls": 10}
    assert calls(sections[2]) == {"aclnnCat": 10, "aclSetTensorAddr": 10}


def test_every_step_of_a_longer_plan_is_kept(sections):
    launches = {"aclnnBatchNorm", "aclnnAdds", "aclnnRsqrt"}
    assert set(calls(sections[3])) == {*launches, "aclSetTensorAddr"}


def test_a_random_operator_plans_each_draw_and_leaks_no_descriptor(sections):
    counted = calls(sections[4])
    assert counted["aclnnInplaceUniformGetWorkspaceSize"] == 10
    assert counted["aclCreateTensor"] == counted["aclDestroyTensor"] == 10


def test_the_hf32_switches_reach_plans_made_before(sections):
    def math_types(section):
        return [line["args"][-1] for line in section if "args" in line]

    assert math_types(sections[5]) == [0, 3]
    assert math_types(sections[6]) == [3, 0]


def test_no_cann_call_failed(trace):
    assert [line for line in trace if line["status"] != 0] == []


def test_deterministic_mode_reaches_cann_and_gets_executors_of_its_own():
    code = """
        import ctypes
        from devicehub_npu import emulate

        cann = ctypes.CDLL(emulate.installation() / "lib64/libascendcl.so")
        x, option = torch.ones(4, device=device), ctypes.c_int64()
        for deterministic in (False, True, False):
            torch.use_deterministic_algorithms(deterministic)
            for _ in range(4):
                x.sum()
            assert cann.aclrtGetSysParamOpt(0, ctypes.byref(option)) == 0
            assert option.value == deterministic
    """
    calls = names(trace_of(code))
    turned_on = calls.index("aclrtSetSysParamOpt")
    assert calls.count("aclrtSetSysParamOpt") == calls.count("aclrtCtxSetSysParamOpt") == 2
    assert "aclnnReduceSumGetWorkspaceSize" in calls[turned_on:]


@pytest.mark.parametrize("shown", ["", "-1"])
def test_a_worker_that_is_shown_no_card_can_import_torch(shown):
    code = """

        assert not torch.npu.is_available() and torch.ones(2).sum() == 2
        with pytest.raises(RuntimeError, match="has 0 card"):
            torch.ones(2, device="npu")
    """
    run_on("npu", code, env={**emulate.environment(), "ASCEND_RT_VISIBLE_DEVICES": shown})
