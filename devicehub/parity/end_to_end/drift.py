"""How far two runs drift apart, and whether rounding explains it.

Rounding can grow without bound in training. So its effect is measured, on a third run: the
baseline again, with noise of the size of rounding added to its results.
"""

from __future__ import annotations

import itertools
import statistics

from devicehub.parity.calls.call import unobserved
from devicehub.parity.report.findings import Drift, EndToEnd
from devicehub.parity.run_log import LOSS, Excerpt, RunLog

#: How many times the noisy run's drift, or else a single rounding, another device may drift.
SLACK, JUMP = 16, 32
#: No more than this is ever put down to rounding, unless the noisy run drifts a quarter as far.
APART = 0.125
NEIGHBOURS = 16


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


def _size(sample: Excerpt) -> float:
    values = sample.values.double().nan_to_num(0.0, 0.0, 0.0)
    return float(values.abs().max()) if values.numel() else 0.0


def _by_rounding(baseline: list[Excerpt], noisy: list[Excerpt], in_order: bool) -> dict[int, float]:
    """By ``id``, how far rounding may move each excerpt.

    One noisy run is a small sample, so each gets no less than its neighbours, or than before.
    """
    pairs = _pairs(baseline, noisy)
    distances = list(itertools.starmap(_distance, pairs))
    by_name: dict[str, float] = {}
    found, usual = {}, statistics.median(distances or [0.0])
    for position, (excerpt, _) in enumerate(pairs):
        if in_order:
            usual = statistics.median(distances[max(position - NEIGHBOURS, 0) : position + 1])
        by_name[excerpt.name] = max(by_name.get(excerpt.name, 0.0), distances[position])
        found[id(excerpt)] = max(by_name[excerpt.name], usual)
    return found


def compare_runs(run: RunLog, baseline: RunLog, noisy: RunLog | None = None) -> EndToEnd:
    """Without a ``noisy`` run, only a drift that builds up gradually is put down to rounding."""
    outcome = EndToEnd(baseline.device, different_paths=_fork(run, baseline))
    usual, chaos = max(run.roundoff, baseline.roundoff, 2.0**-15), None
    began: dict[str, Drift] = {}
    with unobserved():
        for part, drifts in (("modules", outcome.modules), ("results", outcome.results)):
            pairs = _pairs(getattr(run, part), getattr(baseline, part))
            natural = _by_rounding(
                getattr(baseline, part), getattr(noisy, part, []), part == "modules"
            )
            largest = max((_size(theirs) for _, theirs in pairs), default=0.0)
            for ours, theirs in pairs:
                step = f" at step {ours.step}" * (part == "modules" and ours.step > 1)
                drift = Drift(ours.name + step, _distance(ours, theirs))
                (outcome.losses if ours.name == LOSS else drifts).append(drift)
                outcome.limit = outcome.limit or ours.limit or theirs.limit
                # A result far smaller than the rest, such as a zero gradient, may be all noise.
                slight = part == "results" and max(_size(ours), _size(theirs)) < usual * largest
                if outcome.limit or outcome.suspect or slight:
                    continue
                expected = natural.get(id(theirs), 0.0)
                # They part where this drift first stood out, if it has done so ever since.
                first = began.pop(ours.name, drift)
                if drift.distance > 2 * max(usual, expected):
                    began[ours.name] = first
                if drift.distance > min(
                    max(JUMP * usual, SLACK * expected), max(APART, 4 * expected)
                ):
                    outcome.suspect = first
                    why = f", where rounding gives about {expected:.1g}" * bool(noisy)
                    outcome.notes.append(f"{drift.name} is {drift.distance:.2g} apart{why}.")
                usual = usual if noisy else max(usual, drift.distance)
            if (
                middle := statistics.median(list(natural.values())[-NEIGHBOURS:] or [0])
            ) > APART / 4:
                chaos = f"rounding alone moves this run by {middle:.1g}, which could hide a fault"
    outcome.notes += [
        "For this comparison, the device's draws were replaced by the CPU's."
    ] * run.shared
    if run.closed or baseline.closed:
        chaos = f"only the steps up to {run.step - 1} were run on both sides"
    outcome.limit = outcome.limit or (None if outcome.suspect else chaos)
    return outcome
