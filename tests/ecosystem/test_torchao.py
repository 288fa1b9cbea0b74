"""torchao's quantized weights on the stand-in for torch_npu."""

import sys
import types

import pytest
import torch
import torch.nn.functional as F
from on_device import saved
from torch.testing import assert_close

import devicehub

pytestmark = pytest.mark.devices("npu")
INT4 = {"config": "Int4WeightOnlyConfig", "group_size": 32, "int4_packing_format": "plain_int32"}


def quantized(device, config, dtype=torch.float16, **options):
    """A layer before and after torchao, and an input for it."""
    import torch_npu  # noqa: F401

    torchao = pytest.importorskip("torchao.quantization")
    torch.manual_seed(0)
    layer = torch.nn.Linear(128, 48, dtype=dtype).requires_grad_(False)
    weight, bias = layer.weight.float(), layer.bias.float()
    torchao.quantize_(layer.to(device), getattr(torchao, config)(**options))
    return layer, weight, bias, torch.randn(2, 20, 128).to(dtype)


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


def dequantized(weight):
    """As torchao defines it, and as it computes on other devices."""
    scale, zero = (x.cpu().T.repeat_interleave(32, 1) for x in (weight.scale, weight.zero_point))
    nibbles = (weight.qdata.cpu()[..., None] >> torch.arange(0, 32, 4)).flatten(1) % 16
    return ((torch.where(nibbles < 8, nibbles, nibbles - 16) - zero) * scale).float()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_int4_is_the_product_with_torchaos_own_numbers(device, dtype):
    layer, weight, bias, x = quantized(device, dtype=dtype, **INT4)
    with devicehub.routes() as routes:
        actual = layer(x.to(device))
    assert "npu::npu_weight_quant_batchmatmul" in routes.native
    assert_close(actual.cpu(), F.linear(x.float(), dequantized(layer.weight), bias).to(dtype))
    assert decibels(actual, F.linear(x.float(), weight, bias)) > 20


def test_int4_is_the_same_when_loaded_compiled_or_scaled(device):
    layer, _, _, x = quantized(device, **INT4)
    loaded = torch.nn.Linear(128, 48, device="meta")
    loaded.load_state_dict(torch.load(saved(layer.state_dict())), assign=True)
    expected = layer(x.to(device))
    assert loaded(x.to(device)).equal(expected)
    assert torch.compile(loaded, fullgraph=True)(x.to(device)).equal(expected)
    layer.weight.act_pre_scale = torch.tensor(2).to(device)
    assert layer(x.to(device) / 2).equal(expected)


@pytest.mark.parametrize("place", ["quantizer", "product"])
def test_a_torchao_that_has_mended_the_sign_is_left_alone(device, place):
    from devicehub_npu import torchao_int4

    layer, weight, bias, x = quantized(device, **INT4)
    kind = type(layer.weight)
    patched = sys.modules[torchao_int4.MODULE]._linear_npu

    def from_hp(*args):
        made = kind.from_hp(*args)
        made.zero_point.mul_(-1 if place == "quantizer" else 1)
        return made

    later = types.SimpleNamespace(
        Int4PlainInt32Tensor=types.SimpleNamespace(from_hp=from_hp),
        _linear_npu=patched if place == "product" else patched.__wrapped__,
    )
    torchao_int4.patch(later)
    actual = later._linear_npu(x.to(device), from_hp(weight.to(device, x.dtype), [1, 32]), None)
    assert decibels(actual + bias.to(device), F.linear(x.float(), weight, bias)) > 20
