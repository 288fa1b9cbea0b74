"""What an A2 refuses of the operators for quantized numbers."""

import pytest
from emulator.client import Plan, Tensor, bfloats, check_refusal, longs

NZ = 29


def halves(*shape, **view):
    return Tensor(shape, "float16", **view)


def int8(*shape, **view):
    return Tensor(shape, "int8", **view)


def words(*shape, **view):
    return Tensor(shape, "int32", **view)


def floats(*shape):
    return Tensor(shape)


def dynamic(x=None, factors=None, ends=None, out=None):
    x, out = x or halves(2, 12), out or int8(2, 12)
    return "aclnnDynamicQuantV2", x, factors, ends, 2, out, floats(2), None


def static(scale=None, axis=-1, x=None):
    x, scale = x or halves(2, 3, 4), scale or halves(1)
    return "aclnnAscendQuantV3", x, scale, None, False, b"round", 2, axis, int8(2, 3, 4)


def product(k=4, weight=None, scale=None, tokens=True, out=None, name="V5", rows=2):
    x, weight, scale = int8(rows, k), weight or int8(k, 3), scale or floats(3)
    factors = floats(rows) if tokens else None, scale, *[None] * 5
    return f"aclnnQuantMatmul{name}", x, weight, *factors, False, False, 0, out or halves(rows, 3)


def weight_only(weight=None, scale=None, group=32, bias=None):
    factors = scale or halves(2, 64), None, None, None, bias
    weight, out = weight or int8(64, 64), halves(2, 64)
    return "aclnnWeightQuantBatchMatmulV2", halves(2, 64), weight, *factors, group, out


def norm(scale=None, zero=None):
    x, row = halves(2, 8), halves(8)
    inputs = x, x, row, scale or floats(8), None, zero, None, None
    return "aclnnAddRmsNormQuantV2", *inputs, -1, 1e-6, True, int8(2, 8), int8(2, 8), x, None


def dynamic_norm(mask=(True, False), second=None):
    x, outputs = halves(2, 8), (int8(2, 8), int8(), halves(2, 8), floats(2), floats())
    inputs = x, x, halves(8), None, second, None
    return "aclnnAddRmsNormDynamicQuantV2", *inputs, 1e-6, mask, *outputs


def grouped(weight=None, scale=None, out=None, activation=0, sizes=1, bias=None, name="V5"):
    factors = bias and [bias], [scale or floats(1, 32)], None, None, None, [floats(2)]
    options = 2, 0, sizes, activation, None, *[0] * (name == "WeightNz")
    inputs = [int8(2, 16)], [weight or int8(1, 16, 32)], *factors, longs(1), None, None, None
    return f"aclnnGroupedMatmul{name}", *inputs, *options, [out or halves(2, 32)], None, None


def gated_product(weight=None, name="WeightNzV2"):
    weight = weight or int8(1, 16, 32, format=NZ, storage=(1, 1, 1, 16, 32))
    inputs = int8(2, 16), [weight], [floats(1, 32)], None, None, floats(2), None, longs(1)
    return f"aclnnGroupedMatmulSwigluQuant{name}", *inputs, 0, 0, 0, 0, None, int8(2, 16), floats(2)


def blocked_floats(dtype="float16", group_type=0):
    x, out = Tensor((2, 16), dtype), Tensor((2, 16), dtype)
    weight = Tensor((1, 16, 16), dtype, format=NZ, storage=(1, 1, 1, 16, 16))
    if group_type == 2:
        x = Tensor((2, 16), dtype, strides=(1, 2))
        weight = Tensor((16, 16), dtype, format=NZ, storage=(1, 1, 16, 16))
    inputs = [x], [weight], *[None] * 6, longs(1), None, None, None
    return "aclnnGroupedMatmulWeightNz", *inputs, 2, group_type, 0, 0, None, 0, [out], None, None


def gated_words(x=None, weight=None, smoothing=None, list_type=0):
    inputs = x or words(2, 2), [weight or words(1, 16, 4)], [longs(1, 32)], None, None, floats(2)
    rest = smoothing, longs(1), 0, 0, 0, list_type, None, int8(2, 16), floats(2)
    return "aclnnGroupedMatmulSwigluQuantV2", *inputs, *rest


