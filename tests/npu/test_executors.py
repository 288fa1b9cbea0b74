"""How the plugin keeps CANN's executors, and does without them."""

from collections import Counter

import pytest
import torch
from devicehub_npu import faults, library
from emulator import client
from npu.kernel_checks import check
from npu.traces import names, trace_of
from on_device import checked_plans

from devicehub.plugin import forget_plans

pytestmark = pytest.mark.devices("npu")

PROGRAM = """

    x = torch.rand(4, 12).to(device)
    wide = x.double()
    results = [(x.neg(), wide.abs(), x[:, 4:8].sin(), torch._foreach_norm([x])) for _ in range(6)]
    assert [each.tolist() for each in results[-1][:3]] == [each.tolist() for each in results[0][:3]]
"""


@pytest.fixture(scope="module")
def trace():
    return trace_of(PROGRAM)


def named(trace, name):
    return [line for line in trace if line["call"] == name]


def test_a_kept_executor_has_its_launch_record(trace):
    assert len(named(trace, "aclnnNegGetWorkspaceSize")) == 2
    assert len(named(trace, "aclnnNeg")) == 6
    assert not any(line.get("rebuilt") for line in trace)


def test_cann_is_asked_once_to_repeat_what_it_will_not(trace):
    (refusal,) = [line for line in trace if line["status"]]
    assert "aclnnAbs" in refusal["error"]
    assert len(named(trace, "aclnnAbsGetWorkspaceSize")) == len(named(trace, "aclnnAbs"))


def test_a_scalar_takes_an_index(trace):
    rebinds = named(trace, "aclSetTensorAddr")
    assert {line["index"] for line in rebinds if line["op"] == "aclnnForeachNorm"} == {2}


def test_a_slice_is_described_with_the_storage_that_it_was_cut_from(trace):
    assert {tuple(line["args"][0]["storage"]) for line in named(trace, "aclnnSin")} == {(48,)}


@pytest.mark.parametrize(
    ("options", "variables"),
    [({"keep_executors": False}, {}), ({}, {"DEVICEHUB_KEEP_EXECUTORS": "0"})],
)
def test_with_no_executor_kept_each_call_is_the_plain_two_phases(options, variables):
    trace = trace_of(PROGRAM, options, variables)
    calls = Counter(names(trace))
    assert not calls.keys() & {"aclSetAclOpExecutorRepeatable", "aclSetTensorAddr"}
    assert calls["aclnnNeg"] == 6
    cached = [line.get("cached", False) for line in named(trace, "aclnnNegGetWorkspaceSize")]
    assert cached == [False] + [True] * 5


def test_a_plan_for_a_slice_does_not_outlive_the_size_of_its_storage(device):
    large, small = torch.rand(8, 6).to(device), torch.rand(15).to(device)
    with checked_plans():
        for storage in (large, large, large, small):
            view = storage.as_strided((3, 3), (6, 1))
            torch.testing.assert_close(view.neg().cpu(), -view.cpu())


def test_clipping_gradients_again_and_again(device):
    def clip(*gradients):
        parameters = [torch.zeros_like(each, requires_grad=True) for each in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        return torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)

    check("aten::_foreach_norm.Scalar", clip, torch.randn(3, 4), torch.randn(5), torch.randn(2))


@pytest.mark.parametrize("function", [torch.neg, torch.logit], ids=["hand-written", "generated"])
def test_an_executor_that_refuses_to_repeat_is_not_leaked(device, function):
    x = torch.rand(7, 3)
    on_device = x.to(device)
    forget_plans()
    on_device.abs()  # the plans go at the next call
    before = faults.live().executors
    with faults.failing("aclSetAclOpExecutorRepeatable:1+") as fault:
        results = [function(on_device) for _ in range(5)]
    assert fault.hit and faults.live().executors == before
    torch.testing.assert_close(results[-1].cpu(), function(x))


def test_the_plugin_knows_each_operator_that_is_generated_in_any_release():
    code = "print(*(name for name, op in operators().items() if op['generated']))"
    generated = {
        name
        for release in ("8.5", "9.1")
        for name in client.in_fresh_process(code, f"cann={release}").stdout.split()
    }
    assert len(generated) > 50
    assert [op.name for op in library.operators() if op.generated != (op.name in generated)] == []


def test_calls_past_known_limits_are_never_sent():
    code = """
        import torch.nn.functional as F

        x = torch.rand(1, 2, 6, 6).to(device).requires_grad_()
        one, first = torch.ones(1, device=device), torch.zeros(1, dtype=torch.long, device=device)
        F.max_pool2d(x.half(), 2).sum().backward()
        F.max_pool2d(x, 2, dilation=2).sum().backward()
        F.group_norm(x, 1, eps=0.0)
        one.bfloat16().put_(first, one.bfloat16(), accumulate=True)
        one.scatter_add(0, first[0], one)
        F.interpolate(x.detach().byte(), scale_factor=2, mode="nearest-exact")
        F.interpolate(x.detach().double(), scale_factor=2, mode="bilinear")
        torch.ops.npu.npu_rms_norm(one, one, -0.5)
        torch.ops.npu.npu_add_rms_norm(one, one, one, -0.5)
    """
    lines = trace_of(code, {"fallback": "allow"})
    assert [line for line in lines if line["status"] and "Workspace" in line["call"]] == []
