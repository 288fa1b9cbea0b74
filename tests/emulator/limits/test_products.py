"""What an A2 refuses of products, solves and convolutions."""

import pytest
from emulator import client
from emulator.client import Tensor, check_refusal

FORMATS = {1: client.ND, 3: 47, 4: client.NCHW, 5: client.NCDHW}


def named(*shape, **view):
    return Tensor(shape, format=FORMATS[len(shape)], **view)


def transposed(x, weight, out, bias=None, stride=1, padding=0):
    stride, padding, ones, zeros = ([number] * (len(x) - 2) for number in (stride, padding, 1, 0))
    tensors = named(*x), named(*weight), bias
    return "aclnnConvolution", *tensors, stride, padding, ones, True, zeros, 1, named(*out), 0


def backward(grad, x, weight, stride, dilation=1, extra=0, is_transposed=False):
    lists = [[number] * 3 for number in (stride, 0, dilation)]
    return (
        *("aclnnConvolutionBackward", named(*grad), named(*x), named(*weight), None, *lists),
        *(is_transposed, [extra] * 3, 1, [True, False, False], 0, named(*x), None, None),
    )


def cube(size):
    return 1, 1, size, size, size


def matrices(count, dtype="float32"):
    return [Tensor([2, 2], dtype) for _ in range(count)]


def packed(shape, dtype):
    weight = Tensor(shape, dtype, client.FRACTAL_NZ, [1, 1, 16, 16])
    left, out = Tensor([2, shape[0]], dtype), Tensor([2, shape[1]], dtype)
    return "aclnnMatmulWeightNz", left, weight, out, 0


def integer_addmv(alpha):
    x, vector, out = (Tensor([2], "int32") for _ in range(3))
    return "aclnnAddmv", x, Tensor([2, 2], "int32"), vector, alpha, 1, out, 0


REFUSED = {
    "unbatched": (lambda: ("aclnnBatchMatMul", *matrices(3), 0), "3 to 3 dimensions"),
    "mixed dot": (
        lambda: ("aclnnDot", Tensor([2]), Tensor([2], "float16"), Tensor([])),
        "dtypes differ",
    ),
    "float32 in wide blocks": (lambda: packed([16, 8], "float32"), "stored as|dtype among"),
    "packed column": (lambda: packed([16, 1], "float16"), "two columns"),
    "real factor": (lambda: integer_addmv(2.0), "real output"),
    "unit diagonal": (
        lambda: (
            *("aclnnTriangularSolve", *matrices(2, "float64")),
            *(True, False, True, *matrices(2, "float64")),
        ),
        "needs float32",
    ),
    "singular vectors": (
        lambda: ("aclnnSvd", Tensor([3, 2]), True, True, Tensor([2]), *matrices(2)),
        r"shapes \[3, 3\]",
    ),
    "distance by product": (
        lambda: ("aclnnCdist", *matrices(2), 2.0, 1, Tensor([2, 2])),
        "mode 2",
    ),
    "long kernel": (lambda: transposed((1, 1, 1), (1, 1, 257), (1, 1, 257)), "padding by 256"),
    "cropped volume": (lambda: transposed(cube(3), cube(1), cube(1), padding=1), "padding by -1"),
    "strided bias": (
        lambda: transposed((1, 1, 1), (1, 2, 1), (1, 2, 1), named(2, strides=[2], storage=[3])),
        "bias must be contiguous",
    ),
    "depth stride": (lambda: transposed(cube(2), cube(1), cube(3), stride=2), "361001"),
    "depth stride of a gradient": (lambda: backward(cube(2), cube(3), cube(1), 2), "561103"),
    "stray output padding": (lambda: backward(cube(2), cube(2), cube(1), 1, extra=1), "must be 0"),
    "output padding past the stride": (
        lambda: backward(cube(4), cube(1), cube(2), 1, dilation=2, extra=1, is_transposed=True),
        "less than the stride",
    ),
}


@pytest.mark.parametrize(("arguments", "message"), REFUSED.values(), ids=REFUSED)
def test_phase_one_refuses(arguments, message):
    check_refusal(message, *arguments())
