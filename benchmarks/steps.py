"""Whole steps of small models, where the host's work is all there is."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.timing import Time, timed

WIDTH, HEADS, TOKENS = 64, 4, 32
Step = Callable[[], object]


def _training(model: nn.Module, x: Tensor, capturable: bool) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), capturable=capturable)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def _encoder(device: str, width: int = WIDTH) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, HEADS, 2 * width, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 2).to(device)


def transformer(device: str, capturable: bool) -> Step:
    return _training(_encoder(device), torch.randn(2, 8, WIDTH).to(device), capturable)


def cnn(device: str, capturable: bool) -> Step:
    def block(inputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]

    model = nn.Sequential(*block(3), *block(16), *block(16), nn.Flatten(), nn.Linear(64, 10))
    return _training(model.to(device), torch.randn(4, 3, 16, 16).to(device), capturable)


def decoding(device: str, capturable: bool) -> Step:
    """Generates TOKENS tokens with two layers, the KV cache growing by concatenation."""
    functional = nn.functional
    table = nn.Embedding(100, WIDTH).to(device)
    sizes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH)]
    layers = [[nn.Linear(*size).to(device) for size in sizes] for _ in range(2)]
    first = torch.zeros(1, 1, dtype=torch.int64, device=device)
    # Outside a graph, prompts differ in length, so the cache's shapes do not just repeat.
    lengths = random.Random(0)

    @torch.no_grad()
    def step() -> None:
        shape = (1, HEADS, 8 if capturable else lengths.randrange(8, 2048), WIDTH // HEADS)
        caches = [[torch.empty(shape, device=device) for _ in "kv"] for _ in layers]
        token = first
        for _ in range(TOKENS):
            x = table(token)
            for (project, merge, up, down), cache in zip(layers, caches, strict=True):
                heads = project(functional.layer_norm(x, (WIDTH,))).view(1, 1, 3 * HEADS, -1)
                query, *new = heads.transpose(1, 2).chunk(3, 1)
                cache[:] = [torch.cat(pair, 2) for pair in zip(cache, new, strict=True)]
                attended = functional.scaled_dot_product_attention(query, *cache)
                x = x + merge(attended.transpose(1, 2).reshape(x.shape))
                x = x + down(functional.gelu(up(functional.layer_norm(x, (WIDTH,)))))
            token = functional.linear(x, table.weight).argmax(-1)

    return step


STEPS = {"transformer training": transformer, "CNN training": cnn, "decoding": decoding}


@functools.cache
def _warm(device: str, name: str, as_graph: bool) -> Step:
    step = STEPS[name](device, as_graph)
    for _ in range(3):
        step()
    if not as_graph:
        return step
    module: Any = torch.get_device_module(device)
    graph = module.NPUGraph()
    with module.graph(graph):
        step()
    return lambda: (graph.replay(), step)  # the step owns the tensors that the graph uses


def measure(device: str, name: str, count: int, as_graph: bool = False) -> Time:
    step = _warm(device, name, as_graph)
    return timed(device, lambda: [step() for _ in range(count)], count)


def allocations(device: str) -> tuple[int, int]:
    """Peak reserved bytes while training on varying lengths; runtime allocations once steady."""
    module: Any = torch.get_device_module(device)
    model, lengths = _encoder(device, 512), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(length: int) -> int:
        optimizer.zero_grad()
        model(torch.empty(8, length, 512, device=device)).square().mean().backward()
        optimizer.step()
        return int(module.memory_stats()["segment.all.allocated"])

    for _ in range(200):
        step(lengths.randrange(16, 512))
    peak = module.max_memory_reserved()
    segments = [step(256) for _ in range(12)]
    return peak, segments[-1] - segments[1]
