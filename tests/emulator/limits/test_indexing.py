"""What an A2 refuses, overwrites and does not repeat, among indexing and reductions."""

import numpy as np
import pytest
from emulator import client
from emulator.client import Plan, Tensor, bfloats, check_refusal, in_fresh_process, launch, longs
from witness import evidence


def complexes(*shape):
    return Tensor(shape, "complex64")


REFUSED = {
    "Scatter": (lambda: (Tensor([]), 0, longs(1), Tensor([1]), 0, Tensor([])), "differ in rank"),
    "ScatterAdd": (lambda: (Tensor([2]), 0, longs(), Tensor([]), Tensor([2])), "differ in rank"),
    "InplaceScatterValue": (lambda: (Tensor([2]), 0, longs(), 1, 0), "differ in rank"),
    "InplacePut": (lambda: (bfloats(2), longs(1), bfloats(1), True), "accumulate"),
    "Index": (lambda: (Tensor([2, 2]), [longs(1), Tensor([1], "int32")], Tensor([1])), "one dtype"),
    "Gather": (lambda: (Tensor([2]), 0, longs(1), Tensor([1], "float16")), "differ in dtype"),
    "EmbeddingRenorm": (lambda: (Tensor([2]), longs(1), 1, 2), "2 to 2 dimensions"),
    "ReduceSum": (lambda: (complexes(0), [0], False, 16, complexes()), "empty"),
    "ReduceNansum": (lambda: (Tensor([2]), [0], False, 9, longs()), "can't be cast"),
    "Mean": (lambda: (complexes(2), [0], False, 0, Tensor([])), "can't be cast"),
    "VarMean": (lambda: (bfloats(2), [0], 1, False, bfloats(), bfloats()), "must have a dtype"),
    "Renorm": (lambda: (Tensor([2]), 2.0, 0, 1.0, Tensor([2])), "2 to 8 dimensions"),
    "Median": (lambda: (bfloats(3, 1), bfloats()), "^161002.*one element"),
    "MedianDim": (lambda: (bfloats(1, 3), 0, False, bfloats(3), longs(3)), "^161002.*one element"),
    "Kthvalue": (lambda: (bfloats(1), 1, 0, False, bfloats(), longs()), "^561103.*one element"),
    "Cummax": (lambda: (Tensor([]), 0, Tensor([]), longs()), "1 to 8 dimensions"),
    "Sort": (
        lambda: (Tensor([2], "float64"), True, 0, False, Tensor([2], "float64"), longs(2)),
        "must have a dtype",
    ),
    "Unique2": (
        lambda: (Tensor([2]), True, False, True, Tensor([2]), longs(0), longs(2)),
        "the inverse",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_phase_one_refuses(name):
    arguments, message = REFUSED[name]
    check_refusal(message, f"aclnn{name}", *arguments())


def test_what_only_cann_85_refuses():
    code = """
        start()
        for arguments in [
            ("aclnnLinalgVectorNorm", Tensor([2]), 4.0, [0], False, 0, Tensor([])),
            ("aclnnLinalgVectorNorm", Tensor([2]), 2.0, [0], False, 1, Tensor([], "float16")),
            ("aclnnProdDim", Tensor([]), -1, False, 0, Tensor([])),
        ]:
            try:
                Plan(*arguments)
            except CannError:
                print("refused")
    """
    assert in_fresh_process(code, "cann=8.5").stdout.count("refused") == 3
    assert in_fresh_process(code, "cann=9.0").stdout.count("refused") == 0


def first_row():
    return Tensor([1, 2], "int64", storage=[1], strides=[1, 0], address=Tensor.of([0, 0]).address)


OVERWRITING = {
    "IndexCopy": lambda source: (Tensor.of([0], "int64"), source),
    "IndexAdd": lambda source: (Tensor.of([0], "int64"), source, 1),
    "ScatterAdd": lambda source: (first_row(), source),
}


@pytest.mark.parametrize("name", OVERWRITING)
def test_the_input_is_overwritten(name):
    x, out = Tensor.of(np.zeros((2, 2))), Tensor([2, 2])
    launch(f"aclnn{name}", x, 0, *OVERWRITING[name](Tensor.of([[1, 2]])), out)
    assert x.read().tolist() == out.read().tolist() == [[1, 2], [0, 0]]


def put(x, indices, shape, accumulate=False):
    return "aclnnIndexPutImpl", x, indices, Tensor(shape, x.dtype), accumulate, False


REPEATS = {
    "scatter": (False, lambda: ("aclnnInplaceScatterValue", Tensor([2]), 0, longs(1), 1, 0)),
    "put in place": (False, lambda: put(Tensor([2]), [longs(1)], [1])),
    "put in a cast": (True, lambda: put(Tensor([2], "float16"), [longs(1)], [1], True)),
    "put in a transpose": (True, lambda: put(Tensor([2, 2]), [Tensor([0]), longs(1)], [2, 1])),
    "index": (True, lambda: ("aclnnIndex", Tensor([2, 2]), [longs(2), longs(2)], Tensor([2]))),
    "broadcast index": (
        False,
        lambda: ("aclnnIndex", Tensor([2, 2]), [longs(2), longs(1)], Tensor([2])),
    ),
    "cumsum": (True, lambda: ("aclnnCumsum", longs(2), 0, 0, Tensor([2]))),
    "cumsum of int64": (False, lambda: ("aclnnCumsum", Tensor([2]), 0, 9, longs(2))),
    "sum of a scalar": (False, lambda: ("aclnnReduceSum", Tensor([]), [], False, 0, Tensor([]))),
    "sort of int64": (False, lambda: ("aclnnSort", longs(2), True, 0, False, longs(2), longs(2))),
}


@pytest.mark.parametrize("case", REPEATS)
def test_which_calls_repeat(case):
    repeats, arguments = REPEATS[case]
    client.check_repeating(Plan(*arguments()), repeats)


GATHER_BACKWARD = """
import torch, torch_npu
torch.autograd.set_multithreading_enabled(False)  # its threads can abort the exit

def gradient(device):
    x = torch.arange(24.0).reshape(2, 3, 4).to(device).requires_grad_()
    index = torch.tensor([[[0, 3], [1, 1], [2, 0]]]).to(device).expand(2, 3, 2)
    weights = torch.arange(12.0).reshape(2, 2, 3).to(device)
    x.gather(-1, index).transpose(1, 2).backward(weights)
    return x.grad.cpu()

assert torch.equal(gradient("npu"), gradient("cpu"))
"""


@evidence.needs_wheel
def test_torch_npu_scatters_a_strided_gradient_by_an_expanded_index():
    evidence.emulate("-c", GATHER_BACKWARD)
