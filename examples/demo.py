"""Trains a small CNN and a small transformer on a plugin device and on the CPU, side by side.

Usage: python examples/demo.py [DEVICE]     (default: npu)
"""

import argparse
from collections.abc import Callable

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import devicehub

STEPS = 30
BATCH = 32
CLASSES = 8
LENGTH = 12


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(64, CLASSES),
    )


def noisy_stripes() -> tuple[Tensor, Tensor]:
    """Images of stripes, to be told apart by their angle."""
    labels = torch.randint(CLASSES, (BATCH,))
    angle = (labels * torch.pi / CLASSES).view(-1, 1, 1, 1)
    axis = torch.arange(16.0)
    images = torch.sin(axis.view(-1, 1) * angle.sin() + axis * angle.cos())
    return images + 0.5 * torch.randn_like(images), labels


class Transformer(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.tokens = nn.Embedding(CLASSES, width)
        self.positions = nn.Parameter(torch.randn(LENGTH, width))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 4, 64, 0.0, "gelu", batch_first=True)
                for _ in range(2)
            )
        )
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.tokens(tokens) + self.positions)).flatten(0, 1)


def reversed_sequences() -> tuple[Tensor, Tensor]:
    tokens = torch.randint(CLASSES, (BATCH, LENGTH))
    return tokens, tokens.flip(1).flatten()


TASKS: dict[str, tuple[Callable[[], nn.Module], Callable[[], tuple[Tensor, Tensor]]]] = {
    "cnn": (cnn, noisy_stripes),
    "transformer": (Transformer, reversed_sequences),
}


def train(name: str, device: torch.device | str) -> list[float]:
    """The loss at each step. Weights and data are drawn on the CPU, the same for every device."""
    make_model, make_batch = TASKS[name]
    torch.manual_seed(0)
    model = make_model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for _ in range(STEPS):
        inputs, labels = (tensor.to(device) for tensor in make_batch())
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description="Train two small models beside the CPU.")
    parser.add_argument("device", nargs="?", default="npu")
    device = devicehub.use(parser.parse_args().device, fallback="error")
    (plugin,) = (plugin for plugin in devicehub.plugins() if plugin.name == device.type)
    label = f"{device} (emulated)" if plugin.status.emulated else str(device)
    with devicehub.routes() as routes:
        for name in TASKS:
            table = Table("step", f"loss on {label}", "loss on cpu", title=name)
            on_device, on_cpu = train(name, device), train(name, "cpu")
            for step in (0, *range(4, STEPS, 5)):
                table.add_row(str(step + 1), f"{on_device[step]:.5f}", f"{on_cpu[step]:.5f}")
            Console().print(table)
    print(f"Calls by route: {routes}")


if __name__ == "__main__":
    main()
