"""What parity costs on a distilgpt2 training step with AdamW, in process CPU time."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

import torch

import devicehub
from benchmarks import real_work
from benchmarks.timing import peak_mebibytes


def measure(device: str, quick: bool) -> dict[str, float]:
    torch.set_num_threads(1)
    tiny = {"n_embd": 24, "vocab_size": 100} if quick else {}
    model = real_work.distilgpt2(**tiny).train().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def seconds_per_step(steps: int) -> float:
        start = time.process_time()
        for _ in range(steps):
            tokens = torch.randint(model.config.vocab_size, (2, 64)).to(device)
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            torch.accelerator.synchronize()
        return (time.process_time() - start) / steps

    seconds_per_step(2)
    plain, plain_memory = seconds_per_step(3), peak_mebibytes()
    with devicehub.parity.watch() as every_call:
        checked = [seconds_per_step(1) / plain for _ in range(3)]
    with devicehub.parity.watch(sample=True) as some_calls:
        sampled = seconds_per_step(50) / plain
    memory = peak_mebibytes()
    assert every_call.ok and some_calls.ok, "a search for a fault's cause was timed too"
    with tempfile.TemporaryDirectory() as folder:
        with devicehub.parity.watch(record=(file := Path(folder, "step.zip"))):
            seconds_per_step(1)
        recorded = file.stat().st_size
    return {
        "Seconds for an unchecked step": plain,
        "Operator calls in a step": every_call.calls // 3,
        **{f"Checked step {i}, over an unchecked one": x for i, x in enumerate(checked, 1)},
        "Mean of 50 steps with `sample=True`, over an unchecked one": sampled,
        "GiB of peak memory, unchecked": plain_memory / 1024,
        "GiB of peak memory, checked": memory / 1024,
        "MB in a recording of one step": recorded / 1e6,
    }
