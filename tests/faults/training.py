"""A small model that uses most kinds of kernel, and one step of training it."""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GELU())
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 3)

    def forward(self, images):
        tokens = self.norm(self.stem(images).flatten(2).mT).unsqueeze(1).contiguous()
        attended = F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)
        return self.head(F.dropout(attended, 0.1).mean((1, 2)))


def step(model, optimizer, images, labels):
    device = next(model.parameters()).device
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images.to(device)), labels.to(device))
    loss.backward()
    optimizer.step()
    return loss.item()


class FirstStep:
    """The same first step, as often as it is asked for."""

    def __init__(self, device):
        torch.manual_seed(0)
        self.model = Model().to(device)
        self.start = [tensor.clone() for tensor in self.model.state_dict().values()]
        self.dataset = torch.randn(15_000, 2, 3, 3)

    def reset(self):
        torch._foreach_copy_(list(self.model.state_dict().values()), self.start)
        self.model.zero_grad()
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        torch.get_device_module().manual_seed(0)
        torch.accelerator.synchronize()

    def step(self):
        # Large enough to need a segment of its own, once the cache is empty.
        images = self.dataset.to(self.start[0].device)[:2]
        return step(self.model, self.optimizer, images, torch.tensor([0, 2]))

    def weights(self):
        return torch.cat([p.detach().flatten() for p in self.model.parameters()]).tolist()
