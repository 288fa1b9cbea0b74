"""Pooling, grid sampling and upsampling, where an A2 refuses a call or reads it in its own way."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from npu.kernel_checks import check, leaf

import devicehub

pytestmark = pytest.mark.devices("npu")
aten = torch.ops.aten


def ramp(*shape, dtype=torch.float32):
    values = torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)
    return values.requires_grad_(dtype.is_floating_point)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(2, 3, 7, 8), (3, 7, 8)])
@pytest.mark.parametrize("window", [([2],), ((3, 2), (3, 4), (1, 0), 1, True)])
def test_max_pooling_trains_in_each_dtype(device, dtype, shape, window):
    natives = "aten::max_pool2d_with_indices aten::max_pool2d_with_indices_backward"
    check(natives, lambda x: F.max_pool2d(x, *window), leaf(*shape, dtype=dtype))


@pytest.mark.parametrize("pool", [F.max_pool2d, F.max_pool3d])
def test_dilated_max_pooling_stays_on_the_card(device, pool):
    routes = check("", partial(pool, kernel_size=2, dilation=2), leaf(2, 5, 6, 7))
    assert not routes.fallback


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    ("side", "padding", "dtype"), [(10, 2, torch.float32), (256, 0, torch.float16)]
)
def test_the_gradient_of_a_window_as_large_as_the_image(device, batch, side, padding, dtype):
    def gradient(grad, x):
        return aten.avg_pool2d_backward(grad, x, [side], [], [padding], False, True, None)

    # The CPU's own float16 kernel overflows too.
    grad, x = torch.full((*batch, 1, 1, 1), 4096.0), torch.zeros(*batch, 1, side, side)
    with devicehub.routes() as routes:
        actual = gradient(grad.to(device, dtype), x.to(device, dtype))
    assert "aten::avg_pool2d_backward" in routes.native
    torch.testing.assert_close(actual.cpu(), gradient(grad, x).to(dtype))


def test_unpooling_with_channels_last(device):
    x = torch.randn(2, 2, 4, 4, 4).contiguous(memory_format=torch.channels_last_3d)
    pooled = F.max_pool3d(x, 2, return_indices=True)
    check("aten::max_unpool3d", partial(F.max_unpool3d, kernel_size=2), *pooled)


def test_grid_sampling_in_bfloat16(device):
    x, grid = torch.randn(1, 2, 3, 3).bfloat16(), torch.zeros(1, 2, 2, 2).bfloat16()
    check("aten::grid_sampler_2d", partial(F.grid_sample, align_corners=True), x, grid)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bicubic_grid_sampling(device, dtype):
    devicehub.use(fallback="allow")
    sample = partial(F.grid_sample, mode="bicubic", align_corners=True)
    routes = check("", sample, leaf(1, 2, 3, 3, dtype=dtype), leaf(1, 2, 2, 2, dtype=dtype))
    assert dtype == torch.float32 or "aten::grid_sampler_2d_backward" not in routes.native


@pytest.mark.parametrize("rank", [2, 3])
def test_an_empty_grid_gives_a_gradient_of_zeros(device, rank):
    x, grid = leaf(1, 2, *[3] * rank), leaf(1, *[0] * rank, rank)
    check(
        f"aten::grid_sampler_{rank}d_backward", partial(F.grid_sample, align_corners=True), x, grid
    )


@pytest.mark.parametrize(
    ("mode", "x", "scale"),
    [
        ("nearest", ramp(1, 1, 7, dtype=torch.float64), 1.7),
        ("nearest", ramp(1, 1, 7, 7, dtype=torch.uint8), 1.7),
        ("nearest", ramp(1, 1, 7, 7), 1.7),
        ("nearest", ramp(1, 1, 9), 2 / 3),
        ("nearest", ramp(1, 1, 9, 18), 2 / 3),
        ("nearest", ramp(1, 1, 100), 1.1),
        ("nearest-exact", ramp(1, 1, 4, 7), (1.2, 2)),
        ("bicubic", leaf(1, 1, 4, 7), (1.2, 2)),
        ("bilinear", leaf(1, 1, 190, 2), (0.01, 1)),
        ("bilinear", leaf(1, 1, 3, 1), (100.3, 1)),
    ],
)
def test_scales_that_the_sizes_do_not_imply(device, mode, x, scale):
    check("", partial(F.interpolate, scale_factor=scale, mode=mode), x, atol=1e-4, rtol=1e-5)


def test_the_gradient_of_a_million_interpolated_samples(device):
    def gradient(grad):
        return aten.upsample_linear1d_backward(grad, [10**6], [1, 1, 666_667], False, 1.5)

    with devicehub.routes() as routes:
        gradient(torch.ones(1, 1, 10**6, device=device))
    assert "aten::upsample_linear1d_backward" not in routes.native


@pytest.mark.parametrize("scales", [(1.7, None), (1.7, 3.0)])
def test_scales_that_disagree_with_the_size(device, scales):
    check("", lambda x: aten.upsample_bilinear2d(x, [11, 11], False, *scales), leaf(1, 1, 7, 7))


@pytest.mark.parametrize("scale", [2, 0.5, 1.5])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_ordinary_scales_keep_their_kernels(device, mode, scale):
    natives = f"aten::upsample_{mode}2d aten::upsample_{mode}2d_backward"
    check(natives, partial(F.interpolate, scale_factor=scale, mode=mode), leaf(1, 2, 17, 33))


def test_antialiasing_takes_any_scale_that_changes_a_size(device):
    def resize(size):
        return lambda x: aten._upsample_bilinear2d_aa(x, size, False, 1.2, 0.9)

    check("aten::_upsample_bilinear2d_aa", resize([5, 3]), leaf(1, 1, 4, 7))
    devicehub.use(fallback="allow")
    check("", resize([4, 3]), leaf(1, 1, 4, 7))


def test_nearest_exact_upsampling_of_bytes(device):
    x = ramp(1, 1, 3, 3, dtype=torch.uint8)
    check("", partial(F.interpolate, size=5, mode="nearest-exact"), x)
