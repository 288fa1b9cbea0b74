"""Expected failures: each cause at the margin, and its cases and symptoms indented below it."""

from __future__ import annotations

import fnmatch
import functools
import re
from dataclasses import dataclass, field
from pathlib import Path

from devicehub.suite.report.outcome import Outcome
from devicehub.suite.selection import UsageError, matcher

#: What torch and the core cause, on any device.
SHARED = Path(__file__).with_name("expected_failures.txt")


@dataclass
class Entry:
    cause: str = ""
    #: ``subject/dtype/check/sample``: every such case must fail.
    cases: list[str] = field(default_factory=list)
    #: ``subject/dtype/check``: whichever samples this torch has may fail, with these symptoms only.
    groups: list[str] = field(default_factory=list)
    symptoms: list[str] = field(default_factory=list)

    @functools.cached_property
    def _cases(self) -> re.Pattern[str]:
        return matcher(self.cases)

    def covers(self, case: str, outcome: Outcome) -> bool:
        if not outcome.failed:
            return bool(self._cases.match(case))
        if not (self._cases.match(case) or matcher(self.groups).match(case.rpartition("/")[0])):
            return False
        shown = f"[{outcome.route}] {outcome.kind}: {outcome.message}"
        patterns = (re.escape(symptom).replace(r"\*", ".*") for symptom in self.symptoms or ["*"])
        return any(re.fullmatch(pattern, shown, re.DOTALL) for pattern in patterns)


class ExpectedFailures:
    def __init__(self, file: Path | None) -> None:
        self._own = _read(file) if file else []
        self._entries = self._own + _read(SHARED)

    def cause(self, case: str, outcome: Outcome) -> str | None:
        """Why the case fails, or, if it passed, why it should have failed."""
        return next((each.cause for each in self._entries if each.covers(case, outcome)), None)

    def unmet(self, checks_run: set[str], failed: list[str]) -> list[str]:
        """The plugin's groups that were tried and had no failure."""
        return [
            group
            for entry in self._own
            for group in entry.groups
            if fnmatch.filter(checks_run, group) and not fnmatch.filter(failed, f"{group}/*")
        ]


def _read(file: Path) -> list[Entry]:
    try:
        lines = Path(file).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read the plugin's expected failures: {error}") from None
    entries: list[Entry] = []
    for number, line in enumerate(lines, 1):
        text = line.strip()
        if not text or text.startswith("#"):
            continue
        if not line[0].isspace():
            if not entries or entries[-1].cases or entries[-1].groups or entries[-1].symptoms:
                entries.append(Entry())
            entries[-1].cause = f"{entries[-1].cause} {text}".lstrip()
        elif not entries:
            raise UsageError(f"{file}, line {number}: these cases have no cause above them.")
        elif text.startswith(">"):
            entries[-1].symptoms.append(text[1:].strip())
        elif wrong := [case for case in text.split() if case.count("/") not in (2, 3)]:
            raise UsageError(
                f"{file}, line {number}: {wrong[0]} is not subject/dtype/check/sample."
            )
        else:
            for case in text.split():
                (entries[-1].cases if case.count("/") == 3 else entries[-1].groups).append(case)
    for entry in entries:
        if not (entry.cases or entry.groups):
            raise UsageError(f"{file}: this cause has no cases indented below it: {entry.cause}")
        if entry.groups and not entry.symptoms:
            raise UsageError(
                f"{file}: {entry.groups[0]} names no sample, so it needs a symptom: a line with "
                "'>' and the failure as it is printed, from its route on."
            )
    return entries
