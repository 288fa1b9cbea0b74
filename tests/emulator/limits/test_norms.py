"""What an A2 refuses, or will not repeat, of norms, losses, random numbers and the LSTM cell."""

import numpy as np
import pytest
from emulator import client
from emulator.client import NCHW, Plan, Tensor, check_refusal, check_repeating, launch, longs

ALL = [True] * 3


def floats(*shapes):
    return [Tensor(shape) for shape in shapes]


def half(*shape):
    return Tensor(shape, "float16")


def group_norm(eps=1e-5, statistics="float32"):
    outputs = Tensor([1, 2]), Tensor([1, 1], statistics), Tensor([1, 1], statistics)
    return "aclnnGroupNorm", Tensor([1, 2]), None, None, 1, 2, 1, 1, eps, *outputs


def group_norm_backward(channels, groups):
    inputs = floats([1, channels], [1, channels], [1, groups], [1, groups], [channels])
    outputs = floats([1, channels], [channels], [channels])
    return "aclnnGroupNormBackward", *inputs, 1, channels, 1, groups, ALL, *outputs


def batch_norm(shape=(2, 3), running="float32", training=True, out="float32"):
    inputs = Tensor(shape), None, None, Tensor([3], running), Tensor([3], running)
    return "aclnnBatchNorm", *inputs, training, 0.1, 1e-5, Tensor(shape, out), *floats([3], [3])


def layer_norm(weight, bias):
    return "aclnnLayerNorm", half(2), [2], weight, bias, 1e-5, half(2), None, None


def rms_norm(gamma, eps):
    return "aclnnRmsNorm", Tensor([2]), gamma, eps, *floats([2], [1])


def add_layer_norm(second, gamma):
    results = floats([2], [1], [1], [2])
    return "aclnnAddLayerNorm", Tensor([2]), second, gamma, gamma, None, 1e-5, True, *results


def lstm(weight=(4, 1), state="float32", sizes=None):
    first = [Tensor([1, 1, 1], state), Tensor([1, 1, 1], state)]
    inputs = Tensor([1, 1, 1]), list(floats(weight, [4, 1])), first, sizes
    results = *floats([1, 1, 1], [1, 1, 1], [1, 1, 1]), *[None] * 7
    return "aclnnLSTM", *inputs, False, 1, 0.0, False, False, False, *results


def nll_loss(target, weight):
    return "aclnnNLLLoss", Tensor([2, 3]), target, weight, 1, -100, *floats([], [])


