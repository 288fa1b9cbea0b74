"""The results of a run, which are also its JSON."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from devicehub.registry import DEFAULT_REFERENCE
from devicehub.suite.report.outcome import Outcome
from devicehub.suite.selection import UsageError

#: The most that one call may download and still have moved only scalars and sizes.
SCALAR_BYTES = 64
TALLIES = ("routes", "bases", "forward", "backward")


@dataclass
class Row:
    """One subject in one dtype."""

    subject: str
    dtype: str
    source: str
    #: Passed cases by route, and the same cases by what the pass rests on.
    routes: Counter[str] = field(default_factory=Counter)
    bases: Counter[str] = field(default_factory=Counter)
    failed: int = 0
    expected: int = 0
    unjudged: int = 0
    cpu_seconds: float = field(default=0.0, compare=False)
    #: Unchanged forward samples: by route if they gave a right result, else "refused" or "failed".
    forward: Counter[str] = field(default_factory=Counter)
    #: The same for unchanged backward samples.
    backward: Counter[str] = field(default_factory=Counter)
    #: The most bytes that a forward sample downloaded.
    downloaded: int = 0
    #: Why operators ran on the CPU, in forward samples and in all other cases.
    forward_fallbacks: dict[str, str] = field(default_factory=dict)
    other_fallbacks: dict[str, str] = field(default_factory=dict)

    @property
    def stays_on_device(self) -> bool:
        """Every forward sample is right, with no fallback and no download of data."""
        computed = self.forward.total() - self.forward["refused"]
        spoilt = self.forward["fallback"] or self.forward["failed"]
        return computed > 0 and not spoilt and self.downloaded <= SCALAR_BYTES


@dataclass(frozen=True)
class Failure:
    case: str
    kind: str
    message: str
    route: str
    #: The cause that the plugin gives, if it expects this failure.
    cause: str | None = None


@dataclass
class Report:
    device: str
    #: What the plugin says it runs on.
    status: str
    emulated: bool
    #: "brief", "quick", "full" or "exhaustive".
    sampling: str
    #: Whether options narrowed the run, or Ctrl-C cut it short.
    partial: bool
    versions: dict[str, str]
    #: The plugin whose reference the cases were judged against.
    reference: str = DEFAULT_REFERENCE
    #: Whether it tested the plugin's compiler, in place of its kernels.
    compiled: bool = False
    interrupted: bool = False
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    rows: dict[str, Row] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    #: Groups of expected failures in which every sample passed.
    unmet: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"{self.device} (emulated)" if self.emulated else self.device

    @property
    def unexpected(self) -> list[Failure]:
        return [failure for failure in self.failures if failure.cause is None]

    def add(self, source: str, case: str, outcome: Outcome, cause: str | None) -> None:
        subject, dtype, check, _ = case.split("/")
        if (key := f"{subject}/{dtype}") not in self.rows:
            self.rows[key] = Row(subject, dtype, source)
        row = self.rows[key]
        row.cpu_seconds += outcome.cpu_seconds
        how = "refused" if outcome.kind in ("error", "unjudged") else outcome.route
        if check in ("forward", "backward"):
            getattr(row, check)["failed" if outcome.failed else how] += 1
        if check == "forward" and how != "refused":
            row.downloaded = max(row.downloaded, outcome.downloaded)
        (row.forward_fallbacks if check == "forward" else row.other_fallbacks).update(
            outcome.fallbacks
        )

        if outcome.failed:
            row.expected += cause is not None
            row.failed += cause is None
            self.failures.append(Failure(case, outcome.kind, outcome.message, outcome.route, cause))
        elif cause is not None:
            row.failed += 1
            message = f"it is listed as failing, because: {cause}"
            self.failures.append(Failure(case, "unexpected-pass", message, outcome.route))
        elif outcome.passed:
            row.routes[outcome.route] += 1
            row.bases[outcome.kind] += 1
        else:
            row.unjudged += 1

    def fallbacks(self) -> list[tuple[str, int, str]]:
        """Each operator behind passes on the CPU, in how many subjects, and its commonest reason.

        The most widespread comes first.
        """
        subjects: dict[str, set[str]] = defaultdict(set)
        reasons: dict[str, Counter[str]] = defaultdict(Counter)
        for _, row in sorted(self.rows.items()):
            if row.routes["fallback"]:
                for op, reason in (row.other_fallbacks | row.forward_fallbacks).items():
                    subjects[op].add(row.subject)
                    reasons[op][reason] += 1
        ranked = sorted(subjects, key=lambda op: -len(subjects[op]))
        return [(op, len(subjects[op]), reasons[op].most_common(1)[0][0]) for op in ranked]

    def totals(self) -> dict[str, Any]:
        rows = self.rows.values()
        routes: Counter[str] = sum((row.routes for row in rows), Counter())
        counts = {
            "passed": routes.total(),
            **{
                kind: sum(getattr(row, kind) for row in rows)
                for kind in ("failed", "expected", "unjudged")
            },
        }
        entries = [row for row in rows if (row.source, row.dtype) == ("opinfo", "float32")]
        return {
            "cases": sum(counts.values()),
            **counts,
            "routes": routes,
            "bases": sum((row.bases for row in rows), Counter()),
            "float32_entries": len(entries),
            "float32_entries_on_device": sum(row.stays_on_device for row in entries),
        }

    def save(self, file: Path) -> None:
        document = {**vars(self), "rows": list(self.rows.values()), "totals": self.totals()}
        file.write_text(json.dumps(document, default=vars) + "\n")

    @classmethod
    def load(cls, file: Path) -> Report:
        try:
            document = json.loads(file.read_bytes())
            del document["totals"]
            rows = [
                Row(**(row | {name: Counter(row[name]) for name in TALLIES}))
                for row in document.pop("rows")
            ]
            failures = [Failure(**failure) for failure in document.pop("failures")]
            named = {f"{row.subject}/{row.dtype}": row for row in rows}
            return cls(**document, rows=named, failures=failures)
        except OSError as error:
            raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise UsageError(
                f"{file} is not a report written by `devicehub test --json`."
            ) from None
