"""A plugin's expected failures: each cause at the margin, and its cases indented below it."""

from __future__ import annotations

from pathlib import Path

from devicehub.suite.selection import UsageError, matcher


class ExpectedFailures:
    def __init__(self, file: Path | None) -> None:
        patterns = _read(file) if file else {}
        self._causes = [(matcher(cases), cause) for cause, cases in patterns.items()]

    def cause(self, case: str) -> str | None:
        return next((cause for cases, cause in self._causes if cases.match(case)), None)


def _read(file: Path) -> dict[str, list[str]]:
    try:
        lines = Path(file).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read the plugin's expected failures: {error}") from None
    entries: list[tuple[list[str], list[str]]] = []
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        if not line[0].isspace():
            if not entries or entries[-1][1]:
                entries.append(([], []))
            entries[-1][0].append(line.strip())
        elif not entries:
            raise UsageError(f"{file}, line {number}: these cases have no cause above them.")
        elif wrong := [case for case in line.split() if case.count("/") != 3]:
            raise UsageError(
                f"{file}, line {number}: {wrong[0]} is not subject/dtype/check/sample."
            )
        else:
            entries[-1][1].extend(line.split())
    if entries and not entries[-1][1]:
        raise UsageError(f"{file}: the last cause has no cases indented below it.")
    patterns: dict[str, list[str]] = {}
    for cause, cases in entries:
        patterns.setdefault(" ".join(cause), []).extend(cases)
    return patterns