def ctc_loss(length):
    outputs = floats([1], [1, 1, (2 * length + 8) // 8 * 8])
    return "aclnnCtcLoss", Tensor([1, 1, 2]), longs(length), [1], [length], 0, False, *outputs


def image():
    return Tensor([1, 1, 1, 2], format=NCHW)


REFUSED = {
    "group norm's eps": (lambda: group_norm(eps=0), "positive"),
    "group norm's statistics": (lambda: group_norm(statistics="float16"), "differ in dtype"),
    "a large group": (lambda: group_norm_backward(8001, 1), "too many channels"),
    "many channels": (lambda: group_norm_backward(240002, 120001), "too many channels"),
    "batch norm's format": (lambda: batch_norm([2, 3, 1, 1, 1]), "NCDHW"),
    "batch norm's output": (lambda: batch_norm(out="float16"), "differ in dtype"),
    "layer norm's parameters": (lambda: layer_norm(half(2), Tensor([2])), "differ in dtype"),
    "RMS norm's weight": (lambda: rms_norm(half(2), 0), "differ in dtype"),
    "RMS norm's eps": (lambda: rms_norm(Tensor([2]), -1), "^561002"),
    "a residual's shape": (lambda: add_layer_norm(*floats([1], [2])), "differ in shape"),
    "a mixed residual's weight": (lambda: add_layer_norm(half(2), half(2)), "differ in dtype"),
    "a residual's weight": (lambda: add_layer_norm(*floats([2], [1])), "^561002.*last sizes"),
    "class weights": (lambda: nll_loss(longs(2), half(3)), "differ in dtype"),
    "classes": (lambda: nll_loss(longs(3), Tensor([3])), r"shape \[2\]"),
    "a reduced loss": (lambda: ("aclnnMseLoss", *floats([2], [2]), 1, Tensor([1])), r"shape \[\]"),
    "a mixed gradient": (
        lambda: ("aclnnMseLossBackward", *floats([], [2]), half(2), 1, Tensor([2])),
        "differ in dtype",
    ),
    "a weight's shape": (
        lambda: ("aclnnBinaryCrossEntropy", *floats([2], [2], [1]), 1, Tensor([])),
        "differ in shape",
    ),
    "a weight's format": (
        lambda: (
            "aclnnBinaryCrossEntropyBackward",
            image(),
            image(),
            image(),
            Tensor([2]),
            0,
            image(),
        ),
        "differ in format",
    ),
    "a missing gradient": (
        lambda: (
            *(
                "aclnnThnnFusedLstmCellBackward",
                Tensor([1, 1]),
                None,
                *floats([1, 1], [1, 1], [1, 4]),
            ),
            *(False, *floats([1, 4], [1, 1], [4])),
        ),
        "^161001",
    ),
    "a weight of another width": (lambda: lstm(weight=[4, 2]), "list 1 has the wrong"),
    "a state of another dtype": (lambda: lstm(state="float16"), "dtypes differ"),
    "packed rows with three axes": (lambda: lstm(sizes=longs(1)), "two dimensions with"),
    "real bounds": (lambda: ("aclnnInplaceUniform", Tensor([2]), 1, 0, 0, 0), "above"),
    "whole bounds": (lambda: ("aclnnInplaceRandom", Tensor([2]), 1, 1, 0, 0), "not below"),
    "few categories": (
        lambda: ("aclnnMultinomial", Tensor([2]), 3, False, 0, 0, longs(3)),
        "3 of 2",
    ),
    "a long mask": (
        lambda: ("aclnnDropoutGenMaskV2", [8], 0.5, 0, 0, 0, Tensor([32], "uint8")),
        "16 bytes",
    ),
    "a short mask": (
        lambda: ("aclnnDropoutDoMask", Tensor([8]), Tensor([1], "uint8"), 0.5, Tensor([8])),
        "16 bytes",
    ),
}


@pytest.mark.parametrize(("arguments", "message"), REFUSED.values(), ids=REFUSED)
def test_phase_one_refuses(arguments, message):
    check_refusal(message, *arguments())


REPEATS = {
    "batch norm with float32 statistics": (batch_norm, False),
    "batch norm with half statistics": (lambda: batch_norm(running="float16"), True),
    "batch norm in evaluation": (lambda: batch_norm(training=False), True),
    "a short CTC target": (lambda: ctc_loss(1), True),
    "a long CTC target": (lambda: ctc_loss(1001), False),
    "a draw": (lambda: ("aclnnInplaceUniform", Tensor([2]), 0, 1, 0, 0), False),
}


@pytest.mark.parametrize("case", REPEATS)
def test_which_calls_repeat(case):
    arguments, repeats = REPEATS[case]
    check_repeating(Plan(*arguments()), repeats)


def test_random_integers_are_floats_cut_toward_zero():
    drawn = longs(4000)
    launch("aclnnInplaceRandom", drawn, -2, 2, 0, 0)
    values, counts = np.unique(drawn.read(), return_counts=True)
    assert values.tolist() == [-1, 0, 1] and counts[1] > 1800


def test_the_oldest_release_broadcasts_only_dense_operands_of_smooth_l1():
    code = """
        start()
        strided = Tensor([2], storage=[4], strides=[2])
        Plan("aclnnSmoothL1Loss", strided, Tensor([1]), 0, 1, Tensor([2]))
    """
    assert "must be contiguous" in client.in_fresh_process(code, "cann=8.5", check=False).stderr


def test_a_whole_number_does_not_round_up_to_its_bound():
    x = Tensor([20_000], "float16")
    launch("aclnnInplaceRandom", x, 0, 32752, 1, 0)
    assert 32_000 < x.read().max() < 32752