def gate(length=64, groups=True, variant=0):
    inputs = words(2, length), floats(length), *[None] * 4, longs(1) if groups else None
    options = True, b"dynamic", 2, b"rint", -1, variant, 7, 1.7, 1
    return "aclnnDequantSwigluQuantV2", *inputs, *options, int8(2, length // 2), floats(2)


def blocks(rows=1):
    outputs = int8(2, 8), floats(2, 1)
    return "aclnnDynamicBlockQuant", halves(2, 8), 0, b"rint", 2, rows, 128, *outputs


def kronecker(clip=1):
    inputs = halves(1, 2, 8), halves(2, 2), halves(8, 8)
    return "aclnnFlatQuant", *inputs, clip, words(1, 2, 1), floats(1)


REFUSED = {
    "float32 rows": (lambda: dynamic(floats(2, 12)), "dtype among"),
    "factors of another dtype": (lambda: dynamic(factors=bfloats(12)), "differ in dtype"),
    "groups alone": (lambda: dynamic(ends=words(1)), "^507899.*ignore groups"),
    "part of a word": (lambda: dynamic(out=words(2, 1)), "do not fill words"),
    "a wider scale": (lambda: static(floats(1)), "dtype of a half-precision input"),
    "the first of three axes": (lambda: static(axis=0), "last two"),
    "no rows": (lambda: product(rows=0, out=bfloats(0, 3)), "must have elements"),
    "float16 by a bfloat16 scale": (lambda: product(scale=bfloats(3)), "no product"),
    "float16 by a plain scale": (lambda: product(tokens=False), "no product"),
    "a long row": (lambda: product(65536, tokens=False, out=bfloats(2, 3)), "65535"),
    "a scale for each row": (lambda: product(scale=floats(2)), r"shape \[3\]"),
    "a plain weight as NZ": (lambda: product(name="WeightNz"), "must be in FRACTAL_NZ"),
    "groups of 16": (lambda: weight_only(scale=halves(4, 64), group=16), "multiple of 32"),
    "a float32 bias": (lambda: weight_only(bias=floats(64)), "dtypes differ"),
    "scales that lie otherwise": (
        lambda: weight_only(int8(64, 64, strides=(1, 64))),
        "^507899.*must lie transposed",
    ),
    "int8 blocks by group": (
        lambda: weight_only(int8(64, 64, format=NZ, storage=(2, 4, 16, 32))),
        "FRACTAL_NZ serves",
    ),
    "blocks of 16 words": (
        lambda: weight_only(words(64, 8, format=NZ, storage=(1, 4, 16, 16))),
        "^507899.*32 bytes",
    ),
    "float16 zero points": (lambda: norm(zero=halves(8)), "dtype among"),
    "one scale without beta": (lambda: norm(floats(1), words(1)), r"shape \[8\]"),
    "factors for no result": (lambda: dynamic_norm(second=halves(8)), "must agree"),
    "bfloat16 by a float32 scale": (lambda: grouped(out=bfloats(2, 32)), "no product"),
    "one scale for all experts": (lambda: grouped(scale=floats(32)), r"shape \[1, 32\]"),
    "the exact GELU": (lambda: grouped(activation=3), "take an activation"),
    "int4 by running totals": (
        lambda: grouped(words(1, 16, 4), longs(1, 1, 32), sizes=0, bias=floats(1, 32)),
        "^507899.*for sizes",
    ),
    "padded blocks": (
        lambda: grouped(
            int8(1, 16, 8, format=NZ, storage=(1, 1, 1, 16, 32)), floats(1, 8), name="WeightNz"
        ),
        "fill its blocks",
    ),
    "a plain int8 stack": (lambda: gated_product(int8(1, 16, 32), "V2"), "must be in FRACTAL_NZ"),
    "a plain stack as NZ": (lambda: grouped(name="WeightNz"), "^507899.*as if it were in"),
    "float32 blocks": (lambda: blocked_floats("float32"), "does not serve float32"),
    "blocks by depth": (lambda: blocked_floats(group_type=2), "no groups by depth"),
    "later experts of int4": (
        lambda: grouped(
            words(1, 16, 4, offset=64, storage=[128]), longs(1, 1, 32), bias=floats(1, 32)
        ),
        "^507899.*misread",
    ),
    "later rows of int4": (
        lambda: gated_words(words(2, 2, offset=2, storage=[6])),
        "^507899.*misread",
    ),
    "plain int4, transposed": (
        lambda: gated_words(weight=words(1, 2, 32, strides=(64, 1, 2))),
        "may be transposed",
    ),
    "strided smoothing": (
        lambda: gated_words(smoothing=Tensor((1, 16), strides=(32, 2), storage=[32])),
        "^507899.*smoothScale",
    ),
    "a sparse group list": (lambda: gated_words(list_type=2), "groupListType"),
    "short rows in groups": (lambda: gate(48), "^561002.*multiple of 64"),
    "a variant without groups": (lambda: gate(groups=False, variant=1), "^507899.*ignore"),
    "the third variant": (lambda: gate(variant=2), "^561002.*swigluMode 0 and 1"),
    "square blocks": (lambda: blocks(128), "^561002.*1 by 128"),
    "a ratio above 1": (lambda: kronecker(1.5), "at most 1"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_it_refuses(case):
    arguments, message = REFUSED[case]
    check_refusal(message, *arguments())


def test_it_takes_the_calls_that_those_differ_from():
    calls = dynamic, static, product, weight_only, norm, dynamic_norm, grouped, gated_product
    for call in (*calls, blocked_floats, gated_words, gate, blocks, kronecker):
        Plan(*call())
