"""A plain accelerate loop, with gradient accumulation and clipping.

devicehub run -d npu examples/huggingface/accelerate_loop.py
"""

import itertools

import accelerate
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main() -> dict:
    torch.manual_seed(0)
    inputs = torch.randn(64, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    losses = []
    for batch, target in itertools.chain(loader, loader, loader):
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(batch), target)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return {"device": loss.device.type, "losses": losses}


if __name__ == "__main__":
    print(main())
