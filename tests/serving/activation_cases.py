"""torch_npu's further activations and Gemma's norm, beside their formulas."""

import torch
from serving.cases import Case
from serving.rotary_cases import data


def clipped(name, x, groups=None, **options):
    """torch_npu leaves the rows after the groups undefined."""
    rows = None if groups is None else groups.sum().item()

    def call(torch_npu, x, groups):
        return torch_npu.npu_clipped_swiglu(x, group_index=groups, **options)[:rows]

    def plain(x, _):
        limit, halves = options.get("limit", 7), "dim" in options
        gate, value = x.float().chunk(2, options["dim"]) if halves else (x[:, ::2], x[:, 1::2])
        gate, value = gate.float().clamp(max=limit), value.float().clamp(-limit, limit)
        slope, bias = options.get("alpha", 1.702), options.get("bias", 1)
        return (gate / (1 + torch.exp(-slope * gate)) * (value + bias)).to(x.dtype)[:rows]

    return Case(f"clipped_swiglu.{name}", call, plain, (x, groups))


def gemma_plainly(x, gamma):
    rstd = (x.float().square().mean(-1, keepdim=True) + 0.5) ** -0.5
    return (x * rstd * (1 + gamma.float())).to(x.dtype), rstd


def fast_gelu_plainly(grad, x):
    out = x.requires_grad_() / (1 + torch.exp(-1.702 * x))
    return out.detach(), *torch.autograd.grad(out, x, grad)


def silu(torch_npu, x):
    out = torch_npu.npu_silu(x.requires_grad_())
    return out.detach(), *torch.autograd.grad(out, x, out.detach())


def silu_plainly(x):
    out = x * x.sigmoid()
    return out, out * (out + x.sigmoid() * (1 - out))


CASES = [
    clipped("neighbours", 6 * data(8, 5).half().T, torch.tensor([2, 0, 1])),
    clipped("halves", data(2, 4, 3), dim=1, alpha=0.7, limit=0.5, bias=-2.0, interleaved=False),
    Case(
        "gemma_rms_norm",
        lambda torch_npu, x, gamma: torch_npu.npu_gemma_rms_norm(x, gamma, 0.5),
        gemma_plainly,
        (data(2, 3, 8).bfloat16(), data(8, seed=1).bfloat16()),
    ),
    Case(
        "fast_gelu.and_gradient",
        lambda torch_npu, grad, x: (
            torch_npu.npu_fast_gelu(x),
            torch_npu.npu_fast_gelu_backward(grad, x),
        ),
        fast_gelu_plainly,
        (data(3, 4, seed=1), data(4, 3).T),
    ),
    Case("silu", silu, silu_plainly, (data(3, 4),)),
]
