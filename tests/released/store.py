"""Stores what users of a release may have kept: ``python store.py CHECKOUT ARCHIVE``.

Run it with that release installed. Every later version is tested against the archive.
"""

import sys
import tarfile
import tempfile
from pathlib import Path
from subprocess import check_call

import devicehub

SHOWN = ("README.md", "docs/*.md", "devicehub/include/devicehub/*.h", "examples/opencl/**/*.*")


def pages():
    """The text of the first release's manual, by file name without its suffix."""
    with tarfile.open(Path(__file__).with_name("0.1.0.tar.gz")) as tar:
        names = [name for name in tar.getnames() if name.endswith(".md") and "stored" not in name]
        return {Path(name).stem: tar.extractfile(name).read().decode() for name in names}


def model():
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 18, 3), nn.BatchNorm2d(18), nn.GELU(), nn.Flatten(), nn.Linear(72, 5)
    return nn.Sequential(*layers)


def store_files(folder):
    device = devicehub.use("npu")
    import torch
    import torch_npu

    network, images = model().to(device), torch.randn(2, 3, 4, 4)
    optimizer = torch.optim.AdamW(network.parameters())
    with devicehub.parity.watch(record=folder / "recording.zip"):
        network(images.to(device)).square().mean().backward()
        optimizer.step()
    network[4].weight.data = torch_npu.npu_format_cast(network[4].weight.data, 29)
    state = {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
    state["generator"] = torch.npu.get_rng_state()
    after = {"draws": torch.rand(8, device=device), "output": network.eval()(images.to(device))}
    state |= {"images": images, **{name: each.detach().cpu() for name, each in after.items()}}
    torch.save(state, folder / "checkpoint.pt")
    # With no allowance at all, rounding is a fault, and so gets a script.
    with devicehub.parity.watch(rtol=0.0, atol=0.0) as report:
        torch.special.i0(torch.rand(9).to(device))
    (folder / "reproducer.py").write_text(report.first_divergence.script)


if __name__ == "__main__":
    checkout, archive = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder, tarfile.open(archive, "w:gz") as tar:
        for language in ("python", "c"):
            new = ["-m", "devicehub", "new", f"old_{language}", "--lang", language]
            check_call([sys.executable, *new], cwd=folder)
        store_files(Path(folder))
        tar.add(folder, "stored")
        for file in sorted(file for pattern in SHOWN for file in checkout.glob(pattern)):
            tar.add(file, file.relative_to(checkout))
