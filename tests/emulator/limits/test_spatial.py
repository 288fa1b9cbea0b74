"""What an A2 refuses of pooling, grid sampling and upsampling."""

import pytest
from emulator import client
from emulator.client import NCDHW, NCHW, ND, Plan, Tensor, check_refusal, check_repeating

FORMATS = {3: 47, 4: NCHW, 5: NCDHW}


def image(*sizes, dtype="float32", batch=1, **options):
    options.setdefault("format", FORMATS[len(sizes) + 2])
    return Tensor([batch, 1, *sizes], dtype, **options)


def max_pool(rank, dilation):
    x, pooled = [4] * rank, [1] * rank
    window = [2], [4], [0], [dilation], False
    return image(*x), *window, image(*pooled), image(*pooled, dtype="int32")


def max_pool_gradient(rank, dilation, dtype="float32"):
    x, pooled = image(*[4] * rank, dtype=dtype), image(*[1] * rank, dtype=dtype)
    return pooled, x, image(*[1] * rank, dtype="int32"), [2], [4], [0], [dilation], False, x


def average(kernel, **options):
    out = image(4 // kernel, 4 // kernel, **options)
    return image(4, 4, **options), [kernel], [kernel], [0], False, True, 0, 0, out


def unpool3d(out):
    return image(2, 2, 2), image(2, 2, 2, dtype="int64"), out.shape[2:], [1] * 3, [0] * 3, out


def sample(mode, dtype):
    x = image(1, 2, dtype=dtype)
    return x, x, mode, 0, False, image(1, 1, dtype=dtype)


def resize(source, target, *options, **kind):
    return image(*source, **kind), target, *options, image(*target, **kind)


def resize_gradient(source, target, *options):
    return image(*target), target, [1, 1, *source], *options, image(*source)


REFUSALS = [
    ("MaxPool2dWithIndices", "dilation", lambda: max_pool(2, 2)),
    ("MaxPool3dWithArgmax", "dilation", lambda: max_pool(3, 2)),
    ("MaxPool2dWithIndicesBackward", "dilation", lambda: max_pool_gradient(2, 2)),
    ("MaxPool3dWithArgmaxBackward", "dilation", lambda: max_pool_gradient(3, 2)),
    ("MaxPool2dWithIndicesBackward", "(?i:float16)", lambda: max_pool_gradient(2, 1, "float16")),
    ("AvgPool2d", "format", lambda: average(2, format=ND)),
    ("AdaptiveAvgPool2d", "positive", lambda: resize([4, 4], [0, 2])),
    ("AdaptiveAvgPool3d", "empty", lambda: resize([4] * 3, [2] * 3, batch=0)),
    ("MaxUnpool3d", "smaller", lambda: unpool3d(image(1, 2, 2))),
    ("MaxUnpool3d", "contiguous", lambda: unpool3d(image(2, 2, 2, strides=[8, 8, 1, 2, 4]))),
    ("GridSampler2D", "bicubic", lambda: sample(2, "float64")),
    ("UpsampleNearestExact1d", "(?i:uint8)", lambda: resize([2], [4], 0, dtype="uint8")),
    ("UpsampleNearestExact1d", "empty", lambda: resize([2], [4], 0, batch=0)),
    ("UpsampleNearestExact2dBackward", "50", lambda: resize_gradient([1, 1], [51, 1], 0, 0)),
    ("UpsampleLinear1d", "scale", lambda: resize([2], [4], False, 0)),
    ("UpsampleLinear1dBackward", "500", lambda: resize_gradient([1], [501], False, 0)),
    ("UpsampleBilinear2d", "negative", lambda: resize([2, 2], [4, 4], False, -1, -1)),
    (
        "UpsampleBilinear2d",
        "(?i:double|float64)",
        lambda: resize([2, 2], [4, 4], False, 0, 0, dtype="float64"),
    ),
    ("UpsampleBicubic2d", "scale", lambda: resize([2, 2], [4, 4], False, 2, 3)),
    ("UpsampleBicubic2dAA", "50", lambda: resize([51, 1], [1, 1], False, 0, 0)),
]


@pytest.mark.parametrize(("name", "reason", "arguments"), REFUSALS)
def test_refusals(name, reason, arguments):
    check_refusal(f"(?s)^161002.*{reason}", f"aclnn{name}", *arguments())


def test_the_gradient_of_bicubic_sampling_came_with_9_1():
    code = """
        start()
        x, grad = Tensor([1, 1, 1, 2]), Tensor([1] * 4)
        Plan("aclnnGridSampler2DBackward", grad, x, x, 2, 0, False, [True, True], x, x)
    """
    assert "no bicubic mode" in client.in_fresh_process(code, "cann=9.0", check=False).stderr


def test_an_average_repeats_unless_it_uploads_weights():
    check_repeating(Plan("aclnnAvgPool2d", *average(4)), True)
    check_repeating(Plan("aclnnAvgPool2d", *average(2)), False)
