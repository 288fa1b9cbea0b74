"""Times a training step of a small GPT on one core: on torch's CPU, on ``jax``, and in plain JAX.

All sides start from the same weights and get the same batches, so their losses must agree.
"""

import copy
import functools
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor, nn

import devicehub
from benchmarks.parity import HEADS, WIDTH, WORDS, Block

LAYERS, BATCH, TOKENS = 2, 16, 32
RATE, BETAS, EPS, DECAY = 1e-3, (0.9, 0.999), 1e-8, 0.01
WARM_UP, STEPS = 4, 30

#: From a batch on the host, of one token more than the model reads, to the loss.
Step = Callable[[Tensor], float]


def gpt() -> nn.Module:
    blocks = (Block() for _ in range(LAYERS))
    return nn.Sequential(
        nn.Embedding(WORDS, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)
    )


def in_torch(model: nn.Module, device: str, compiled: bool = False) -> Step:
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, BETAS, EPS, DECAY)

    def loss_of(tokens: Tensor) -> Tensor:
        scores = model(tokens[:, :-1]).flatten(0, 1)
        return nn.functional.cross_entropy(scores, tokens[:, 1:].flatten())

    forward, update = (torch.compile(f) if compiled else f for f in (loss_of, optimizer.step))

    def step(tokens: Tensor) -> float:
        optimizer.zero_grad()
        loss = forward(tokens.to(device))
        loss.backward()
        update()
        torch.accelerator.synchronize()
        return loss.item()

    return step


def loss_in_jax(weights: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["0.weight"][tokens[:, :-1].ravel()]
    for i in range(1, LAYERS + 1):
        parts = linear(f"{i}.attend.1", norm(f"{i}.attend.0", x))
        query, key, value = parts.reshape(BATCH, TOKENS, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        scores = query @ key.mT * (WIDTH // HEADS) ** -0.5
        mixed = jax.nn.softmax(jnp.where(jnp.tri(TOKENS, dtype=bool), scores, -jnp.inf)) @ value
        x = x + linear(f"{i}.mix", mixed.transpose(0, 2, 1, 3).reshape(x.shape))
        hidden = linear(f"{i}.feed.1", norm(f"{i}.feed.0", x))
        x = x + linear(f"{i}.feed.3", jax.nn.gelu(hidden, approximate=False))
    scores = jax.nn.log_softmax(linear(f"{LAYERS + 2}", norm(f"{LAYERS + 1}", x)))
    return -jnp.take_along_axis(scores, tokens[:, 1:].reshape(-1, 1), 1).mean()


def in_jax(model: nn.Module) -> Step:
    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        count, weights, means, squares = state
        loss, grads = jax.value_and_grad(loss_in_jax)(weights, tokens)
        count, (first, second) = count + 1, BETAS
        for name, grad in grads.items():
            means[name] = first * means[name] + (1 - first) * grad
            squares[name] = second * squares[name] + (1 - second) * grad * grad
            spread = jnp.sqrt(squares[name] / (1 - second**count)) + EPS
            change = RATE / (1 - first**count) * means[name] / spread
            weights[name] = weights[name] * (1 - RATE * DECAY) - change
        return (count, weights, means, squares), loss

    weights = {name: jnp.array(each.numpy()) for name, each in model.state_dict().items()}
    state = (jnp.zeros((), "float32"), weights, *jax.tree.map(jnp.zeros_like, (weights, weights)))

    def step(tokens: Tensor) -> float:
        nonlocal state
        state, loss = jax.block_until_ready(update(state, tokens.numpy()))
        return float(loss)

    return step


def compare(steps: dict[str, Step]) -> dict[str, tuple[float, float]]:
    """Seconds for the first step and for a later one. The sides take turns."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(WARM_UP + STEPS):
        tokens, losses = torch.randint(WORDS, (BATCH, TOKENS + 1)), {}
        for name, step in steps.items():
            start = time.process_time()
            losses[name] = step(tokens)
            seconds[name].append(time.process_time() - start)
        if max(losses.values()) - min(losses.values()) > 1e-3:
            raise SystemExit(f"The losses differ: {losses}")
    return {name: (each[0], statistics.median(each[WARM_UP:])) for name, each in seconds.items()}


def sides() -> dict[str, Step]:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    devicehub.use("jax", fallback="error")
    torch.manual_seed(0)
    model = gpt()
    return {
        "torch's CPU": in_torch(model, "cpu"),
        "`jax`, eager": in_torch(model, "jax"),
        "`jax`, compiled": in_torch(model, "jax", compiled=True),
        "The step written by hand under `jax.jit`": in_jax(model),
    }


if __name__ == "__main__":
    print(json.dumps(compare(sides())))
