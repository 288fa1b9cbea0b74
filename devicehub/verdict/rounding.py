"""How much of one result's error rounding explains."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from devicehub.verdict import traits
from devicehub.verdict.evidence import NUDGE, Evidence, largest
from devicehub.verdict.exactness import Exactness, numbers_in, wrong_elements
from devicehub.verdict.tensors import is_inexact

#: Allowances, in units of roundoff: for the result's dtype, and for the arithmetic behind it.
RESULT_ROUNDINGS = 4
ARITHMETIC_ROUNDINGS = 32
#: How many times the CPU's own error, or the effect of rounding the inputs, a device may have.
SLACK = 8
#: How many times the CPU's usual error a half-precision sum may have, over all its elements.
NARROW = 3.5
#: After this many runs on nudged inputs, costlier evidence is gathered too.
FIRST_NUDGES = 3
MOST_NUDGES = 16
CHUNK = 1 << 16


@dataclass(frozen=True)
class Tolerance:
    """Replaces the automatic allowance with ``atol + rtol * |reference|``."""

    rtol: float = 0.0
    atol: float = 0.0

    def __post_init__(self) -> None:
        if not (self.rtol >= 0 and self.atol >= 0):
            raise ValueError(f"rtol and atol must be 0 or more, not {self.rtol} and {self.atol}")


@dataclass(frozen=True)
class Verdict:
    """``kind`` is "same", "rounding", or a fault: "structure", "shape", "dtype", "nan", "infinity"
    or "value".

    ``error`` is the largest error over the largest magnitude: against the reference for a fault,
    beside the CPU's own ``cpu_error``, and otherwise against the CPU in the same dtype. ``output``
    counts the leaves of the result; ``element`` is the index of the worst element.
    """

    kind: str = "same"
    message: str = ""
    error: float = 0.0
    cpu_error: float = 0.0
    output: int = 0
    element: tuple[int, ...] = ()

    @property
    def ok(self) -> bool:
        return self.kind in ("same", "rounding")


class Output:
    """One result tensor whose bits differ from the CPU's."""

    def __init__(
        self,
        evidence: Evidence,
        position: int,
        got: torch.Tensor,
        cpu: torch.Tensor,
        terms: int,
        bits: int | None,
        tolerance: Tolerance | None,
    ) -> None:
        self.evidence, self.position, self.shape, self.tolerance = (
            evidence,
            position,
            cpu.shape,
            tolerance,
        )
        self.parts = 2 if cpu.is_complex() else 1
        self.exactness = Exactness.ALGORITHM if tolerance or bits else evidence.exactness
        self.got, self.cpu = self._flat(got), self._flat(cpu)
        self.sums = terms > 1
        if not is_inexact(cpu):
            return
        self.limits = limits = torch.finfo(cpu.dtype)
        self.unit = limits.eps / 2
        # Sums of half-precision numbers are to be kept in float32.
        arithmetic = min(self.unit, 2.0**-24) * (ARITHMETIC_ROUNDINGS + 4 * math.sqrt(terms))
        declared = 2.0**-bits if bits is not None and self.cpu.dtype == torch.float32 else 0.0
        self.spread = arithmetic + SLACK * declared
        self.relative = RESULT_ROUNDINGS * self.unit + self.spread
        # The terms of a sum may each be rounded to the inputs' dtype.
        terms_limits = (
            evidence.coarsest if self.sums and evidence.coarsest.eps > limits.eps else limits
        )
        self.input_unit = terms_limits.eps / 2
        # Subnormal numbers may be flushed to zero, except in float16, where gradients live there.
        self.floor = terms_limits.smallest_normal
        if self.floor > 2.0**-126:
            self.floor *= terms_limits.eps * RESULT_ROUNDINGS * math.sqrt(terms)
        self.cancels = self.sums and evidence.name not in traits.NEVER_CANCELS
        if self.cancels:
            self.floor += self.spread * self._small_magnitude()

    def _flat(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.resolve_conj().resolve_neg()
        if not tensor.is_complex():
            return tensor.reshape(-1)
        if self.exactness != Exactness.BITS:
            # Which part of a complex NaN is NaN depends on how a product was written out.
            tensor = tensor.masked_fill(tensor.isnan(), complex(math.nan, math.nan))
        return torch.view_as_real(tensor).reshape(-1)

    @functools.cached_property
    def _sample(self) -> torch.Tensor:
        """Positions that stand for the whole tensor."""
        count = self.cpu.numel()
        if count <= CHUNK:
            return torch.arange(count, device="cpu")
        random = torch.Generator().manual_seed(0)
        return torch.randint(count, (CHUNK // 4,), generator=random, device="cpu")

    def _small_magnitude(self) -> float:
        """A size that most elements exceed. A mean would be swamped by a mask's huge values."""
        sizes = self.cpu[self._sample].double().abs()
        sizes = sizes[(sizes > 0) & sizes.isfinite()]
        return float(sizes.kthvalue(sizes.numel() // 8 + 1).values) if sizes.numel() else 0.0

    def _magnitude(self, values: torch.Tensor) -> torch.Tensor:
        """Both parts of a complex number are as uncertain as the larger."""
        if self.parts == 1:
            return values.abs()
        return values.abs().nan_to_num(0.0, 0.0, 0.0).view(-1, 2).amax(1).repeat_interleave(2)

    def _from(self, results: list[Any]) -> torch.Tensor | None:
        result = results[self.position] if self.position < len(results) else None
        if not isinstance(result, torch.Tensor) or result.shape != self.shape:
            return None
        flat = self._flat(result)
        return flat if flat.shape == self.cpu.shape else None

    def judge(self, known_wrong: bool) -> Verdict:
        if not self.cpu.is_floating_point():
            return self._judge_integers()
        doubtful, difference = self._far_from_cpu()
        if known_wrong and not self.tolerance and doubtful.numel() > self.cpu.numel() / 16:
            return Verdict("value", "it is wrong again", difference, output=self.position)
        if self.exactness != Exactness.ALGORITHM:
            wrong = self._inexact()
        else:
            wrong = self._unexplained(doubtful) if doubtful.numel() else doubtful
        if wrong.numel() or (wrong := self._summed_narrowly(doubtful)).numel():
            return self._fault(wrong)
        return Verdict("rounding", error=difference, output=self.position)

    @functools.cached_property
    def exact(self) -> torch.Tensor:
        exact = self._from(self.evidence.exact)
        return self.cpu if exact is None else exact

    def _inexact(self) -> torch.Tensor:
        """The positions that are further off than the operator's class allows."""
        leeway = 0.0
        if "add" in self.evidence.name or "sub" in self.evidence.name:
            # A number may be rounded first, to float32 or to the result's dtype.
            numbers = torch.tensor(
                numbers_in(self.evidence.args), dtype=torch.float64, device="cpu"
            )
            leeway = largest(numbers.to(self.cpu.dtype) - numbers)
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[self.cpu.itemsize]
        at = (self.got.view(bits) != self.cpu.view(bits)).nonzero().flatten()
        got, cpu = self.got[at], self.cpu[at]
        wrong = wrong_elements(self.exactness, got, cpu, cpu, leeway)
        if wrong.any():  # Only then is the reference worth a run.
            wrong = wrong_elements(self.exactness, got, cpu, self.exact[at], leeway)
        return at[wrong]

    def _summed_narrowly(self, doubtful: torch.Tensor) -> torch.Tensor:
        """Partial sums in half precision may keep each element within its own allowance."""
        applies = self.cpu.itemsize == 2 and self.evidence.name in traits.ONLY_SUMS
        if self.tolerance or not applies or self.cpu.numel() < 16:
            return doubtful[:0]
        got, cpu = (
            t[self._sample].double().nan_to_num(0.0, 0.0, 0.0) for t in (self.got, self.cpu)
        )
        # One rounding gives about 0.4 units, on average.
        rounding = 0.4 * self.unit * cpu.norm() + self.floor * len(cpu) ** 0.5
        if (got - cpu).norm() > NARROW * rounding:
            exact = self.exact[self._sample].double().nan_to_num(0.0, 0.0, 0.0)
            errors = (got - exact).abs()
            if errors.norm() > NARROW * max(rounding, (cpu - exact).norm()):
                return self._sample[errors >= errors.square().mean().sqrt()]
        return doubtful[:0]

    def _judge_integers(self) -> Verdict:
        wrong = ((self.got != self.cpu) & (self.got != self.exact)).nonzero().flatten()
        return self._fault(wrong) if wrong.numel() else Verdict("rounding", output=self.position)

    def _far_from_cpu(self) -> tuple[torch.Tensor, float]:
        """The positions in doubt, and the relative size of the difference."""
        dtype = torch.float64 if self.cpu.dtype == torch.float64 else torch.float32
        relative, floor = (0.0, 0.0) if self.tolerance else (self.relative, self.floor)
        doubtful, difference, scale = [torch.empty(0, dtype=torch.int64, device="cpu")], 0.0, 0.0
        for start in range(0, self.cpu.numel(), CHUNK):
            got, cpu = (t[start : start + CHUNK].to(dtype) for t in (self.got, self.cpu))
            size = self._magnitude(cpu).nan_to_num_(0.0, 0.0)
            gap = (got - cpu).abs_()
            excess = torch.sub(gap, size, alpha=relative)
            if not float(excess.max()) <= floor:
                agree = (excess <= floor) | (got == cpu) | (got.isnan() & cpu.isnan())
                doubtful.append((~agree).nonzero().flatten() + start)
                gap.nan_to_num_(0.0, 0.0)
            difference, scale = max(difference, float(gap.max())), max(scale, float(size.max()))
        return torch.cat(doubtful), difference / scale if scale else 0.0

    def _unexplained(self, doubtful: torch.Tensor) -> torch.Tensor:
        """The positions whose error against the reference is more than rounding."""
        count = doubtful.numel()
        at = torch.cat([doubtful, self._sample])
        got, cpu, exact = (t[at].double() for t in (self.got, self.cpu, self.exact))
        size = exact.abs() if self.parts == 1 else self._magnitude(self.exact)[at].double()
        size.nan_to_num_(0.0, 0.0)
        error, own = self._error(got, exact), self._error(cpu, exact).nan_to_num_(0.0, 0.0)
        if self.cpu.dtype == torch.float64:
            own = self._own_error_in_float64(at, exact)
        error[count:] = torch.minimum(error, self._error(got, cpu) + own)[count:]
        if self.tolerance:
            return doubtful[(error > self.tolerance.atol + self.tolerance.rtol * size)[:count]]

        # Beyond this the CPU differs from the reference in meaning, as in nan_to_num or at a jump.
        # A device may still side with the CPU there.
        error[self._error(got, cpu) < own / SLACK] = 0.0
        own[own > largest(cpu) / SLACK] = 0.0
        noise = (own > RESULT_ROUNDINGS * self.unit * size) & (own < self.unit**0.5 * largest(cpu))
        cancellation = largest(own[noise])
        known = self.relative * size + self.floor + SLACK * (own + cancellation / 2)
        if self.cancels and (sizes := size[count:][size[count:] > 0]).numel():
            # Terms that cancel exactly in one order of summation leave a rounding in another.
            terms = min(float(sizes.max()), 1000 * float(sizes.median()))
            known += (self.spread + self.input_unit) * terms * (size <= terms * 2.0**-40)
        allowed, slopes, jitter = known, torch.zeros_like(known), torch.zeros_like(known)
        for nudges in range(MOST_NUDGES + 1):
            share = error / allowed
            wrong = doubtful[share[:count] > 1]
            if not wrong.numel() and not self._coarse(share[count:], (own / allowed)[count:]):
                return wrong
            # A dense error far beyond the allowance is not worth more runs.
            hopeless = nudges > FIRST_NUDGES + 1 and int((share > 1000).sum()) > 64
            if hopeless or share.isinf().any() or nudges == MOST_NUDGES:
                break
            slopes += (self._moved(self.evidence.nudged(nudges), at, exact) / NUDGE).square()
            slope = (slopes / (nudges + 1)).sqrt()
            if nudges >= FIRST_NUDGES:
                # Cancellation inside an operator shows only in arithmetic as coarse as a device's.
                shaken = self.evidence.shaken(nudges, 2 * min(self.unit, 2.0**-24))
                jitter = torch.maximum(jitter, self._moved(shaken, at, exact))
                if self.evidence.name in traits.SAMPLES_A_GRID:
                    error[self._across_a_jump(nudges, at, got, exact)] = 0.0
            allowed = known + (SLACK * self.input_unit + self.spread) * slope + SLACK * jitter
        return wrong if wrong.numel() else doubtful

    def _own_error_in_float64(self, at: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        """No wider reference shows it, so it is the CPU's error in float32, scaled down."""
        return self._moved(self.evidence.narrowed, at, exact) * 2.0**-29

    def _moved(self, results: list[Any], at: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        """How far nudged inputs moved each element, jumps aside."""
        if (values := self._from(results)) is None:
            return torch.zeros_like(exact)
        moved = (values[at].double() - exact).abs().nan_to_num_(0.0, 0.0)
        jump = 2.0**-12 * max(largest(exact), self.evidence.largest_input)
        return moved.masked_fill_(moved > jump, 0.0)

    def _across_a_jump(
        self, seed: int, at: torch.Tensor, got: torch.Tensor, exact: torch.Tensor
    ) -> torch.Tensor:
        """Where a computed coordinate was rounded into the next cell."""
        if (values := self._from(self.evidence.shaken(seed, 2 * self.input_unit))) is None:
            return torch.zeros_like(exact, dtype=torch.bool)
        across = values[at].double()
        jump = (across - exact).abs()
        steep = jump > 2 * SLACK * self.input_unit * largest(exact)
        return steep & ((got - across).abs() < jump / SLACK)

    def _coarse(self, shares: torch.Tensor, cpu_shares: torch.Tensor) -> bool:
        """Rounding rarely uses up its allowance; sums kept in too few bits do so all over."""
        usual = 1 / SLACK + 2 / math.sqrt(shares.numel()) + float(cpu_shares.mean())
        return self.sums and float(shares.clamp(max=1).mean()) > usual

    def _error(self, values: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        """Distances; infinite where only one side is NaN, and short for a marginal overflow."""
        error = (values - exact).abs()
        overflow = values.isinf() & exact.isfinite() & (values.sign() == exact.sign())
        error = torch.where(overflow, (self.limits.max - exact.abs()).clamp(min=0), error)
        same = (values == exact) | (values.isnan() & exact.isnan())
        return error.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0.0)

    def _fault(self, wrong: torch.Tensor) -> Verdict:
        got, exact = self.got[wrong].double(), self.exact[wrong].double()
        errors = (got - exact).abs()
        worst = int(wrong[errors.nan_to_num(math.inf, math.inf).argmax()])
        value, right, on_cpu = (t[worst].item() for t in (self.got, self.exact, self.cpu))
        scale = largest(self.exact.double()) or largest(got) or 1.0
        place = torch.unravel_index(torch.tensor(worst // self.parts, device="cpu"), self.shape)
        element = tuple(map(int, place))
        kind = "value"
        if math.isnan(value) or math.isnan(right):
            kind = "nan"
        elif math.isinf(value) or math.isinf(right):
            kind = "infinity"
        show = "{:.7g}".format if self.cpu.is_floating_point() else str
        message = (
            f"{wrong.numel()} of {self.cpu.numel()} values are wrong; {list(element)} is "
            f"{show(value)}, not {show(right)} (the CPU gives {show(on_cpu)})"
        )
        cpu_error = largest(self.cpu.double() - self.exact.double()) / scale
        return Verdict(kind, message, largest(errors) / scale, cpu_error, self.position, element)
