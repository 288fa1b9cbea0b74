"""The sweep's measurements as Markdown."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.costs.measuring import Cost
from benchmarks.tables import markdown

Row = dict[str, Any]
FOR_MODELS, FOR_OTHERS = 3, 20
#: By how much the ratio to the CPU may rise from one size to the next, since caches alone do that.
NOISE = 2
#: A shorter time counts as this, since it is the call's and not the data's.
LEAST_SECONDS = 20e-6

_LINES = Path(__file__).with_name("called_by_models.txt").read_text().splitlines()
_CALLED = {line.split()[0] for line in _LINES if not line.startswith("#")}


def called_by_models(entry: str) -> bool:
    """``linalg.norm`` is the function ``linalg_norm``, and ``max.binary`` a variant of ``max``."""
    first, *rest = entry.removeprefix("nn.functional.").split(".")
    name = f"{first}_{rest[0]}" if first in ("linalg", "fft", "special", "masked") else first
    return name.strip("_") in _CALLED and "float64" not in rest


class Pass(NamedTuple):
    """Forward or backward. Each pair of costs is the CPU's and the device's."""

    entry: str
    direction: str
    realistic: tuple[Cost, Cost]
    larger: tuple[Cost, Cost]

    @property
    def times(self) -> list[float]:
        return [
            max(npu.seconds, LEAST_SECONDS) / max(cpu.seconds, LEAST_SECONDS)
            for cpu, npu in self[2:]
        ]

    @property
    def memories(self) -> list[float]:
        return [npu.mebibytes / cpu.mebibytes if cpu.mebibytes else 1.0 for cpu, npu in self[2:]]

    @property
    def outgrows_the_cpu(self) -> bool:
        times = [npu.seconds / cpu.seconds for cpu, npu in self[2:]]
        return any(after > NOISE * max(before, 1) for before, after in (times, self.memories))

    @property
    def misses_a_goal(self) -> bool:
        limit = FOR_MODELS if called_by_models(self.entry) else FOR_OTHERS
        return self.times[0] > limit or self.outgrows_the_cpu


def load(file: Path) -> list[Row]:
    return list({row["name"]: row for row in map(json.loads, file.open())}.values())


def _passes(rows: list[Row]) -> list[Pass]:
    return [
        Pass(row["name"], direction, *((Cost(*cpu), Cost(*npu)) for cpu, npu in row[direction]))
        for row in rows
        for direction in ("forward", "backward")
        if direction in row
    ]


def _quoted(entry: str) -> str:
    return f"`{entry.replace('nn.functional.', 'F.')}`"


def _table(passes: Iterable[Pass]) -> str:
    headings = "Entry", "Route", "Launches", "CPU ms", "Time", "Larger", "Memory", "Larger"
    lines = [
        (
            _quoted(each.entry) + " backward" * (each.direction == "backward"),
            ", ".join(dict.fromkeys(npu.route for _, npu in each[2:])),
            ", ".join(dict.fromkeys(str(npu.launches) for _, npu in each[2:])),
            each.realistic[0].seconds * 1e3,
            *each.times,
            *each.memories,
        )
        for each in sorted(passes, key=lambda each: -each.times[0])
    ]
    return markdown([headings, *lines]) if lines else "None."


def _missing(rows: list[Row]) -> str:
    causes = defaultdict(list)
    for row in rows:
        if "missing" in row:
            causes[row["missing"]].append(_quoted(row["name"]))
    return "\n".join(f"Not measured, as {why}: {' '.join(names)}" for why, names in causes.items())


def details(rows: list[Row]) -> str:
    grown = [f"{row['name']}: {row['rule']}, {row['shapes']}" for row in rows if "rule" in row]
    return "\n".join([*grown, "", _table(_passes(rows)), _missing(rows)])


def summary(rows: list[Row]) -> str:
    passes = _passes(rows)
    of_models = [each for each in passes if called_by_models(each.entry)]
    groups = [
        (f"{name}, {direction}", [each.times[0] for each in group if each.direction == direction])
        for name, group in (("All", passes), ("Called by models", of_models))
        for direction in ("forward", "backward")
    ]
    overview = [("Entries", "Measured", "Median time", f"Over {FOR_MODELS}", f"Over {FOR_OTHERS}")]
    for name, times in groups:
        over = (sum(each > limit for each in times) for limit in (FOR_MODELS, FOR_OTHERS))
        overview.append((name, len(times), statistics.median(times or [0.0]), *over))
    return "\n\n".join(
        [
            markdown(overview),
            f"Called by models, and over {FOR_MODELS} times the CPU's time:",
            _table(each for each in of_models if each.times[0] > FOR_MODELS),
            "Growing faster than the CPU's:",
            _table(each for each in passes if each.outgrows_the_cpu),
            f"Over {FOR_OTHERS} times the CPU's time:",
            _table(each for each in passes if each.times[0] > FOR_OTHERS),
            _missing(rows),
        ]
    )
