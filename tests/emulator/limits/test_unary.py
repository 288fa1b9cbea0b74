"""What an A2 refuses of unary functions and activations, and which of them it does not repeat."""

import pytest
from emulator.client import NCHW, CannError, Plan, Tensor, check_repeating

# A tensor is written as a tuple of Tensor's arguments.
X, HALF, ONE, GRID = ([2],), ([2], "float16"), ([1],), ([2, 3],)
INT, LONG = ([2], "int32"), ([2], "int64")
IMAGE, NAMED_IMAGE = ([1] * 4,), ([1] * 4, "float32", NCHW)

KEEP_THE_DTYPE = "Abs Ceil Digamma FastGelu Floor Frac Hardsigmoid Lgamma Log10 LogSigmoid Mish"
KEEP_THE_DTYPE += " Relu Round Sign Silu Trunc"
KEEP_THE_FORMAT = "Abs Digamma FastGelu Hardsigmoid Lgamma Reciprocal Tanh"

REFUSED = [
    *((name, (HALF, X), "FLOAT16 is due") for name in KEEP_THE_DTYPE.split()),
    *((name, (IMAGE, NAMED_IMAGE), "formats") for name in KEEP_THE_FORMAT.split()),
    ("Log10", (INT, HALF), "FLOAT is due"),
    ("BitwiseNot", (INT, LONG), "is due"),
    ("RoundDecimals", (HALF, 1, X), "is due"),
    ("NanToNum", (HALF, 0, 1, -1, X), "is due"),
    ("Logit", (HALF, -1, X), "is due"),
    ("LogitGrad", (X, ONE, -1, X), "differ"),
    ("ThresholdBackward", (HALF, X, 0, X), "is due"),
    ("GeluV2", (HALF, 0, X), "is due"),
    ("GeluBackwardV2", (HALF, X, b"none", HALF), "FLOAT is due"),
    ("GeluBackwardV2", (X, X, b"erf", X), "no approximation"),
    ("FastGeluBackward", (ONE, X, X), "differ"),
    ("FastGeluBackward", (HALF, X, X), "is due"),
    ("FastGeluBackward", (IMAGE, NAMED_IMAGE, IMAGE), "differ in format"),
    ("SiluBackward", (ONE, X, X), "differ"),
    ("SiluBackward", (HALF, X, X), "is due"),
    ("TanhBackward", (HALF, X, X), "is due"),
    ("EluBackward", (ONE, 1, 1, 1, False, X, X), "differ"),
    ("EluBackward", (HALF, 1, 1, 1, False, X, X), "is due"),
    ("EluBackward", (X, -1, 1, 1, True, X, X), "negative slope"),
    ("LeakyReluBackward", (X, X, -0.1, True, X), "negative slope"),
    ("Hardtanh", (HALF, 0, 1, X), "is due"),
    ("Hardtanh", (X, 1, 0, X), "above"),
    ("InplaceHardtanh", (X, False, True), "bool"),
    ("HardtanhBackward", (ONE, X, 0, 1, X), "differ"),
    ("HardsigmoidBackward", (ONE, X, X), "differ"),
    ("HardswishBackwardV2", (ONE, X, X), "differ"),
    ("SoftplusBackward", (ONE, X, 1, 20, X), "differ"),
    ("Softshrink", (X, -1, X), "negative"),
    ("SoftshrinkBackward", (X, X, -1, X), "negative"),
    ("SoftshrinkBackward", (HALF, HALF, 1, X), "is due"),
    ("LogSigmoidBackward", (ONE, X, None, X), "differ"),
    ("LogSigmoidBackward", (HALF, X, None, X), "is due"),
    ("Glu", (GRID, 1, ([2, 1],)), "no halves"),
    ("Glu", (X, 0, X), "not half"),
    ("GluBackward", (X, X, 0, X), "not half"),
    ("GluBackward", (ONE, HALF, 0, HALF), "is due"),
    ("Prelu", (GRID, X, GRID), "2 slopes for 3"),
    ("Prelu", (X, ONE, ([1, 2],)), "the output has shape"),
    ("Softmax", (X, 1, X), "no axis"),
    ("LogSoftmax", (X, -2, X), "no axis"),
    ("SoftmaxBackward", (X, HALF, 0, X), "is due"),
    ("LogSoftmaxBackward", (X, X, 1, X), "no axis"),
]

NOT_REPEATED = [
    ("Lgamma", (X, X)),
    ("Log", (INT, X)),
    ("Sqrt", (LONG, X)),
    ("Sign", (LONG, LONG)),
    ("BitwiseNot", (INT, INT)),
    ("HardtanhBackward", (X, X, 0, 6, X)),
]


def planned(name, arguments):
    made = [Tensor(*each) if isinstance(each, tuple) else each for each in arguments]
    return Plan(f"aclnn{name}", *made)


@pytest.mark.parametrize(("name", "arguments", "message"), REFUSED)
def test_phase_one_refuses(name, arguments, message):
    with pytest.raises(CannError, match=f"^161002.*{message}"):
        planned(name, arguments)


@pytest.mark.parametrize(("name", "arguments"), NOT_REPEATED)
def test_the_executor_does_not_repeat(name, arguments):
    check_repeating(planned(name, arguments), False)
