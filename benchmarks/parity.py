"""What parity costs on a distilgpt2 training step with AdamW, as ratios of process CPU time."""

from __future__ import annotations

import argparse
import resource
import tempfile
import time
from pathlib import Path

import devicehub


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-d", "--device", default="cpu_ref")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--steps", type=int, default=50, help="for sampling; 0 to stop before it")
    args = parser.parse_args()
    device = devicehub.use(args.device)

    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    torch.manual_seed(0)

    def seconds_per_step(steps: int) -> float:
        start = time.process_time()
        for _ in range(steps):
            tokens = torch.randint(model.config.vocab_size, (args.batch, args.tokens)).to(device)
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            torch.accelerator.synchronize()
        return (time.process_time() - start) / steps

    def peak() -> str:
        return f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB"

    seconds_per_step(2)
    plain = seconds_per_step(3)
    print(f"unchecked: {plain:.2f} s a step; {peak()}", flush=True)
    with devicehub.parity.watch() as report:
        for step in (1, 2, 3):
            ratio = seconds_per_step(1) / plain
            print(f"every call, step {step}: {ratio:.1f} times; {peak()}", flush=True)
    print(f"  {report.checked} of {report.calls} calls checked, ok={report.ok}")
    if not args.steps:
        return

    with devicehub.parity.watch(sample=True) as report:
        ratio = seconds_per_step(args.steps) / plain
    print(f"sampling, {args.steps} steps: {ratio:.2f} times; {peak()}")
    print(f"  {report.checked} of {report.calls} calls checked, ok={report.ok}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        with devicehub.parity.watch(record=Path(folder, "step.zip")) as report:
            seconds_per_step(1)
        print(*report.notes)


if __name__ == "__main__":
    main()
