"""Executors that are launched again: their two kinds, what does not repeat, and CANN's cache."""

import pytest
from emulator import client
from emulator.client import CannError, Plan, Tensor, call, in_fresh_process, launch, library
from processes import json_lines


def kept(name, *arguments):
    plan = Plan(name, *arguments)
    call("aclSetAclOpExecutorRepeatable", plan)
    return plan


class Scaling:
    """A generated operator with two inputs, a list of scalars and two outputs."""

    def __init__(self):
        self.x, self.y = [Tensor.of([1]), Tensor.of([2])], [Tensor([1]), Tensor([1])]
        self.outputs = client.convert("aclTensorList*", self.y)
        self.plan = kept("aclnnForeachMulScalarList", self.x, [10.0, 100.0], self.outputs)
        self.other = Tensor.of([7])

    def result(self):
        self.plan.launch()
        return self.other.read()


def test_a_hand_written_executor_ignores_the_index():
    x, y, other = Tensor.of([3]), Tensor([1]), Tensor([1])
    plan = kept("aclnnNeg", x, y)
    call("aclSetTensorAddr", plan, 99, y, other.address)
    plan.launch()
    assert other.read() == -3


@pytest.mark.parametrize(
    ("function", "index", "through_the_list"),
    [
        ("aclSetTensorAddr", 4, False),
        ("aclSetOutputTensorAddr", 1, False),
        ("aclSetDynamicTensorAddr", 2, True),
        ("aclSetDynamicOutputTensorAddr", 0, True),
    ],
)
def test_a_generated_executor_takes_one_index_and_no_other(function, index, through_the_list):
    scaling = Scaling()
    tensor = (1, scaling.outputs) if through_the_list else (scaling.y[1],)
    for wrong in set(range(6)) - {index}:
        with pytest.raises(CannError, match=f"is number {index} .*, not number {wrong}"):
            call(function, scaling.plan, wrong, *tensor, scaling.other.address)
    call(function, scaling.plan, index, *tensor, scaling.other.address)
    assert scaling.result() == 200


def test_an_output_is_not_among_the_inputs():
    scaling = Scaling()
    with pytest.raises(CannError, match="not among those"):
        call("aclSetInputTensorAddr", scaling.plan, 3, scaling.y[0], scaling.other.address)


def test_an_absent_tensor_takes_an_index():
    grad, cos, sin, out = (Tensor([1, 1, 1, 4]) for _ in range(4))
    plan = kept("aclnnRotaryPositionEmbeddingGrad", grad, cos, sin, None, 0, out, None, None)
    with pytest.raises(CannError, match="is number 4"):
        call("aclSetTensorAddr", plan, 3, out, out.address)


@pytest.mark.parametrize(("release", "generated"), [("8.5", True), ("9.0", False)])
def test_an_operators_kind_depends_on_the_release(release, generated):
    code = """
        start()
        a, b, y, total = (Tensor([1, 8]) for _ in range(4))
        plan = Plan("aclnnAddRmsNorm", a, b, Tensor([8]), 1e-6, y, Tensor([1, 1]), total)
        call("aclSetAclOpExecutorRepeatable", plan)
        call("aclSetTensorAddr", plan, 0, y, total.address)
    """
    done = in_fresh_process(code, f"cann={release}", check=False)
    assert ("is number 3" in done.stderr, done.returncode) == (generated, generated)


def test_a_generated_operator_takes_strided_inputs_but_not_outputs():
    gaps = {"storage": [4], "strides": [2]}
    launch("aclnnLogit", Tensor([2], **gaps), -1, Tensor([2]))
    with pytest.raises(CannError, match="as if it were"):
        Plan("aclnnLogit", Tensor([2]), -1, Tensor([2], **gaps))


RUN_ONCE = {
    "on the AI CPU": lambda: ("aclnnNeg", Tensor([2], "float64"), Tensor([2], "float64")),
    "random": lambda: ("aclnnInplaceUniform", Tensor([2]), 0, 1, 0, 0),
    "a copy onto itself": lambda: ("aclnnInplaceCopy", *[Tensor([2])] * 2),
}


@pytest.mark.parametrize("make", RUN_ONCE.values(), ids=RUN_ONCE)
def test_some_calls_do_not_repeat(make):
    plan = Plan(*make())
    with pytest.raises(CannError, match=r"^561000.*does not repeat"):
        call("aclSetAclOpExecutorRepeatable", plan)
    plan.launch()
    with pytest.raises(CannError, match="destroyed"):
        plan.launch()


def test_a_hit_in_the_cache_does_not_repeat_unless_the_cache_is_bypassed():
    arguments = "aclnnNeg", Tensor([1, 2, 3, 5]), Tensor([1, 2, 3, 5])
    library().UnInitPTACacheThreadLocal()
    kept(*arguments).launch()
    launch(*arguments)
    with pytest.raises(CannError, match=r"^561000.*cache"):
        kept(*arguments)
    library().InitPTACacheThreadLocal()
    kept(*arguments)


def test_the_trace_shows_the_cache_the_index_and_the_frozen_determinism(tmp_path):
    code = """
        start()
        x, y = Tensor([2]), Tensor([2])
        launch("aclnnNeg", x, y), launch("aclnnNeg", x, y)
        call("aclrtSetSysParamOpt", 0, 1)
        launch("aclnnNeg", x, y)
        library().InitPTACacheThreadLocal()
        plan = Plan("aclnnNeg", x, y)
        library().UnInitPTACacheThreadLocal()
        call("aclSetAclOpExecutorRepeatable", plan)
        call("aclrtSetSysParamOpt", 0, 0)
        call("aclSetTensorAddr", plan, 1, y, x.address)
        plan.launch()
    """
    in_fresh_process(code, f"trace={tmp_path / 'trace'}")
    lines = json_lines(tmp_path / "trace")

    def column(name, key):
        return [line.get(key, False) for line in lines if line["call"] == name]

    assert column("aclnnNegGetWorkspaceSize", "cached") == [False, True, False, False]
    assert column("aclnnNeg", "deterministic") == [False, False, True, True]
    assert column("aclnnNeg", "rebuilt") == [False, False, False, True]
    assert column("aclSetTensorAddr", "index") == [1]
