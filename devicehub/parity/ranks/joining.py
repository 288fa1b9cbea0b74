"""One report from those of all ranks, with their collectives and weights compared."""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from devicehub.parity.ranks.collectives import NO_SCRIPT, check_collectives
from devicehub.parity.ranks.log import Collective, Weights
from devicehub.parity.report import Report
from devicehub.parity.report.findings import Divergence, Site


def join(folder: Path) -> Report:
    reports: dict[int, Report] = {}
    parts: list[Collective] = []
    weights: dict[int, dict[int, Weights]] = defaultdict(dict)
    files = sorted(folder.glob("*.report"), key=lambda file: int(file.stem))
    saved = [pickle.loads(file.read_bytes()) for file in files]
    # A process outside any group, or a rank that was started again, gets a number of its own.
    spare = itertools.count(max([-1, *(rank for rank, *_ in saved)]) + 1)
    for file, (rank, finished, report) in zip(files, saved, strict=True):
        rank = next(spare) if rank < 0 or rank in reports else rank
        report.notes += ["It ended early, so its faults have no scripts."] * (not finished)
        reports[rank] = report
        for entry in _entries(file.with_suffix(".log")):
            if isinstance(entry, Weights):
                weights[rank][entry.step] = entry
            else:
                parts.append(entry)
    if not reports:
        return Report()
    joined = _side_by_side(dict(sorted(reports.items())))
    check_collectives(parts, joined)
    _group_by_cause(joined)
    # Processes that never exchange anything are no replicas, however alike they start.
    if parts and (parted := _parted_replicas(weights, joined.device)):
        if joined.divergences and joined.divergences[0].step <= parted.step:
            joined.notes.append(f"Rank {parted.rank}'s weights then part, by step {parted.step}.")
        else:
            joined.divergences.insert(0, parted)
    _note_first_lost_loss(joined)
    return joined


def _entries(file: Path) -> Iterator[Any]:
    # A rank that was killed may have left half of one.
    cut_short = FileNotFoundError, EOFError, pickle.UnpicklingError
    with contextlib.suppress(*cut_short), file.open("rb") as log:
        while True:
            yield pickle.load(log)


def _side_by_side(reports: dict[int, Report]) -> Report:
    first = next(iter(reports.values()))
    joined = Report(first.device, reference=first.reference)
    joined.notes.append(f"Ranks checked: {len(reports)}.")
    for rank, report in reports.items():
        joined.calls += report.calls
        joined.checked += report.checked
        joined.notes += [f"Rank {rank}: {note}" for note in report.notes]
        for name in ("divergences", "fallbacks", "unchecked", "steps"):
            getattr(joined, name).extend(replace(each, rank=rank) for each in getattr(report, name))
        # Only the rank that makes a NaN notes it. The others receive it as an input.
        for name in ("first_nan", "first_infinity"):
            own, earliest = getattr(report, name), getattr(joined, name)
            if own and not (earliest and earliest.step <= own.step):
                setattr(joined, name, replace(own, rank=rank))
    points = (point for report in reports.values() for point in report.points)
    for point in sorted(points, key=lambda point: point.index):
        joined.plot(point)
    return joined


def _group_by_cause(report: Report) -> None:
    found = sorted(report.divergences, key=lambda each: (each.step, each.index))
    report.divergences = _merged(found, lambda each: each.op)
    for kept in report.divergences:
        if others := {each.rank or 0 for each in found if each.op == kept.op} - {kept.rank}:
            report.notes.append(f"{kept.op} is also wrong on ranks {sorted(others)}.")
    for remarks in (report.fallbacks, report.unchecked):
        remarks[:] = _merged(remarks, lambda each: (each.op, each.reason, each.site.line))


def _merged(items: list[Any], key: Callable[[Any], object]) -> list[Any]:
    """The first of each kind, with the counts of all."""
    kept: dict[object, Any] = {}
    for item in items:
        if kept.setdefault(key(item), item) is not item:
            kept[key(item)].count += item.count
    return list(kept.values())


def _parted_replicas(weights: dict[int, dict[int, Weights]], device: str) -> Divergence | None:
    """Ranks whose weights are all equal when first seen are replicas, and must stay equal."""
    steps = sorted(set.intersection(*map(set, weights.values()))) if len(weights) > 1 else []
    replicas: dict[object, list[int]] = defaultdict(list)
    for rank in sorted(weights) if steps else ():
        replicas[weights[rank][steps[0]].checksums].append(rank)
    for (earlier, step), ranks in itertools.product(itertools.pairwise(steps), replicas.values()):
        now = {rank: weights[rank][step].checksums for rank in ranks}
        usual = Counter(now.values()).most_common(1)[0][0]
        if odd := [rank for rank in ranks if now[rank] != usual]:
            other = next(rank for rank in ranks if rank not in odd)
            count = sum(a != b for a, b in zip(now[odd[0]], usual, strict=False))
            message = (
                f"{count} of {len(usual)} differ from rank {other}'s, but not at step {earlier}"
            )
            place = "The replica", device, 0, Site(phase="optimizer"), "replicas", "its weights"
            return Divergence(*place, message, no_script=NO_SCRIPT, step=step, rank=odd[0])
    return None


def _note_first_lost_loss(report: Report) -> None:
    """For a NaN that was made in a step that was not checked."""
    lost = [step for step in report.steps if step.loss is not None and math.isnan(step.loss)]
    first = min((step.number for step in lost), default=None)
    if first and not (report.first_nan and report.first_nan.step <= first):
        ranks = [step.rank for step in lost if step.number == first]
        report.notes.append(
            f"The loss is first NaN at step {first}, on ranks {ranks}. To find the call, check "
            f"that step with --steps {max(first - 1, 1)}:{first}."
        )
