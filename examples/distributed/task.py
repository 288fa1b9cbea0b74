"""The model and data that the scripts in this folder train. Run alone, it uses one CPU process."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

STEPS = 6
BATCH = 24


def new_model() -> nn.Sequential:
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(33, 33), nn.LayerNorm(33), nn.GELU()) for _ in range(3)]
    return nn.Sequential(nn.Linear(16, 33), *blocks, nn.Linear(33, 5))


def new_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def batches(rank: int = 0, ranks: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
    """This rank's share of each batch."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        inputs = torch.randn(BATCH, 16, generator=generator)
        yield inputs[rank::ranks], inputs[rank::ranks, :5].argmax(1)


def train(model: nn.Module, device: torch.device, rank: int, ranks: int) -> Iterator[Tensor]:
    """Yields this rank's loss at each step."""
    optimizer = new_optimizer(model)
    for inputs, labels in batches(rank, ranks):
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


def report(loss: Tensor) -> None:
    print(f"loss {loss.item():.6f} on {loss.device.type}")


if __name__ == "__main__":
    for loss in train(new_model(), torch.device("cpu"), rank=0, ranks=1):
        report(loss)
