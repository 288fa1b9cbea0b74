"""What an A2 refuses of the fused loss, routing, quantization and Fourier transforms."""

import re

import processes
import pytest
from emulator import client
from emulator.client import CannError, Tensor, check_refusal, longs
from witness import evidence


def loss(target, reduction=b"mean", smoothing=0):
    outputs = map(Tensor, ([1], [2, 3], [0], [0]))
    options = reduction, -100, smoothing, 0, False
    return "aclnnCrossEntropyLoss", Tensor([2, 3]), target, None, *options, *outputs


def routing(experts=4, span=(0, 4), rows=(6, 8)):
    inputs = Tensor([3, 8]), Tensor([3, 2], "int32"), None, None
    outputs = Tensor(rows), Tensor([6], "int32"), longs(span[1] - span[0]), Tensor([6])
    return "aclnnMoeInitRoutingV3", *inputs, -1, -1, experts, 0, 1, True, -1, span, 0, *outputs


def anti_quant(dtype, columns):
    out = Tensor([2, 4], "float16")
    return "aclnnAscendAntiQuant", Tensor([2, 4], dtype), Tensor([columns]), None, 1, False, out


def stft(dtype="float32", size=4):
    return "aclStft", Tensor([8], dtype), None, Tensor([3, 3, 2]), size, 2, 4, False, True, False


REFUSED = {
    "narrow classes": (lambda: loss(Tensor([2], "int32")), "INT64"),
    "too many classes": (lambda: loss(longs(3)), "^561002.*a target for each row"),
    "a reduction": (lambda: loss(longs(2), b"batchmean"), "no reduction"),
    "smoothing": (lambda: loss(longs(2), smoothing=2), "from 0 to 1"),
    "a range of experts": (lambda: routing(span=(0, 5)), "no range"),
    "many experts": (lambda: routing(10241, (0, 10241)), "no range"),
    "routed rows": (lambda: routing(rows=(3, 8)), r"shape \[6, 8\]"),
    "packed numbers": (lambda: anti_quant("int32", 1), r"shape \[2, 32\]"),
    "a scale for each row": (lambda: anti_quant("int8", 2), "for each column"),
    "a half-precision signal": (lambda: stft("float16"), "dtype among"),
    "one side of a complex signal": (lambda: stft("complex64"), "both sides"),
    "a long frame": (lambda: stft(size=9), "fit a frame"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_it_refuses(case):
    arguments, message = REFUSED[case]
    check_refusal(message, *arguments())


def lacking():
    source = (processes.ROOT / "plugins/npu/emulator/opapi/lacking.cpp").read_text()
    return [f"aclnn{name}" for name in re.findall(r"^LACKS\((\w+)\)", source, re.M)]


def test_an_operator_that_it_lacks_says_so():
    assert len(lacking()) > 50
    for name in lacking():
        with pytest.raises(CannError, match=f"{name} .*the emulator lacks it"):
            client.call(f"{name}GetWorkspaceSize")


@evidence.needs_shared
def test_it_claims_no_operator_that_an_a2_lacks():
    assert [
        name for name in lacking() if evidence.documents().get(name, {}).get("a2") is False
    ] == []
