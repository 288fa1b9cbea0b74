"""Trains a small model on each rank. The first argument names a fault that starts late."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

fault, steps = sys.argv[1], int(sys.argv[2])
START = steps * 7 // 10
dist.init_process_group("staged")
rank, device = dist.get_rank(), torch.device("flaky", int(os.environ["LOCAL_RANK"]))


class Exp(nn.Module):
    def forward(self, x):
        return (-x.square()).exp()


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), Exp(), nn.Linear(8, 1)).to(device)
replica = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(rank)
for step in range(1, steps + 1):
    x = torch.randn(16, 4)
    if step == START and rank == 1:
        sys.modules["flaky"].on.add(fault)
        if fault == "replica":
            model[0].bias.data += 1e-3
    scale = torch.tensor(float(fault == "nan" and rank == 1 and step >= START)).to(device)
    optimizer.zero_grad()
    loss = (replica(x.to(device)) - 1).square().mean() * (1 - 2 * scale).sqrt()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
