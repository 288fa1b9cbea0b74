"""What an A2 refuses of arithmetic and data movement, and what it makes of a number."""

import numpy as np
import pytest
from emulator.client import NCHW, Tensor, bfloats, check_refusal, in_fresh_process, launch
from witness import evidence


def two(dtype="float32"):
    return Tensor([2], dtype)


REFUSED = {
    "rounding mode": (lambda: ("aclnnDivMod", two(), two(), 3, two()), "rounding mode"),
    "lerp": (lambda: ("aclnnLerp", two(), two(), two("float16"), two()), "dtypes differ"),
    "lerps": (lambda: ("aclnnLerps", two(), two("float16"), 0.5, two()), "dtypes differ"),
    "power": (lambda: ("aclnnPowTensorTensor", *[two("bool")] * 3), "both operands"),
    "xlogy": (lambda: ("aclnnXLogYTensor", *[two("float64")] * 3), "DOUBLE"),
    "fill": (lambda: ("aclnnInplaceFillScalar", two("uint16"), 1), "no common"),
    "order": (lambda: ("aclnnGtScalar", two("uint16"), 1, two("bool")), "no common"),
    "step": (lambda: ("aclnnArange", 0, 1, 0.5, two("int32")), "does not lead"),
    "flip": (lambda: ("aclnnFlip", two(), [0], two("float16")), "dtypes differ"),
    "tril": (lambda: ("aclnnTril", two(), 0, two()), "2 to 8"),
    "cat": (
        lambda: ("aclnnCat", [Tensor([1] * 4, format=NCHW)], 0, Tensor([1] * 4)),
        "formats differ",
    ),
    "padding": (
        lambda: (
            "aclnnReflectionPad2dBackward",
            bfloats(1, 17, 9),
            bfloats(1, 9, 9),
            [0, 0, 8, 0],
            bfloats(1, 9, 9),
        ),
        "0 to 7",
    ),
}


@pytest.mark.parametrize(("arguments", "message"), REFUSED.values(), ids=REFUSED)
def test_phase_one_refuses(arguments, message):
    check_refusal(f"^161002.*{message}", *arguments())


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
