"""A report as text."""

from __future__ import annotations

import shlex

from rich.console import Console
from rich.table import Table
from rich.text import Text

from devicehub._core.missing_kernels import COPY, COPY_NOTE
from devicehub.suite.report.outcome import BASES, ROUTES
from devicehub.suite.report.results import Failure, Report, Row
from devicehub.suite.selection import DTYPES, NO_DTYPE

STYLES = {"view": "dim", "native": "green", "decomposed": "cyan", "fallback": "yellow"}
SHOWN_FALLBACKS = 8
LEGEND = (
    "Cases passed: n native, d decomposed, f through the CPU fallback, v with no kernel. "
    "Others: ! failed, x failed as expected, ? the CPU has no answer."
)


def _cell(row: Row | None) -> Text:
    if row is None:
        return Text()
    parts = [(row.routes[route], route[0], STYLES[route]) for route in ROUTES]
    parts += [(row.failed, "!", "bold red"), (row.expected, "x", "dim"), (row.unjudged, "?", "dim")]
    return Text(" ").join(Text(f"{count}{mark}", style) for count, mark, style in parts if count)


def print_table(report: Report, console: Console) -> None:
    present = {row.dtype for row in report.rows.values()}
    dtypes = [dtype for dtype in (*DTYPES, NO_DTYPE) if dtype in present]
    table = Table(title=report.label, caption=LEGEND, box=None, pad_edge=False, min_width=60)
    for heading in ("", *dtypes):
        table.add_column(heading, overflow="fold")
    for subject in sorted({row.subject for row in report.rows.values()}):
        table.add_row(Text(subject), *(_cell(report.rows.get(f"{subject}/{d}")) for d in dtypes))
    console.print(table)
    console.print()


def print_failures(report: Report, console: Console) -> None:
    """One line for each kind of failure of each subject; the JSON has them all."""
    groups: dict[tuple[str, str], list[Failure]] = {}
    for failure in sorted(report.unexpected, key=lambda failure: failure.case):
        groups.setdefault((failure.case.partition("/")[0], failure.kind), []).append(failure)
    for group in groups.values():
        first = min(group, key=lambda failure: "/float32/forward/" not in failure.case)
        more = f" (and {len(group) - 1} more)" if len(group) > 1 else ""
        line = Text.assemble(
            ("FAILED ", "bold red"),
            f"{first.case}{more} [{first.route}] {first.kind}: {first.message}",
        )
        console.print(line, soft_wrap=True)
    if groups:
        command = f"devicehub test -d {report.device} --case {shlex.quote(first.case)}"
        command += " --compiled" * report.compiled
        console.print(Text(f"To run one again: {command}\n"), soft_wrap=True)


def _fallbacks(report: Report) -> list[str]:
    commonest = report.fallbacks()[:SHOWN_FALLBACKS]
    if not commonest:
        return []
    lines = [
        f"  {op}, in {count} subject{'s' * (count > 1)}: {reason}"
        for op, count, reason in commonest
    ]
    if any(op == COPY for op, _, _ in commonest):
        lines.append(COPY_NOTE)
    return ["Most often on the CPU:", *lines, ""]


def summary(report: Report) -> list[str]:
    totals = report.totals()
    extent = f"{'part of the ' if report.partial else ''}{report.sampling} run"
    extent += " of its compiler" * report.compiled + ", interrupted" * report.interrupted
    share = totals["expected"] / max(totals["cases"], 1)
    lines = [
        *_fallbacks(report),
        f"{report.label}, {extent}: {totals['cases']} cases in {report.seconds:.0f} s "
        f"({report.cpu_seconds:.0f} s of CPU), against {report.reference}'s reference",
        f"{totals['passed']} passed, {totals['failed']} failed, {totals['expected']} failed as "
        f"expected ({share:.2%}), {totals['unjudged']} with no answer from the CPU",
        "Passed by route: " + ", ".join(f"{totals['routes'][name]} {name}" for name in ROUTES),
        "Passed on: " + ", ".join(f"{totals['bases'][name]} {name}" for name in BASES),
    ]
    if totals["float32_entries"]:
        tried = " tried" * (report.sampling in ("brief", "quick"))
        lines.append(
            f"{totals['float32_entries_on_device']} of {totals['float32_entries']} float32 OpInfo "
            f"entries pass every forward sample{tried} with no "
            "fallback, and no download but scalars and sizes"
        )
    if report.sampling == "brief":
        lines.append(
            "A brief run tries each operator on fewer shapes, dtypes and checks, so that less is "
            "compiled. --quick tries more."
        )
    if report.unmet:
        lines.append(f"Listed as failing, but no sample failed: {' '.join(report.unmet)}")
    return lines
