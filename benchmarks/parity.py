"""What parity costs on a training step with AdamW, in the process's CPU time on one thread."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import real_work
from benchmarks.timing import peak_mebibytes
from devicehub import parity

WIDTH, HEADS, WORDS = 256, 4, 256

_watching = contextlib.ExitStack()


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        hidden = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.LayerNorm(WIDTH), *hidden)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.attend(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        return x + self.feed(x)


def _timer(model: nn.Module, loss: Callable[[], Any]) -> Callable[[int], float]:
    """Gives the seconds for a step, as the mean of so many."""
    torch.set_num_threads(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def seconds_per_step(steps: int) -> float:
        start = time.process_time()
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            torch.accelerator.synchronize()
        return (time.process_time() - start) / steps

    seconds_per_step(2)
    return seconds_per_step


@functools.cache
def _small_gpt(device: str) -> Callable[[int], float]:
    ends = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), Block(), *ends).to(device)

    def loss() -> torch.Tensor:
        tokens = torch.randint(WORDS, (16, 32)).to(device)
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    return _timer(model, loss)


def small_gpt_steps(device: str, steps: int) -> float:
    return _small_gpt(device)(steps)


def start_watching(device: str, sample: bool) -> None:
    _small_gpt(device)
    _watching.enter_context(parity.watch(sample=sample))


def stop_watching(device: str) -> None:
    """This is where a fault's cause is searched for, which is not timed."""
    _watching.close()


def distilgpt2(device: str, quick: bool) -> dict[str, float]:
    tiny = {"n_embd": 24, "vocab_size": 100} if quick else {}
    model = real_work.distilgpt2(**tiny).train().to(device)

    def loss() -> Any:
        tokens = torch.randint(model.config.vocab_size, (2, 64)).to(device)
        return model(tokens, labels=tokens).loss

    seconds_per_step = _timer(model, loss)
    plain, plain_memory = seconds_per_step(3), peak_mebibytes()
    with parity.watch() as report:
        first, later = seconds_per_step(1), seconds_per_step(2)
    memory = peak_mebibytes()
    assert report.ok, "a search for a fault's cause was timed too"
    with tempfile.TemporaryDirectory() as folder:
        with parity.watch(record=(file := Path(folder, "step.zip"))):
            seconds_per_step(1)
        recorded = file.stat().st_size
    return {
        "Seconds for an unchecked step": plain,
        "The first checked step, over an unchecked one": first / plain,
        "Later checked steps, over an unchecked one": later / plain,
        "GiB of peak memory, unchecked": plain_memory / 1024,
        "GiB of peak memory, checked": memory / 1024,
        "MB in a recording of one step": recorded / 1e6,
    }
