"""Prints what libraries compute where they have a branch for the NPU.

Run as ``DEVICE ORDER``: the libraries are imported ``before`` or ``after`` the device is activated.
"""

import json
import sys

import devicehub

DEVICE, ORDER = sys.argv[1:]
if DEVICE != "cpu" and ORDER == "after":
    devicehub.use(DEVICE, fallback="error")

import torch  # noqa: E402
import transformers as hf  # noqa: E402
from diffusers.models.activations import GEGLU  # noqa: E402
from diffusers.models.normalization import RMSNorm  # noqa: E402
from transformers import MistralModel, SwinModel  # noqa: E402

if DEVICE != "cpu":
    devicehub.use(DEVICE, fallback="error")


def swin(device):
    model = SwinModel(
        hf.SwinConfig(image_size=32, embed_dim=16, depths=[2], num_heads=[2], window_size=4)
    )
    for name, weight in model.named_parameters():
        if "bias_table" in name:
            torch.nn.init.normal_(weight)
    return model.eval().to(device)(torch.randn(1, 3, 32, 32).to(device))[0]


def geglu(device):
    return GEGLU(8, 8).to(device)(4 * torch.randn(16, 8).to(device))


def rms_norm(device):
    return RMSNorm(8, 1e-6).to(device)(torch.randn(4, 8).to(device, torch.bfloat16))


def sliding_window(device, padded=False):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    config = hf.MistralConfig(
        vocab_size=32, num_hidden_layers=1, sliding_window=3, initializer_range=0.3, **sizes
    )
    model, mask = MistralModel(config).eval().to(device), torch.ones(2, 12, dtype=torch.int64)
    mask[1, 12 - 3 * padded :] = 0
    if device == "npu":
        model.set_attn_implementation("flash_attention_2")
    result = model(torch.randint(32, (2, 12)).to(device), attention_mask=mask.to(device))[0]
    return result[mask.bool()]


def padded_sliding_window(device):
    return sliding_window(device, padded=True)


results = {}
for case in (swin, geglu, rms_norm, sliding_window, padded_sliding_window):
    for where in {"cpu", DEVICE}:
        torch.manual_seed(0)
        results[f"{case.__name__} on {where}"] = case(where).flatten().tolist()
print(json.dumps(results))
