"""How far rounding inside a graph can move its results.

The judge knows the rounding of one operator. In a graph every value is rounded, and the errors grow
where values cancel, so they are measured: the reference runs again, and rounds each time otherwise.
"""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from devicehub._torch.compiling import programs
from devicehub.parity.calls.check import Standard
from devicehub.verdict.reference import find_reference
from devicehub.verdict.rounding import ARITHMETIC_ROUNDINGS, MOST_NUDGES, RESULT_ROUNDINGS, SLACK
from devicehub.verdict.tensors import HALVES


class _Rounding(programs.Interpreter):
    """Rounds to grids of random spacing. Equal values stay equal, and small integers exact."""

    def __init__(self, graph: fx.Graph, bits: int | None, seed: int) -> None:
        super().__init__(graph)
        self.bits, self.spacing = bits, 1 + random.Random(seed).random()

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        if getattr(node.target, "is_view", False):
            return value
        limits = torch.finfo(dtype := node.meta["val"].dtype)
        unit = limits.eps * (1 if dtype in HALVES else ARITHMETIC_ROUNDINGS)
        if self.bits and dtype == torch.float32:
            unit = max(unit, 2.0**-self.bits)
        x = value.double()
        step = x.abs().clamp(min=limits.smallest_normal).log2().floor().exp2() * unit
        rounded = (x / (step * self.spacing)).round() * (step * self.spacing)
        return torch.where((x % step == 0) | ~x.isfinite(), x, rounded).to(value.dtype)


def rounding_explains(
    got: Sequence[Tensor],
    meant: fx.Graph,
    run: fx.Graph,
    inputs: Sequence[Tensor],
    standard: Standard,
) -> bool:
    """Whether ``got`` is as near the results of ``meant`` as rounding in ``run`` allows."""
    if standard.tolerance:
        return False

    def on_reference(interpreter: programs.Interpreter) -> list[Tensor]:
        return find_reference(standard.reference)(interpreter, tuple(inputs), {})

    exact, on_cpu = on_reference(programs.Interpreter(meant)), programs.interpret(run, *inputs)
    excesses = [_excess(*each) for each in zip(got, exact, on_cpu, strict=True)]
    unrounded = exact if run is meant else on_reference(programs.Interpreter(run))
    squares = [torch.zeros_like(each) for each in excesses]
    for runs in range(1, MOST_NUDGES + 1):
        rounded = on_reference(_Rounding(run, standard.bits, runs))
        for total, moved, still in zip(squares, rounded, unrounded, strict=True):
            if moved.is_floating_point():
                total += (moved - still).double().nan_to_num(0.0, 0.0, 0.0).square()
        pairs = zip(excesses, squares, strict=True)
        if all((excess <= SLACK * (total / runs).sqrt()).all() for excess, total in pairs):
            return True
    return False


def _excess(got: Tensor, exact: Tensor, on_cpu: Tensor) -> Tensor:
    """Each element's error, less what the result's own rounding allows."""
    agrees = (got == on_cpu) | (got.isnan() & on_cpu.isnan()) | (got == exact)
    if not (got.is_floating_point() or got.is_complex()):
        return (~agrees).double()
    allowed = RESULT_ROUNDINGS * torch.finfo(got.dtype).eps / 2 * exact.abs()
    excess = ((got - exact).abs() - allowed).double().nan_to_num(math.inf, math.inf)
    return excess.masked_fill(agrees, 0.0)
