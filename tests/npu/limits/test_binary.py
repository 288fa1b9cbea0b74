"""Arithmetic, comparisons, fills and padding, where CANN would part from torch."""

import pytest
import torch
from devicehub_npu import library
from npu.kernel_checks import check, leaf

pytestmark = [pytest.mark.devices("npu"), pytest.mark.usefixtures("device")]

EXACT = {"rtol": 0, "atol": 0}
HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32]


@pytest.mark.parametrize(
    ("op", "value", "number"),
    [("mul", 1e-3, 65536.0), ("mul", 6e4, 1e-8), ("div", 6e4, 100_000), ("div", 1e-4, 1e-8)],
)
def test_float16_is_scaled_by_a_number_beyond_its_range(op, value, number):
    x = torch.full([3], value).half()
    check(f"aten::{op}.Tensor", lambda x: getattr(x, op)(number), x, **EXACT)


def test_the_mean_of_many_float16_has_a_gradient():
    check("", lambda x: x.mean() * 1024, leaf(70_000, dtype=torch.float16))


def test_bfloat16_is_divided_by_an_integer_that_it_cannot_hold():
    check("aten::div.Tensor", lambda x: x / 257, torch.arange(64).bfloat16(), **EXACT)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_weight_keeps_its_digits(dtype):
    x, ones = torch.full([3], 1024, dtype=dtype), torch.ones(3, dtype=dtype)
    check("aten::lerp.Scalar", lambda x, y: x.lerp(y, 0.9999), x, ones)
    check("aten::addcmul", lambda x, y: x.addcmul(x, y, value=-0.9999), x, ones)
    check("aten::addcdiv", lambda x, y: x.addcdiv(x, y, value=-0.9999), x, ones)


@pytest.mark.parametrize("op", ["lt", "le", "gt", "ge"])
@pytest.mark.parametrize(
    ("dtype", "numbers"),
    [
        *((dtype, [0.1, 100.1, -100.7, 1e-6, 1e9]) for dtype in FLOATS),
        (torch.uint8, [-1, 259]),
        (torch.int32, [2**31, 2**32 + 1]),
    ],
)
def test_a_number_is_compared_in_the_tensors_dtype(op, dtype, numbers):
    x = torch.tensor(numbers).to(dtype)
    check(f"aten::{op}.Scalar", lambda x: [getattr(x, op)(number) for number in numbers], x)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("number", [0.1, 0.7, 2049])
def test_floats_are_divided_by_a_number_as_torch_rounds_it(dtype, number):
    x = (torch.arange(30) * number).to(dtype)
    check("aten::floor_divide", lambda x: x // number, x, **EXACT)
    check("aten::fmod.Tensor", lambda x: x.fmod(number), x, **EXACT)
    for mode in ("floor", "trunc"):
        check("aten::div.Tensor_mode", lambda x, m: x.div(number, rounding_mode=m), x, mode)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_large_integers_are_divided_exactly(dtype):
    def quotients(x, y):
        pairs = [(x, y), (x, -3), (torch.tensor(2**30 + 1), y)]
        return [torch.div(*pair, rounding_mode="trunc") for pair in pairs]

    x = torch.tensor([2**30 + 1, -(2**30) - 1, 7, -7], dtype=dtype)
    check("aten::div.Tensor_mode", quotients, x, torch.tensor([[1], [-3]], dtype=dtype))


def test_float64_is_not_narrowed():
    x, near = torch.tensor([2.0**40], dtype=torch.float64), 1 + 2**-27
    check("", lambda x: (x + 1.5).div(1, rounding_mode="trunc"), x, **EXACT)
    for op in ("add", "sub", "rsub"):
        check("", lambda x, op: getattr(torch, op)(x, x, alpha=near), x, op, **EXACT)
    check("aten::pow.Tensor_Scalar", lambda x: [x**near, x ** (2 * near)], x)


def test_a_large_alpha_is_not_rounded():
    check("", lambda x: x.add(x, alpha=2**24 + 1), torch.arange(3, dtype=torch.int32))


@pytest.mark.parametrize(
    ("dtype", "number"), [(torch.float32, 2 + 0j), (torch.bool, 1e-20), (torch.bool, 1j)]
)
def test_a_filler_is_converted_as_torch_does(dtype, number):
    x = torch.zeros(3, dtype=dtype)
    check("aten::fill_.Scalar", lambda x: x.fill_(number), x)
    check("aten::constant_pad_nd", lambda x: torch.constant_pad_nd(x, [1, 1], number), x)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_wide_unsigned_integers_are_filled(dtype):
    x = torch.ones(3, dtype=dtype)
    check("aten::fill_.Scalar", lambda x: x.fill_(min(torch.iinfo(dtype).max, 2**63 - 1)), x)
    check("aten::zero_", torch.zero_, x)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_wide_padding_of_bfloat16_has_a_gradient(mode):
    name = {"reflect": "reflection", "replicate": "replication"}[mode]
    x = torch.zeros(1, 1, 9, 9, dtype=torch.bfloat16)
    grad = torch.ones(1, 1, 18, 9, dtype=torch.bfloat16)
    backward = getattr(torch.ops.aten, f"{name}_pad2d_backward")
    check(f"aten::{name}_pad2d_backward", backward, grad, x, [0, 0, 8, 1])


def test_what_older_releases_lack_stays_on_the_card():
    x = torch.arange(3, dtype=torch.int16)
    check("aten::roll", lambda x: x.roll(1), x)
    check("aten::bitwise_right_shift.Tensor", lambda x: [(x + 64) >> x[:, None], 64 >> x], x)


def test_xlogy_is_not_offered_float64():
    xlogy = [operator for operator in library.operators() if "XLogY" in operator.name]
    assert xlogy and not any("float64" in operator.dtypes for operator in xlogy)


def test_uint32_is_packed_with_padding():
    import torch_npu

    x = torch.arange(6).reshape(1, 3, 2).to(torch.uint32)
    packed = torch_npu.npu_format_cast(x.to("npu"), 3)
    assert torch_npu.get_npu_format(packed) == 3
    assert packed.cpu().tolist() == x.tolist()
