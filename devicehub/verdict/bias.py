"""Errors that are too small for any one element to show, but that lean one way.

Rounding has no sign. Truncation, a wrong scale and a wrong approximation do. An operator's signed
errors are gathered cheaply as it is called. That only raises a suspicion, because repeated values
repeat their rounding. It is settled by running one call on many inputs that are drawn afresh.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from devicehub.verdict.exactness import Exactness, exactness_of, numbers_in

#: What each row of ``signed_errors`` says when its mean is positive, and when it is negative.
LEANINGS = (
    ("its results are too large in magnitude", "its results are too small in magnitude"),
    ("its results are too high", "its results are too low"),
    *(
        (f"its {size} {sign} results are too high", f"its {size} {sign} results are too low")
        for sign in ("positive", "negative")
        for size in ("smallest", "small", "large", "largest")
    ),
)
#: The bias that is no fault, in roundings: of the result, and of float32 arithmetic behind it.
OF_THE_RESULT = 0.08
OF_THE_ARITHMETIC = {Exactness.ONE_OPERATION: 0.25, Exactness.ALGORITHM: 48.0}
#: Standard errors that raise a suspicion, and that confirm one over ``RUNS`` runs or more.
SUSPICIOUS, CERTAIN = 3.0, 7.0
RUNS = 48


def signed_errors(got: Any, expected: Any) -> Any:
    """Rows of relative errors, in the order of ``LEANINGS``, with NaN outside a row's group.

    Reproducing scripts quote this function, so it needs nothing but torch.
    """
    got, expected = (t.flatten()[:: t.numel() // 4096 | 1].double() for t in (got, expected))
    usable = got.isfinite() & expected.isfinite() & (expected != 0)
    got, expected = got[usable], expected[usable]
    size = expected.abs()
    errors = (got - expected) / size.maximum(size.median() / 4)
    band = ((size / size.median()).log2() / 2 + 2).floor().clamp(0, 3) + 4 * (expected < 0)
    groups = band == torch.arange(8, device="cpu")[:, None]
    return torch.vstack([errors * expected.sign(), errors, errors.where(groups, torch.nan)])


def allowed_bias(
    dtype: torch.dtype,
    name: str,
    args: Any,
    kwargs: Mapping[str, Any],
    bits: int | None,
    composed: bool,
) -> float:
    """``bits`` is the declared precision of float32 inputs. A call that is ``composed`` of other
    arithmetic rounds its constants and what lies between, the same way for every element.
    """
    unit, numbers = torch.finfo(dtype).eps / 2, numbers_in((args, kwargs))
    # A number may be held in float32, and a division by it be a product with its reciprocal.
    arithmetic = OF_THE_ARITHMETIC.get(exactness_of(name, args, kwargs), 0.0) + 2 * bool(numbers)
    allowed = (1.5 if composed else OF_THE_RESULT) * unit + arithmetic * (1 + 3 * composed) * min(
        unit, 2.0**-24
    )
    if dtype == torch.float64 and composed:
        # No finer reference shows which of its results are what cancellation left.
        allowed *= 64
    if dtype == torch.float16:
        # Some chips round a number, or a constant made from it, to float16 first. bfloat16 is too
        # coarse for that to pass. An epsilon is too small to matter.
        allowed += unit * any((abs(n) > 2.0**-14 and n % 1) or abs(n) > 2048 for n in numbers)
    return allowed + (4 * 2.0**-bits if bits and bits < 23 and dtype == torch.float32 else 0.0)


def can_lean(result: Any) -> bool:
    floats = isinstance(result, torch.Tensor) and result.is_floating_point() and result.itemsize > 1
    return floats and result.layout == torch.strided and not result.is_nested


def _bounded(got: torch.Tensor, expected: torch.Tensor, allowed: float) -> torch.Tensor:
    """A few large errors are for the judge of single elements."""
    bound = 4 * max(torch.finfo(got.dtype).eps, allowed)
    return signed_errors(got, expected).clamp(-bound, bound)


class Tally:
    """The signed errors of one result of one operator against the CPU's, over its calls."""

    def __init__(self) -> None:
        self._sums = torch.zeros(3, len(LEANINGS), dtype=torch.float64, device="cpu")

    def add(
        self, got: torch.Tensor, cpu: torch.Tensor, allowed: float, composed: bool, sure: float
    ) -> bool:
        """Whether this call, or all calls so far, look biased by ``sure`` standard errors."""
        # Even where more is allowed, rounding in one direction is not.
        least = allowed / 2 if composed else min(allowed / 2, torch.finfo(cpu.dtype).eps / 8)
        errors = _bounded(got, cpu, allowed) / least
        own = torch.stack([errors.isfinite().sum(1), errors.nansum(1), errors.square().nansum(1)])
        self._sums += own
        count, total, squares = torch.cat([own, self._sums], 1)
        return bool((total.abs() > torch.maximum(count, sure * squares.sqrt())).any())


