"""Random numbers: repeatable from a seed, different from call to call, and rightly distributed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from devicehub.suite.contract.asserts import clause, require, require_equal
from devicehub.verdict.distributions import cdf_fault
from devicehub.verdict.draws import Draws

COUNT = 50_000


def _draws(device: torch.device, count: int) -> dict[str, Callable[[], torch.Tensor]]:
    def blank() -> torch.Tensor:
        return torch.zeros(count, device=device)

    weights = torch.tensor([0.1, 0.0, 0.6, 0.3]).to(device)
    return {
        "uniform_": lambda: blank().uniform_(-2, 3),
        "normal_": lambda: blank().normal_(1, 2),
        "randint": lambda: torch.randint(-3, 7, (count,), device=device),
        "bernoulli_": lambda: blank().bernoulli_(0.2),
        "bernoulli": lambda: torch.bernoulli(blank() + 0.7),
        "exponential_": lambda: blank().exponential_(3),
        "dropout": lambda: F.dropout(blank() + 1, 0.75),
        "multinomial": lambda: torch.multinomial(weights, count, replacement=True),
        "randperm": lambda: torch.randperm(count, device=device),
    }


@clause
def a_seed_repeats(device: torch.device) -> None:
    for name, draw in _draws(device, 300).items():
        torch.manual_seed(1)
        first, second = draw().cpu(), draw().cpu()
        require(not torch.equal(first, second), f"{name} draws the same values twice")
        torch.manual_seed(1)
        require_equal(draw(), first, f"{name} after the same seed")
        torch.manual_seed(2)
        require(not torch.equal(draw().cpu(), first), f"{name} ignores the seed")


@clause
def state_can_be_restored(device: torch.device) -> None:
    module = torch.get_device_module(device)
    for name, draw in _draws(device, 300).items():
        draw()
        state = module.get_rng_state()
        first = draw()
        module.set_rng_state(state)
        require_equal(draw(), first, f"{name} after set_rng_state")


@clause
def generators_are_independent(device: torch.device) -> None:
    module = torch.get_device_module(device)
    states = torch.get_rng_state(), module.get_rng_state()
    first, second = (
        torch.randn(300, device=device, generator=torch.Generator(device).manual_seed(5))
        for _ in range(2)
    )
    require_equal(first, second, "two generators with one seed")
    require_equal(module.get_rng_state(), states[1], "the default generator's state")
    torch.randn(300, device=device)
    require_equal(torch.get_rng_state(), states[0], "the CPU generator's state")


@clause
def calls_do_not_share_values(device: torch.device) -> None:
    torch.manual_seed(3)
    first, second = (torch.rand(2000, device=device).cpu() for _ in range(2))
    shared = int(torch.isin(first, second).sum())
    require(shared < 20, f"two calls of rand have {shared} of 2000 values in common")


@clause
def distributions_are_the_cpus(device: torch.device) -> None:
    torch.manual_seed(4)
    on_cpu = _draws(torch.device("cpu"), COUNT)
    for name, draw in _draws(device, COUNT).items():
        values = draw().cpu()
        fault = cdf_fault(values, on_cpu[name]())
        require(not fault, f"{name}: {fault}")
        lag = float(torch.corrcoef(torch.stack([values[1:], values[:-1]]).double())[0, 1])
        require(abs(lag) < 7 / math.sqrt(COUNT), f"neighbours of {name} correlate by {lag:.3f}")


@clause
def many_calls_have_the_right_rate_and_no_pattern(device: torch.device) -> None:
    torch.manual_seed(5)
    module, draws = torch.get_device_module(device), Draws()
    laws: dict[str, dict[str, Any]] = {
        "uniform_": {"from": -2.0, "to": 3.0},
        "normal_": {"mean": 1.0, "std": 2.0},
        "bernoulli_": {"p": 0.3},
        "exponential_": {"lambd": 3.0},
        "random_": {"from": 0, "to": 100},
        "native_dropout": {"p": 0.1, "train": True},
    }
    for (name, law), count in itertools.product(
        laws.items(), [*[1 << 18] * 3, *[4099, 1 << 16] * 4, *[512] * 300]
    ):
        ones, before = torch.ones(count), module.get_rng_state().numpy().tobytes()
        result = getattr(torch.ops.aten, name)(ones.to(device), *law.values())
        values = (result[0] if name == "native_dropout" else result).cpu()
        states = before, module.get_rng_state().numpy().tobytes()
        fault = draws.add(name, {**law, "input": ones}, [values], states)
        require(not fault, f"{name}: {fault}")


@clause
def dropout_scales_what_it_keeps(device: torch.device) -> None:
    for p in (0.1, 0.5):
        kept = F.dropout(torch.ones(500, device=device), p).cpu().unique()[1:].tolist()
        right = len(kept) == 1 and math.isclose(kept[0], 1 / (1 - p), rel_tol=1e-6)
        require(right, f"dropout with p={p} makes ones into {kept[:3]}")


@clause
def dropout_backward_uses_the_forward_mask(device: torch.device) -> None:
    ones = torch.ones(37, 41, device=device, requires_grad=True)
    dropped = F.dropout(ones, 0.5)
    (gradient,) = torch.autograd.grad(dropped, ones, torch.ones_like(dropped))
    require_equal(gradient, dropped, "dropout's gradient")
