"""What an A2 refuses of arithmetic and data movement, and what it makes of a number."""

import numpy as np
import pytest
from emulator import client
from emulator.client import NCHW, CannError, Plan, Tensor, in_fresh_process, launch
from witness import evidence


def two(dtype="float32"):
    return Tensor([2], dtype)


def retyped(shape, code, monkeypatch):
    """A tensor of a 16-bit dtype that the client has no name for."""
    monkeypatch.setitem(client.DTYPES, "uint16", code)
    return Tensor(shape, "uint16")


UINT16, BFLOAT16 = 7, 27

REFUSED = {
    "rounding mode": (lambda _: ("aclnnDivMod", two(), two(), 3, two()), "rounding mode"),
    "lerp": (lambda _: ("aclnnLerp", two(), two(), two("float16"), two()), "dtypes differ"),
    "lerps": (lambda _: ("aclnnLerps", two(), two("float16"), 0.5, two()), "dtypes differ"),
    "power": (lambda _: ("aclnnPowTensorTensor", *[two("bool")] * 3), "both operands"),
    "xlogy": (lambda _: ("aclnnXLogYTensor", *[two("float64")] * 3), "DOUBLE"),
    "fill": (lambda m: ("aclnnInplaceFillScalar", retyped([2], UINT16, m), 1), "no common"),
    "order": (lambda m: ("aclnnGtScalar", retyped([2], UINT16, m), 1, two("bool")), "no common"),
    "step": (lambda _: ("aclnnArange", 0, 1, 0.5, two("int32")), "does not lead"),
    "flip": (lambda _: ("aclnnFlip", two(), [0], two("float16")), "dtypes differ"),
    "tril": (lambda _: ("aclnnTril", two(), 0, two()), "2 to 8"),
    "cat": (
        lambda _: ("aclnnCat", [Tensor([1] * 4, format=NCHW)], 0, Tensor([1] * 4)),
        "formats differ",
    ),
    "padding": (
        lambda m: (
            "aclnnReflectionPad2dBackward",
            retyped([1, 17, 9], BFLOAT16, m),
            retyped([1, 9, 9], BFLOAT16, m),
            [0, 0, 8, 0],
            retyped([1, 9, 9], BFLOAT16, m),
        ),
        "0 to 7",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_phase_one_refuses(case, monkeypatch):
    arguments, message = REFUSED[case]
    with pytest.raises(CannError, match=f"^161002.*{message}"):
        Plan(*arguments(monkeypatch))


def test_the_oldest_release_shifts_only_an_input_of_the_results_shape():
    code = """
        start()
        Plan("aclnnRightShift", Tensor([1], "int32"), Tensor([2], "int32"), Tensor([2], "int32"))
    """
    assert "does not broadcast" in in_fresh_process(code, "cann=8.5", check=False).stderr


@pytest.mark.parametrize(
    ("name", "dtype", "value", "numbers", "expected"),
    [
        ("Muls", "float16", 0.25, [65536.0], np.inf),
        ("Muls", "int64", 3, [0.5], 1),
        ("Divs", "float16", 1024, [100_000], 0),
        ("DivMods", "int64", 2**24 + 1, [1, 1], 2**24),
        ("FloorDivides", "float32", 0.7, [0.7], 0),
        ("GeScalar", "float32", 100.1, [100.1], 0),
        ("GtScalar", "uint8", 3, [-1], 1),
        ("PowTensorScalar", "float64", 3, [2 + 1e-8], 9),
    ],
)
def test_a_number_is_converted_as_phase_one_does(name, dtype, value, numbers, expected):
    out = Tensor([1], dtype)
    launch(f"aclnn{name}", Tensor.of([value], dtype), *numbers, out)
    assert out.read() == expected


@evidence.needs_wheel
def test_torch_npus_windows_need_a_dtype():
    """Without one it starts from a range of int64, whose cosine an A2 does not take in place."""
    code = """if True:
        import pytest, torch, torch_npu
        for name in ("hann", "hamming", "blackman", "bartlett"):
            window = getattr(torch, f"{name}_window")
            on_card = window(8, dtype=torch.float32, device="npu")
            torch.testing.assert_close(on_card.cpu(), window(8))
            if name != "bartlett":
                with pytest.raises(RuntimeError, match="aclnnInplaceCos.*161002"):
                    window(8, device="npu").cpu()
    """
    evidence.emulate("-c", code, TASK_QUEUE_ENABLE="0")
