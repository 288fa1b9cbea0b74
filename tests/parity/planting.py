"""Wrong kernels for plain CPU tensors, and a small model to find them in."""

import inspect
import sys

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class Planted(TorchDispatchMode):
    """Stands for a device whose kernel for ``op`` is ``kernel(op, *args, **kwargs)``."""

    def __init__(self, op, kernel):
        super().__init__()
        self.op, self.kernel = op, kernel

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is self.op:
            return self.kernel(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(24)
        self.project = nn.Linear(24, 72)

    def forward(self, x):
        query, key, value = self.project(self.norm(x)).unsqueeze(1).chunk(3, -1)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        gate = torch.sigmoid(value)
        return x + nn.functional.elu((mixed * gate).squeeze(1).transpose(0, 1)).transpose(0, 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 24)
        self.conv = nn.Conv1d(24, 24, 3, padding=1)
        self.batch = nn.BatchNorm1d(24)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(24, 50)

    def forward(self, tokens):
        x = self.embed(tokens).transpose(1, 2)
        x = self.batch(self.conv(x)).transpose(1, 2)
        x = self.blocks(x).clone()
        x[:, 0].fill_(0.5)
        return self.head(x)


def train(steps=1, device="cpu", **options):
    torch.manual_seed(0)
    model = Net().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(steps):
        tokens = torch.randint(50, (3, 10)).to(device)
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def line_of(fragment):
    """The number of the line of this file that has ``fragment``."""
    lines = inspect.getsource(inspect.getmodule(line_of)).splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if fragment in line]
    return number


def run_script(script, monkeypatch, planted=None):
    """Run a script in which the device, but not the CPU, has the planted kernel."""
    monkeypatch.setattr(sys, "argv", ["script"])
    if planted is None:
        return exec(script, {})

    def on_device(run):
        with planted:
            return run("cpu")

    return exec(script.replace("run(DEVICE)", "on_device(run)"), {"on_device": on_device})
