"""Device-specific operators, said in a way that any device understands.

Each takes the operator's arguments by name, and returns the results that mean the same on every
device. What a forward operator saves for its backward one is private, so it is computed afresh.
Reproducing scripts quote these functions, so each needs nothing but torch.
"""

from __future__ import annotations

from typing import Any

import torch


def attention(**a: Any) -> Any:
    query, key, value = (a[name].detach() for name in ("query", "key", "value"))
    mask = a.get("attn_bias", a.get("attn_mask"))
    gradient = a.get("grad_out", a.get("grad_out_"))
    with torch.set_grad_enabled(gradient is not None):
        inputs = [t.requires_grad_(gradient is not None) for t in (query, key, value)]
        causal = a["is_causal"]
        if causal and mask is not None:
            later = torch.ones(query.shape[-2], key.shape[-2], device=mask.device).triu(1).bool()
            mask, causal = mask.masked_fill(later, mask.is_floating_point() and -torch.inf), False
        grouped = query.shape[-3] != key.shape[-3]
        result = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=a["scale"], enable_gqa=grouped
        )
        return (result,) if gradient is None else torch.autograd.grad(result, inputs, gradient)


def batch_norm(**a: Any) -> Any:
    names = ("input", "weight", "bias", "running_mean", "running_var", "training")
    momentum = a["exponential_average_factor"]
    return torch.native_batch_norm(*(a[n] for n in names), momentum, a["epsilon"])[:1]  # type: ignore[call-arg]


def batch_norm_backward(**a: Any) -> Any:
    x, weight, eps = a["input"], a["weight"], a.get("eps", a.get("epsilon"))
    training = a.get("train", a.get("update", True))
    running = (None, None) if training else (a["running_mean"], a["running_var"])
    _, *saved = torch.ops.aten.native_batch_norm(x, weight, None, *running, training, 0.0, eps)
    gradient, wanted = a.get("grad_out", a.get("grad_output")), a.get("output_mask", [True] * 3)
    return torch.ops.aten.native_batch_norm_backward(
        gradient, x, weight, *running, *saved, training, eps, wanted
    )


def matmul_backward(**a: Any) -> Any:
    with torch.enable_grad():
        inputs = [a[name].detach().requires_grad_() for name in ("self", "other")]
        return torch.autograd.grad(torch.matmul(*inputs), inputs, a["grad"])


def linear_backward(**a: Any) -> Any:
    gradient, x = (a[name].reshape(-1, a[name].shape[-1]) for name in ("grad_output", "self"))
    return a["grad_output"] @ a["weight"], gradient.T @ x, gradient.sum(0)


def softmax(**a: Any) -> Any:
    x = a["self"]
    wider = torch.promote_types(x.dtype, torch.float32) if a["half_to_float"] else None
    return x.softmax(a["dim"], dtype=wider)


def log_softmax(**a: Any) -> Any:
    x = a["self"]
    wider = torch.promote_types(x.dtype, torch.float32) if a["half_to_float"] else None
    return x.log_softmax(a["dim"], dtype=wider)


def log_sigmoid_backward(**a: Any) -> Any:
    return a["grad_output"] * torch.sigmoid(-a["self"])


def lstm_cell(**a: Any) -> Any:
    parts = [a[name] for name in ("input_gates", "hidden_gates", "input_bias", "hidden_bias")]
    wider = torch.promote_types(a["cx"].dtype, torch.float32)
    gates: Any = sum(part.to(wider) for part in parts if part is not None)
    admit, forget, candidate, show = gates.chunk(4, 1)
    cell = forget.sigmoid() * a["cx"] + admit.sigmoid() * candidate.tanh()
    return (show.sigmoid() * cell.tanh()).to(a["cx"].dtype), cell.to(a["cx"].dtype)


def lstm_cell_backward(**a: Any) -> Any:
    """The workspace is the same wherever this operator exists: the four gates, activated."""
    dtype = a["cx"].dtype
    wider = torch.promote_types(dtype, torch.float32)
    admit, forget, candidate, show = a["workspace"].to(wider).chunk(4, 1)
    squashed = a["cy"].to(wider).tanh()
    hidden, cell = (0 if a[name] is None else a[name].to(wider) for name in ("grad_hy", "grad_cy"))
    cell = cell + hidden * show * (1 - squashed**2)
    parts = [
        cell * candidate * admit * (1 - admit),
        cell * a["cx"] * forget * (1 - forget),
        cell * admit * (1 - candidate**2),
        hidden * squashed * show * (1 - show),
    ]
    gates = torch.cat(parts, 1).to(dtype)
    return gates, (cell * forget).to(dtype), gates.sum(0) if a["has_bias"] else None


def gru_cell(**a: Any) -> Any:
    wider = torch.promote_types(a["hx"].dtype, torch.float32)
    given, hidden = (
        (a[f"{side}_gates"].to(wider) + (0 if bias is None else bias)).chunk(3, 1)
        for side, bias in (("input", a["input_bias"]), ("hidden", a["hidden_bias"]))
    )
    reset, update = (given[0] + hidden[0]).sigmoid(), (given[1] + hidden[1]).sigmoid()
    candidate = (given[2] + reset * hidden[2]).tanh()
    return (torch.lerp(candidate, a["hx"].to(wider), update).to(a["hx"].dtype),)


def refill_dropout(result: torch.Tensor, kept: torch.Tensor, x: torch.Tensor, p: float) -> Any:
    """Dropout's result with the dropped values put back, which does not depend on chance."""
    return torch.where(kept, result, result + x / (1 - p))
