"""torchao's quantized weights on the stand-in for torch_npu."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import devicehub

pytestmark = pytest.mark.devices("npu")


def quantized(device, config, **options):
    """A layer before and after torchao, and an input for it."""
    import torch_npu  # noqa: F401

    torchao = pytest.importorskip("torchao.quantization")
    torch.manual_seed(0)
    layer = torch.nn.Linear(128, 48, dtype=torch.float16).requires_grad_(False)
    weight, bias = layer.weight.float(), layer.bias.float()
    torchao.quantize_(layer.to(device), getattr(torchao, config)(**options))
    return layer, weight, bias, torch.randn(2, 20, 128).half()


def decibels(actual, expected):
    return 20 * (expected.norm() / (actual.cpu() - expected).norm()).log10()


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"]
)
def test_int8_is_as_near_as_its_steps_allow(device, config):
    layer, weight, bias, x = quantized(device, config)
    assert layer.weight.qdata.dtype == torch.int8
    with devicehub.routes() as routes:
        actual = layer(x.to(device))
    assert not routes.fallback
    assert decibels(actual, F.linear(x.float(), weight, bias)) > 40


def test_int4_is_torch_npus_product(device):
    options = {"group_size": 32, "int4_packing_format": "plain_int32"}
    layer, weight, bias, x = quantized(device, "Int4WeightOnlyConfig", **options)
    scale, zero = (
        each.cpu().T.repeat_interleave(32, 1)
        for each in (layer.weight.scale, layer.weight.zero_point)
    )
    nibbles = (layer.weight.qdata.cpu()[..., None] >> torch.arange(0, 32, 4)).flatten(1) % 16
    numbers = torch.where(nibbles < 8, nibbles, nibbles - 16)
    with devicehub.routes() as routes:
        actual = layer(x.to(device))
    assert "npu::npu_weight_quant_batchmatmul" in routes.native
    assert_close(actual.cpu(), F.linear(x.float(), ((numbers + zero) * scale).float(), bias).half())

    # torchao means its zero points to be subtracted, and torch_npu adds them.
    layer.weight.zero_point.neg_()
    assert decibels(layer(x.to(device)), F.linear(x.float(), weight, bias)) > 20
