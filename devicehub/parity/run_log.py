"""The course of one whole run, and the comparison of two."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from devicehub._torch import private
from devicehub.parity.calls.call import copy_to_cpu, unobserved
from devicehub.parity.calls.check import RANDOM
from devicehub.parity.report.findings import Drift, EndToEnd, Line, Site
from devicehub.verdict import traits

if TYPE_CHECKING:
    from devicehub.parity.session import Session
    from devicehub.verdict.operators import Operator

MOST_LINES = 100_000
MOST_MODULE_CALLS = 2000
MODULE_VALUES = 1024
RESULT_VALUES = 1 << 16
#: Drift builds up gradually. This many times all earlier drift, at one stroke, is something else.
JUMP = 32
KINKS = "at a kink, such as ReLU's, gradients magnify rounding"


@dataclass(frozen=True)
class Excerpt:
    """Values spread over a tensor. ``excuse`` says why they may differ from another run's."""

    name: str
    shape: tuple[int, ...]
    values: torch.Tensor
    excuse: str | None


@dataclass
class RunLog:
    device: str
    origin: tuple[str, int] | None = None
    lines: list[Line] = field(default_factory=list)
    modules: list[Excerpt] = field(default_factory=list)
    results: list[Excerpt] = field(default_factory=list)
    #: The coarsest roundoff that the run has used.
    roundoff: float = 2.0**-24
    #: Whether any call was rounded otherwise than on the CPU, and whether any went unchecked.
    rounded: bool = False
    unchecked: bool = False
    excuse: str | None = None

    def note_call(
        self, operator: Operator, args: Any, kwargs: Any, values: list[Any], site: Site
    ) -> None:
        line = site.library_line or site.line
        computes = site.phase == "forward" and operator.family not in traits.TRANSFER
        if line and computes and len(self.lines) < MOST_LINES and self.lines[-1:] != [line]:
            self.lines.append(line)
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        for tensor in tensors:
            if tensor.is_floating_point():
                self.roundoff = max(self.roundoff, torch.finfo(tensor.dtype).eps / 2)
        if site.phase == "optimizer" and self.excuse == KINKS:
            self.excuse = None  # Give the later reason to what comes later.
        if self.excuse:
            return
        places = [t.device for t in tensors] + [v for v in values if isinstance(v, torch.device)]
        if operator.is_random(args, kwargs) and any(place.type != "cpu" for place in places):
            self.excuse = f"{operator.name} draws the device's own random numbers at {site}"
        elif site.phase == "optimizer":
            self.excuse = f"the optimizer at {site.line and site.line.short} can magnify rounding"
        elif self.rounded and site.phase == "backward":
            self.excuse = KINKS
        elif self.rounded and (operator.name in traits.SELECTS or operator.name in traits.STEPS):
            self.excuse = f"{operator.name} at {site} can turn rounding into another choice"

    def note_checks(self, session: Session) -> None:
        self.rounded = session.rounded
        self.roundoff = max(self.roundoff, 2.0 ** -(session.fewest_bits + 1))
        latest = session.report.unchecked[-1:]
        self.unchecked |= any(remark.reason != RANDOM for remark in latest)

    def note_module(self, path: str, output: Any) -> None:
        if len(self.modules) < MOST_MODULE_CALLS and private.current_autograd_node() is None:
            for _, tensor in itertools.islice(_tensors("", output), 1):
                self.modules.append(self._sample(path, tensor, MODULE_VALUES))

    def note_results(self, name: str, results: Any) -> None:
        found = itertools.islice(_tensors(name, results), MOST_MODULE_CALLS)
        self.results += [self._sample(path, tensor, RESULT_VALUES) for path, tensor in found]

    def _sample(self, name: str, tensor: torch.Tensor, count: int) -> Excerpt:
        with unobserved():
            values = copy_to_cpu(tensor.detach()).to_dense().flatten()
            if values.numel() > count:
                random = torch.Generator().manual_seed(0)
                values = values[torch.randint(values.numel(), (count,), generator=random)]
            values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
            return Excerpt(name, tuple(tensor.shape), values.clone(), self.excuse)


def _tensors(name: str, value: Any, depth: int = 0) -> Any:
    """The tensors and floats in a result, each with a name."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        if not (value.is_meta or value.is_nested or value.is_quantized):
            yield name, value
    elif isinstance(value, float):
        yield name, torch.tensor(value, dtype=torch.float64, device="cpu")
    elif isinstance(value, torch.nn.Module):
        yield from _tensors(name, dict(value.named_parameters()), depth)
    elif depth < 4 and isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(f"{name}.{key}" if name else str(key), item, depth + 1)


def _distance(ours: Excerpt, theirs: Excerpt) -> float:
    if ours.shape != theirs.shape or ours.values.shape != theirs.values.shape:
        return 1.0
    a, b = ours.values.double(), theirs.values.double()
    finite = a.isfinite() & b.isfinite()
    if not (finite | (a == b) | (a.isnan() & b.isnan())).all():
        return 1.0
    size = float(max(a[finite].norm(), b[finite].norm()))
    return float((a - b)[finite].norm()) / size if size else 0.0


def _pairs(ours: list[Excerpt], theirs: list[Excerpt]) -> list[tuple[Excerpt, Excerpt]]:
    """The n-th sample of each name, with the other run's."""
    waiting: dict[str, list[Excerpt]] = {}
    for sample in reversed(theirs):
        waiting.setdefault(sample.name, []).append(sample)
    return [(sample, waiting[sample.name].pop()) for sample in ours if waiting.get(sample.name)]


def _fork(run: RunLog, baseline: RunLog) -> str | None:
    for ours, theirs in itertools.zip_longest(run.lines, baseline.lines):
        if (ours and (ours.file, ours.number)) != (theirs and (theirs.file, theirs.number)):
            a, b = (
                f"{line.short} ({line.source})" if line else "nothing more"
                for line in (ours, theirs)
            )
            return f"{run.device} ran {a} where {baseline.device} ran {b}"
    return None


def compare_runs(run: RunLog, baseline: RunLog) -> EndToEnd:
    outcome = EndToEnd(baseline.device, different_paths=_fork(run, baseline))
    # When each call is right and the calls are the same, any difference is rounding, grown.
    open_question = (
        outcome.different_paths
        or run.unchecked
        or baseline.unchecked
        or not (run.rounded or baseline.rounded)
    )
    usual = max(run.roundoff, baseline.roundoff, 2.0**-15)
    with unobserved():
        for drifts, pairs in (
            (outcome.modules, _pairs(run.modules, baseline.modules)),
            (outcome.results, _pairs(run.results, baseline.results)),
        ):
            largest = max((_size(theirs) for _, theirs in pairs), default=0.0)
            for ours, theirs in pairs:
                drift = Drift(ours.name, _distance(ours, theirs))
                drifts.append(drift)
                # A result far smaller than the rest, such as a zero gradient, may be all noise.
                noise = drifts is outcome.results and max(_size(ours), _size(theirs)) < (
                    usual * largest
                )
                if drift.distance > JUMP * usual and not (
                    noise or outcome.suspect or outcome.notes
                ):
                    if excuse := ours.excuse or theirs.excuse:
                        outcome.notes.append(f"The runs part at {ours.name}, and may: {excuse}.")
                    elif open_question:
                        outcome.suspect = drift
                if not noise:
                    usual = max(usual, drift.distance)
    return outcome


def _size(sample: Excerpt) -> float:
    values = sample.values.double().nan_to_num(0.0, 0.0, 0.0)
    return float(values.abs().max()) if values.numel() else 0.0
