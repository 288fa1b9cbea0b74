"""A program written for CUDA, with one line added: mixed precision, a profile and a checkpoint.

devicehub run -d npu examples/written_for_cuda.py [FOLDER]
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch_npu.contrib import transfer_to_npu  # noqa: F401


def main(folder: Path) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cuda", init_scale=256)
    inputs = torch.randn(32, 16, device="cuda")
    targets = inputs.sum(1, keepdim=True)

    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        for step in range(21):
            with torch.autocast("cuda"):
                loss = nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if step % 10 == 0:
                print(f"step {step} on {loss.device}: loss {loss.item():.3f}")

    print(profiler.key_averages().table(sort_by="self_device_time_total", row_limit=6))
    profiler.export_chrome_trace(str(folder / "trace.json"))
    torch.save(model.state_dict(), folder / "model.pt")
    print(f"Wrote trace.json and model.pt to {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp()))
