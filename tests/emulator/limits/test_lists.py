"""What an A2 makes of lists of tensors and of optimiser steps."""

import numpy as np
import pytest
from emulator.client import CannError, Plan, Tensor, call, check_refusal, in_fresh_process, launch
from witness import evidence


def pair(dtype="float32"):
    return [Tensor([2], dtype)]


def transposed():
    return Tensor([2, 2], strides=[1, 2])


def in_place(name, members, *arguments):
    return f"aclnnForeach{name}", members, *arguments, members


def adam(state=lambda: Tensor([2]), gradient=(2,), step=(1,), amsgrad=False):
    tensors = state(), state(), state(), None, Tensor(gradient), Tensor(step)
    return "aclnnApplyAdamWV2", *tensors, 0.1, 0.9, 0.99, 0, 1e-8, amsgrad, False


def sgd(weight, gradient=None, momentum=0, rate=0.1, nesterov=False):
    lists = [weight], [gradient or Tensor(weight.shape)], []
    return "aclnnFusedSgd", *lists, None, 0, momentum, rate, 0, nesterov, False, False


def update_scale(shape, interval):
    scale, tracker = Tensor(shape), Tensor(shape, "int32")
    return "aclnnAmpUpdateScale", scale, tracker, Tensor(shape), 2, 0.5, interval, scale, tracker


def unscale(gradients):
    return "aclnnForeachNonFiniteCheckAndUnscale", gradients, Tensor([1]), Tensor([1])


REFUSED = {
    "51 members": (lambda: in_place("Neg", pair() * 51), "only 50"),
    "int8 members": (lambda: in_place("Neg", pair("int8")), "INT8"),
    "integer for floats": (lambda: in_place("MulScalarV2", pair(), 2), "number must"),
    "integer weight": (lambda: in_place("LerpScalar", pair(), pair(), 1), "number must"),
    "real for integers": (lambda: in_place("AddScalarV2", pair("int32"), 2.0), "number must"),
    "float32 for float16": (
        lambda: in_place("MulScalarV2", pair("float16"), np.float32(2)),
        "number must",
    ),
    "strided sum": (lambda: in_place("AddListV2", [transposed()], [Tensor([2, 2])], 1.0), "contig"),
    "strided quotient": (lambda: in_place("DivScalarV2", [transposed()], 2.0), "contiguous"),
    "infinite bound": (lambda: in_place("MaximumScalarV2", pair(), -np.inf), "outside the range"),
    "large bound": (lambda: in_place("MinimumScalarV2", pair("float16"), 7e4), "outside the range"),
    "norm's order": (lambda: ("aclnnForeachNorm", pair(), 3.0, [Tensor([])]), "1-norm"),
    "norm's shape": (lambda: ("aclnnForeachNorm", pair(), 2.0, pair()), "^561002"),
    "norm's dtype": (lambda: ("aclnnForeachNorm", pair("float16"), 2.0, [Tensor([])]), "^561002"),
    "copy to integers": (lambda: ("aclnnForeachCopy", pair(), pair("int32")), "casts only"),
    "empty gradient": (lambda: unscale([Tensor([0])]), "^561002.*empty"),
    "mixed gradients": (lambda: unscale(pair() + pair("float16")), "^561002.*differ"),
    "scale of no dimensions": (lambda: update_scale([], 1), "^561002.*shape"),
    "interval": (lambda: update_scale([1], 2**31), "^561002.*interval"),
    "adam's gradient": (lambda: adam(gradient=[1]), "differ"),
    "adam's step": (lambda: adam(step=[2]), "one element"),
    "amsgrad": (lambda: adam(amsgrad=True), "^161001"),
    "sgd's rate": (lambda: sgd(Tensor([2]), rate=-1), "negative"),
    "sgd's buffers": (lambda: sgd(Tensor([2]), momentum=0.9), "go together"),
    "sgd's gradient": (lambda: sgd(Tensor([2]), Tensor([2], "float16")), "differs"),
    "nesterov": (lambda: sgd(Tensor([2]), nesterov=True), "needs momentum"),
    "sgd's strided matrix": (lambda: sgd(transposed()), "only a copy"),
}


@pytest.mark.parametrize(("arguments", "message"), REFUSED.values(), ids=REFUSED)
def test_phase_one_refuses(arguments, message):
    check_refusal(message, *arguments())


def test_adams_step_could_not_be_a_view_before_9_1():
    done = in_fresh_process(
        """
        start()
        tensors = *(Tensor([2]) for _ in range(5)), Tensor([1], storage=[2])
        Plan("aclnnApplyAdamWV2", *tensors, 0.1, 0.9, 0.99, 0, 1e-8, True, False)
        """,
        "cann=9.0",
        check=False,
    )
    assert "storage of its own" in done.stderr


def test_an_update_that_ends_in_a_copy_onto_itself_does_not_repeat():
    for arguments in adam(), sgd(Tensor([2])):
        with pytest.raises(CannError, match="does not repeat"):
            call("aclSetAclOpExecutorRepeatable", Plan(*arguments))
    for arguments in adam(transposed, [2, 2]), sgd(Tensor([2, 2])):
        call("aclSetAclOpExecutorRepeatable", plan := Plan(*arguments))
        call("aclDestroyAclOpExecutor", plan)


def test_a_number_is_rounded_to_float16():
    members = [Tensor.of([6e4], "float16")]
    launch(*in_place("MulScalarV2", members, 1e-8))
    assert members[0].read() == 0


@evidence.needs_wheel
def test_torch_npu_sends_strided_members():
    program = """
import torch, torch_npu
x = torch.tensor([[2.0, 4.0], [6.0, torch.inf]])
assert torch._foreach_mul([x.npu().t()], 2.0)[0].cpu().equal(x.t() * 2)

strided, dense, found = x.npu().t(), x[0].npu(), torch.zeros(1).npu()
torch._amp_foreach_non_finite_check_and_unscale_([strided, dense], found, found + 0.5)
assert found.item() == 1 and dense.tolist() == [1, 2] and strided.cpu().equal(x.t() / 2)
"""
    assert "would update only a copy" in evidence.emulate("-c", program).stderr
    sanitized = evidence.emulate("-c", program, options=["--sanitize"], check=False)
    assert sanitized.returncode and "would update only a copy" in sanitized.stderr
