"""Single operators, called from Python on small float32 tensors."""

from __future__ import annotations

import functools
import importlib
import itertools
from typing import Any

import torch
from devicehub_npu import faults

from benchmarks.timing import Time, timed

# a, b, c: [n, 4]    w: [4, 4]    v: [4]    batch: [1, n, 4]    image: [1, 4, n, 4]
KERNELS = [
    "a + b", "c.add_(b)", "a - b", "a * b", "a / b", "a * 2.0", "a + 1", "c.mul_(1.0)", "-a",
    "a.abs()", "a.exp()", "a.sqrt()", "a.rsqrt()", "a.tanh()", "a.sigmoid()", "a.relu()",
    "F.gelu(a)", "F.silu(a)", "a.pow(2)", "a.clamp(0, 1)", "a > b", "a == 0",
    "torch.where(mask, a, b)", "a.masked_fill(mask, 0)", "torch.addcmul(a, b, b)",
    "torch.add(a, b, out=c)", "c.zero_()", "c.fill_(1)", "a.half()", "a.t().contiguous()",
    "a.clone()", "torch.cat([a, b])", "a.sum()", "a.mean(-1)", "a.argmax(-1)", "a.cumsum(0)",
    "a.softmax(-1)", "a.log_softmax(-1)", "a @ w", "F.linear(a, w, v)", "torch.bmm(batch, cube)",
    "F.layer_norm(a, (4,), v, v)", "F.embedding(index, w)", "w.index_select(0, index)",
    "F.conv2d(image, kernel)", "F.scaled_dot_product_attention(image, image, image)",
]  # fmt: skip
# CANN keeps no executor for these, so each call takes both phases under either client.
UNREPEATABLE = [
    "a.scatter(0, places, b)", "a.scatter_add(0, places, b)", "c.index_add_(0, index, b)",
    "c.index_put_((index,), b)", "c.index_copy_(0, index, b)", "index.cumsum(0)", "a.cumprod(0)",
    "torch.rand_like(a)", "c.normal_()", "c.bernoulli_(0.5)", "F.dropout(a, 0.1)",
    "F.batch_norm(image, mean, variance, v, v, True)",
]  # fmt: skip
# x: [2, 4, 4, 64]    gamma: [64]    cos, sin: [1, 4, 1, 64]
VENDOR = [
    "npu_rms_norm(x, gamma)[0]", "npu_rotary_mul(x, cos, sin)", "npu_fast_gelu(x)",
    "npu_swiglu(torch.cat([x, x], -1))", "npu_fusion_attention(x, x, x, 4, 'BSND')[0]",
]  # fmt: skip
VIEWS = ["a.view(-1)", "a.t()", "a[1:]", "a.unsqueeze(0)", "torch.empty_like(a)"]

_unseen_sizes = itertools.count(5)


def _operands(device: str, n: int) -> dict[str, Any]:
    shapes = {
        **dict.fromkeys("abc", (n, 4)),
        **dict.fromkeys(("v", "mean", "variance"), (4,)),
        **{"w": (4, 4), "cube": (1, 4, 4), "kernel": (4, 4, 1, 1)},
        **{"batch": (1, n, 4), "image": (1, 4, n, 4)},
    }
    # Only the CPU computes; elsewhere the kernels are null and read nothing.
    make = torch.rand if "cpu" in device else torch.empty
    return {
        **{name: make(shape, device=device) for name, shape in shapes.items()},
        "mask": torch.zeros(n, 4, dtype=torch.bool, device=device),
        "places": torch.zeros(n, 4, dtype=torch.int64, device=device),
        "index": torch.zeros(n, dtype=torch.int64, device=device),
    }


@functools.cache
def _loop(statement: str) -> Any:
    """A function that runs the statement once for each tuple of operands."""
    names = ", ".join(_operands("cpu", 1))
    scope = {"torch": torch, "F": torch.nn.functional}
    exec(f"def loop(calls):\n for {names} in calls: {statement}", scope)
    return scope["loop"]


def repeated(device: str, statement: str, count: int) -> Time:
    calls = [tuple(_operands(device, 4).values())] * count
    _loop(statement)(calls[:10])
    return timed(device, lambda: _loop(statement)(calls), count)


@functools.cache
def _unseen_calls(device: str, turn: int, count: int) -> list[tuple[Any, ...]]:
    return [tuple(_operands(device, next(_unseen_sizes)).values()) for _ in range(count)]


def unseen(device: str, statement: str, count: int, turn: int) -> Time:
    """Every call has a shape that this statement has never had."""
    calls = _unseen_calls(device, turn, count)
    repeated(device, statement, 1)
    return timed(device, lambda: _loop(statement)(calls), count)


@functools.cache
def _layer(device: str, call: str) -> Any:
    shapes = {"gamma": (64,), "cos": (1, 4, 1, 64), "sin": (1, 4, 1, 64)}
    scope = {
        name: torch.empty(shape, dtype=torch.half, device=device) for name, shape in shapes.items()
    }
    scope["gamma"].requires_grad_()
    return eval(
        f"lambda x: torch_npu.{call}",
        {"torch": torch, "torch_npu": importlib.import_module("torch_npu"), **scope},
    )


def with_gradients(device: str, call: str, count: int) -> Time:
    """Each call takes the last one's result, and one backward pass follows, as in a model."""
    layer = _layer(device, call)

    def chain() -> None:
        x = start
        for _ in range(count):
            x = layer(x)
        x.backward(start)

    start = torch.empty(2, 4, 4, 64, dtype=torch.half, device=device, requires_grad=True)
    chain()
    return timed(device, chain, count)


def recurrent_launches(device: str, layer: str, steps: int) -> int:
    """For one forward pass over a sequence, from a given state."""
    model = getattr(torch.nn, layer)(64, 64).to(device)
    x, hidden = (torch.empty(length, 4, 64, device=device) for length in (steps, 1))
    before = faults.launches()
    with torch.no_grad():
        model(x, (hidden, hidden) if layer == "LSTM" else hidden)
    torch.get_device_module(device).synchronize()
    return faults.launches() - before
