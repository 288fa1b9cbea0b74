"""Work in which the arithmetic or the copying is real."""

from __future__ import annotations

import functools
from typing import Any

import torch

from benchmarks.timing import Time, timed

MODELS = ["distilgpt2", "ResNet-50"]
COPIES = ["upload", "download", "on the card", "cast to FRACTAL_NZ", "cast to NC1HWC0"]


def distilgpt2(**changes: int) -> Any:
    import transformers

    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, **changes))


@functools.lru_cache(maxsize=1)
def _model(device: str, name: str) -> tuple[Any, torch.Tensor]:
    """The published architecture with random weights, which cost the same to compute."""
    import transformers

    if name == "distilgpt2":
        return distilgpt2().eval().to(device), torch.randint(50_000, (1, 128)).to(device)
    torch.manual_seed(0)
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return model.eval().to(device), torch.randn(4, 3, 224, 224).to(device)


def model(device: str, name: str, training: bool) -> Time:
    network, x = _model(device, name)
    torch.nn.Module.train(network, training)
    optimizer = torch.optim.SGD(network.parameters(), 1e-6)

    def step() -> None:
        with torch.set_grad_enabled(training):
            logits = network(x).logits
        if training:
            logits.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return timed(device, step, 1)


def copy(device: str, name: str) -> float:
    """Its rate on 128 MiB, as a share of memcpy's."""
    import torch_npu

    host, other = (torch.ones(16, 64, 256, 256, dtype=torch.float16) for _ in range(2))
    source, target = host.to(device), host.to(device)
    work = {
        "upload": lambda: target.copy_(host),
        "download": lambda: other.copy_(source),
        "on the card": lambda: target.copy_(source),
        "cast to FRACTAL_NZ": lambda: torch_npu.npu_format_cast(source, 29),
        "cast to NC1HWC0": lambda: torch_npu.npu_format_cast(source, 3),
    }[name]
    to, values = (memoryview(x.numpy()).cast("B") for x in (other, host))
    pairs = [
        (
            timed(device, lambda: to.__setitem__(slice(None), values), 1).wall,
            timed(device, work, 1).wall,
        )
        for _ in range(5)
    ]
    return min(memcpy for memcpy, _ in pairs) / min(ours for _, ours in pairs)
