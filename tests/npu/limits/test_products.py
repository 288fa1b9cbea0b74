"""Products, solves and convolutions where CANN's own checks and shortcuts would get in the way."""

import pytest
import torch
import torch.nn.functional as F
from npu.kernel_checks import check, leaf

import devicehub

pytestmark = pytest.mark.devices("npu")

FRACTAL_NZ = 29
NAN = float("nan")


@pytest.fixture(autouse=True)
def seeded(device):
    torch.manual_seed(0)


def check_decomposed(op, function, *arguments, **tolerances):
    routes = check("", function, *arguments, **tolerances)
    assert op in routes.decomposed
    assert not routes.fallback


PRODUCTS = {
    "addmm": [(2, 4), (2, 3), (3, 4)],
    "baddbmm": [(2, 2, 4), (2, 2, 3), (2, 3, 4)],
    "addbmm": [(2, 4), (2, 2, 3), (2, 3, 4)],
    "addmv": [(2,), (2, 3), (3,)],
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("factor", ["alpha", "beta"])
def test_a_tiny_factor_counts(name, factor):
    x, left, right = map(torch.randn, PRODUCTS[name])
    (left if factor == "alpha" else x).mul_(1e8)
    check("", lambda *tensors: getattr(torch, name)(*tensors, **{factor: 1e-8}), x, left, right)


def test_a_factor_next_to_one_counts_in_float64():
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in PRODUCTS["addmv"]]
    check("", lambda *given: torch.addmv(*given, alpha=1 + 1e-8), *tensors, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("alpha", [0, 2])
def test_a_beta_of_zero_hides_nan(name, alpha):
    x, left, right = map(torch.randn, PRODUCTS[name])
    function = getattr(torch, name)
    check(f"aten::{name}", lambda *t: function(*t, beta=0, alpha=alpha), x.fill_(NAN), left, right)


def test_attention_scores_are_scaled_before_they_are_rounded():
    query = torch.full((1, 2, 16), 100.0, dtype=torch.float16)
    scores = torch.baddbmm(
        query[..., :2].to("npu"), query.to("npu"), query.mT.to("npu"), beta=0, alpha=0.25
    )
    assert scores.flatten().tolist() == [40000] * 4


@pytest.mark.parametrize("beta", [0, 1])
def test_bfloat16_vectors_are_native_in_every_release(beta):
    tensors = [torch.randint(-3, 4, shape).bfloat16() for shape in PRODUCTS["addmv"]]
    check("aten::addmv", lambda *given: torch.addmv(*given, beta=beta), *tensors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_packed_weights_reach_cann_only_in_the_blocks_that_it_reads(device, dtype):
    x, weight, bias = (torch.randint(-3, 4, s).to(dtype) for s in [(2, 32), (16, 32), (16,)])
    packed = devicehub.formats.cast(weight.to(device), FRACTAL_NZ)
    with devicehub.routes() as routes:
        results = [F.linear(x.to(device), packed, addend) for addend in (None, bias.to(device))]
    assert not routes.fallback
    expected = [F.linear(x, weight, addend) for addend in (None, bias)]
    torch.testing.assert_close(results, expected, check_device=False)


def triangle(dtype):
    return torch.randn(2, 3, 3, dtype=dtype) + 4 * torch.eye(3)


def test_complex_solves_transpose_without_conjugating():
    a, b = triangle(torch.complex64), triangle(torch.complex64)
    check(
        "aten::linalg_solve_triangular",
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=True, left=False),
        *(a, b),
    )
    check("aten::triangular_solve", lambda a, b: b.triangular_solve(a, transpose=True), a, b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_a_unit_diagonal_is_not_read(dtype):
    a, b = triangle(dtype), triangle(dtype)
    a.diagonal(0, 1, 2).fill_(NAN)
    check(
        "aten::linalg_solve_triangular",
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True),
        *(a, b),
    )
    check("aten::triangular_solve", lambda a, b: b.triangular_solve(a, unitriangular=True), a, b)


def test_singular_values_alone_are_native_in_every_release():
    check("aten::_linalg_svd", torch.linalg.svdvals, torch.randn(2, 5, 3))


@pytest.mark.parametrize(("length", "with_bias"), [(128, True), (130, False), (128, False)])
def test_long_frames_of_one_channel(length, with_bias):
    check(
        "aten::convolution aten::convolution_backward",
        lambda *tensors: F.conv1d(*tensors, stride=64),
        *(leaf(2, 1, length), leaf(3, 1, 64), leaf(3) if with_bias else None),
    )


def test_a_strided_bias_of_a_transposed_convolution():
    routes = check(
        "aten::convolution",
        lambda x, weight, bias: F.conv_transpose1d(x, weight, bias[::2]),
        *map(torch.randn, [(1, 2, 4), (2, 3, 2), (6,)]),
    )
    assert "aten::convolution" not in routes.decomposed


BEYOND_TILING = {
    "stride": (F.conv3d, (1, 1, 1, 2, 70), (1, 1, 1, 1, 2), {"stride": (1, 1, 64)}),
    "grouped rows": (F.conv3d, (1, 2, 1, 4, 4200), (2, 1, 1, 3, 1), {"groups": 2}),
    "dilated patch": (F.conv3d, (1, 1, 1, 140, 140), (1, 1, 1, 2, 2), {"dilation": (1, 130, 130)}),
    "depth stride": (F.conv_transpose3d, (1, 2, 2, 2, 2), (2, 2, 1, 1, 1), {"stride": 2}),
    "padding": (F.conv1d, (1, 2, 4), (2, 2, 3), {"padding": 256}),
}


@pytest.mark.parametrize("case", BEYOND_TILING)
def test_convolutions_beyond_tiling_decompose(case):
    function, image, weight, options = BEYOND_TILING[case]
    tensors = torch.randn(image), torch.randn(weight)
    check_decomposed("aten::convolution", lambda *given: function(*given, **options), *tensors)


def test_the_gradient_of_a_long_kernel_decomposes():
    check_decomposed("aten::convolution_backward", F.conv1d, leaf(1, 1, 257), leaf(1, 1, 256))


@pytest.mark.parametrize(("size", "alpha"), [(0.05, 1e5), (100.0, 1e-7)])
def test_a_factor_beyond_float16_scales_a_product(device, size, alpha):
    x = torch.full((2, 2), size, dtype=torch.float16)
    check("aten::addmm", lambda x: torch.addmm(x, x, x, beta=0, alpha=alpha), x)
