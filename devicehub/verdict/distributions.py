"""Judges random results, which no two devices draw alike, by their distribution."""

from __future__ import annotations

from typing import Any

import torch

DRAWS = 16
#: About as many elements of a large result, evenly spaced, stand for all.
MOST_ELEMENTS = 4096
#: Standard errors by which two means may differ. Chance passes it about once in 10^8 times.
LIMIT = 9.0
#: Leaves room for rounding where the draws hardly vary.
MARGIN = 0.02


def _real(draws: list[torch.Tensor]) -> torch.Tensor:
    step = draws[0].numel() // MOST_ELEMENTS | 1
    values = torch.stack([draw.to_dense().resolve_conj().flatten()[::step] for draw in draws])
    real = torch.view_as_real(values) if values.is_complex() else values
    return real.double().reshape(len(draws), -1)


def cdf_fault(ours: Any, theirs: Any) -> Any:
    """For two flat tensors of independent values: the Kolmogorov-Smirnov test.

    Reproducing scripts quote this function, so it needs nothing but torch.
    """
    rounding = torch.finfo(ours.dtype if ours.is_floating_point() else torch.float64)
    ours, theirs = (t.double().nan_to_num(torch.inf).sort().values for t in (ours, theirs))
    gap = 0.0
    for a, b in ((ours, theirs), (theirs, ours)):
        rounded_up = a + a.abs().nan_to_num() * 4 * rounding.eps + 2 * rounding.tiny
        share_of_a = torch.searchsorted(a, a, right=True).double() / len(a)
        share_of_b = torch.searchsorted(b, rounded_up, right=True).double() / len(b)
        gap = max(gap, float((share_of_a - share_of_b).max()))
    # By the Dvoretzky-Kiefer-Wolfowitz bound, chance passes this about once in 10^12 times.
    limit = (0.01 if rounding.bits < 32 else 0.005) + (14 / len(ours) + 14 / len(theirs)) ** 0.5
    if gap > limit:
        return f"its distribution is {gap:.3f} from the CPU's, where chance allows {limit:.3f}"
    return None


def distribution_fault(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> str | None:
    """Each list holds independent draws of one result. A draw's elements may be correlated."""
    if expected[0].numel() == 0:
        return None
    got, cpu = _real(actual), _real(expected)
    finite = cpu[cpu.isfinite()]
    if finite.numel() == cpu.numel() and got.isnan().any():
        return "it draws NaN, which the CPU never does"
    if not finite.numel():
        return None
    centre = finite.median()
    spread = (finite - centre).abs().clamp(max=1e30)
    scale = max(float(spread.mean().minimum(8 * spread.quantile(0.75))), 0.1 * abs(float(centre)))
    # Squashing keeps heavy tails from deciding, and unlike ranks it does not magnify rounding.
    got, cpu = (((t - centre) / (scale or 1.0)).tanh().nan_to_num(0.0) for t in (got, cpu))

    varies = (cpu[1:] - cpu[:-1]).abs().amax(1) > 10 * MARGIN
    if varies.all() and (got == got[0]).all():
        return "every call draws the same values"
    for moment, power in (("mean", 1), ("spread", 2)):
        ours, theirs = got.pow(power).mean(1), cpu.pow(power).mean(1)
        error = ((ours.var() + theirs.var()) / DRAWS).sqrt()
        if (ours.mean() - theirs.mean()).abs() > LIMIT * error + MARGIN:
            return f"the {moment} of its values is not the CPU's, over {DRAWS} draws"
    return None