@dataclass(frozen=True)
class Bias:
    """The mean of one row of ``signed_errors``. It was clearest in the run of ``seed``."""

    row: int
    size: float
    runs: int
    seed: int

    def __str__(self) -> str:
        return (
            f"{LEANINGS[self.row][self.size < 0]}, by {abs(self.size):.2g} of their size on "
            f"average over {self.runs} runs, and rounding has no sign"
        )


def redrawn(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """Values like these, but with other digits. They only shrink, to stay in any domain."""
    if not can_lean(tensor):
        return tensor
    random = torch.Generator().manual_seed(seed)
    draws = torch.rand(tensor.numel() + 1, generator=random, dtype=torch.float64, device="cpu")
    factors = (1 - draws[0] / 2) * (1 - draws[1:].view(tensor.shape) / 8)
    return (tensor.detach() * factors).to(tensor.dtype)


def _directions(got: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """For rounding away from zero, towards it, up and down: how many values that would change, and
    how many of the device's are not what it gives.
    """
    nearest, finite = exact.to(got.dtype), exact.isfinite()
    other = nearest.nextafter(torch.where(exact > nearest, torch.inf, -torch.inf).to(got.dtype))
    inexact = finite & (exact != nearest)
    sides = (
        other.abs() > nearest.abs(),
        other.abs() < nearest.abs(),
        other > nearest,
        other < nearest,
    )
    return torch.stack(
        [
            torch.stack(
                [
                    (inexact & side).sum(),
                    (finite & (got != other.where(inexact & side, nearest))).sum(),
                ]
            )
            for side in sides
        ]
    )


def confirm(
    run: Callable[[int], Sequence[torch.Tensor]], allowed: float, elements: int
) -> Bias | None:
    """``run(seed)`` gives the device's, the CPU's and the reference's result, on redrawn inputs.

    The device must lean one way from both of the others, since the CPU has biases of its own. Or
    it must give just what rounding in one direction gives, however little that is. The reference
    is rounded first: a constant added to rounded values is rounded one way even when that is right.
    """
    means, directions = [], torch.zeros(4, 2, dtype=torch.int64, device="cpu")
    # A result of very few elements needs more runs to tell.
    most, last = RUNS * max(8 // elements, 1), None
    for runs in range(1, most + 1):
        got, cpu, exact = run(runs - 1)
        eps = torch.finfo(got.dtype).eps
        # A result that hardly moves with the inputs only repeats its one rounding.
        if last is not None and last.shape == exact.shape:
            exact, last = exact.where(~exact.isclose(last, eps, 0), torch.nan), exact
        else:
            last = exact
        directions += _directions(got, exact)
        # Where the CPU is far from the reference, a result is only what cancellation left.
        near = 16 * max(eps, allowed)
        got = got.where(cpu.double().isclose(exact.double(), near, 0), torch.nan)
        others = cpu, exact.to(got.dtype)
        means.append(torch.stack([_bounded(got, each, allowed).nanmean(1) for each in others]))
        if runs % (most // 6):
            continue
        stacked = torch.stack(means)
        mean, count = stacked.nanmean(0), stacked.isfinite().sum(0)
        error = ((stacked - mean).square().nansum(0) / count / (count - 1)).sqrt()
        # Early on, it is enough that it may yet turn out so.
        least = (CERTAIN * error * (runs / most) ** 1.5).clamp(min=allowed * runs / most)
        rows = ((mean.abs() > least) & (count > runs / 2)).all(0) & (mean[0] * mean[1] > 0)
        directed = (directions[:, 0] > 16 * runs / most) & (
            directions[:, 1] <= directions[:, 0] / 50
        )
        rows[:2] |= directed.view(2, 2).any(1)
        if not rows.any():
            return None
    row = int(rows.nonzero()[0])
    clearest = (stacked[:, 0, row] * mean[1, row]).nan_to_num().argmax()
    return Bias(row, float(mean[1, row]), most, int(clearest))
