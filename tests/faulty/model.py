"""A small image classifier, with attention over its patches, that uses every faulty kernel."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, CLASSES = 64, 4, 5


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, **masking):
        parts = self.project(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*parts, **masking)
        return x + mixed.transpose(1, 2).flatten(2)


class Net(nn.Module):
    def __init__(self, sharpness):
        super().__init__()
        self.sharpness = sharpness
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.embed = nn.Linear(4, WIDTH)
        self.causal, self.padded = Attention(), Attention()
        self.expand = nn.Linear(WIDTH, 32 * WIDTH)
        self.shrink = nn.Linear(16 * WIDTH, WIDTH, bias=False)
        self.floor = nn.Parameter(torch.linspace(-1, 0, WIDTH))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, images):
        pixels = F.relu(self.stem(images))
        pixels = F.silu(pixels.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        patches = F.adaptive_avg_pool2d(pixels, 3).flatten(2).transpose(1, 2)
        x = self.causal(self.embed(patches), is_causal=True)
        visible = torch.arange(x.shape[1], device=x.device) < 6
        x = self.padded(x, attn_mask=visible.view(1, 1, 1, -1))

        values, gates = self.expand(x).chunk(2, -1)
        x = x + self.shrink(F.gelu(4 * values) * torch.tanh(gates))
        x = F.elu(x.transpose(1, 2)).transpose(1, 2)
        x = torch.maximum(x, self.floor)
        x = torch.sub(x, x.mean(1, keepdim=True), alpha=0.5)

        weights = torch.softmax(self.sharpness * x.sum(-1, keepdim=True), 1)
        logits = self.head((weights * x).sum(1))
        return F.log_softmax(logits, -1), self.calibrate(logits.detach())

    def calibrate(self, logits):
        """Confidences that are written in place, row by row."""
        table = logits.new_ones(len(logits) + 2, CLASSES)
        torch.sigmoid(logits, out=table[:-2])
        table[:-2].T.addcdiv_(logits.T, logits.T.exp() + 1, value=0.1)
        return table


def example(dtype="float32", nan=False, sharpness=1.0, side=8):
    """A network and its input, on the CPU."""
    torch.manual_seed(0)
    dtype = getattr(torch, dtype)
    images = torch.randn(2, 3, side, side).to(dtype, memory_format=torch.channels_last)
    if nan:
        images[0, 0, 0, 0] = torch.nan
    return Net(sharpness).to(dtype), images


def step(network, images):
    """The results of one forward and backward pass."""
    scores, table = network(images)
    return scores, table, torch.autograd.grad(-scores[:, 0].sum(), list(network.parameters()))
