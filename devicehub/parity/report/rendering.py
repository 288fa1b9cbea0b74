"""The report for people: in the terminal, and as one self-contained page."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources

import jinja2
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from devicehub.parity.report.findings import Divergence, Drift, Findings, Remark

TERMINAL_ROWS = 10
#: Smaller drift is only plotted.
WORTH_A_ROW = 1e-4
#: The plots run from 10 to this power, below which errors are drawn as zero, up to 1.
LOWEST_POWER = -9


def headline(report: Findings) -> str:
    if first := report.first_divergence:
        return f"{first.op} is wrong on {first.device}"
    if report.end_to_end and (suspect := report.end_to_end.suspect):
        return f"No checked call is wrong, but the runs part at {suspect.name}"
    if not report.checked:
        return "Nothing was checked" + ("" if report.calls else ": no call ran on the device")
    return f"No fault on {report.device}: any differences are rounding"


def _facts(divergence: Divergence) -> list[tuple[str, str]]:
    site = divergence.site
    facts = [
        (title, f"{line.short}  {line.source}")
        for title, line in (("line", site.line), ("through", site.library_line))
        if line
    ]
    if site.module:
        facts.append(("module", site.module))
    later = f", and {divergence.count - 1} more from this line" if divergence.count > 1 else ""
    facts.append(("call", f"{divergence.index} ({site.phase}, {divergence.route}){later}"))
    shown = [str(tensor) for tensor in divergence.inputs[:8]]
    if len(divergence.inputs) > len(shown):
        shown.append(f"and {len(divergence.inputs) - len(shown)} more")
    facts.append(("inputs", "\n".join(shown)))
    facts.append(("wrong", f"{divergence.output}: {divergence.message}"))
    if divergence.kind == "value":
        sizes = (
            f"{divergence.error:.2g} of the largest value; the CPU's is {divergence.cpu_error:.2g}"
        )
        facts.append(("error", sizes))
    return facts


@dataclass(frozen=True)
class Section:
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    terminal_rows: int = TERMINAL_ROWS


def _sections(report: Findings) -> list[Section]:
    def remarks(title: str, found: list[Remark]) -> Section:
        rows = [(each.op, str(each.count), each.reason, str(each.site)) for each in found]
        return Section(title, ("operator", "calls", "why", "where"), list(rows))

    def drifts(title: str, found: list[Drift]) -> Section:
        ordered = sorted(found, key=lambda drift: drift.distance)
        largest = {each.name: each.distance for each in ordered if each.distance > WORTH_A_ROW}
        rows = [
            (name, f"{largest[name]:.2g}")
            for name in sorted(largest, key=largest.__getitem__)[::-1]
        ]
        return Section(title, ("name", "relative distance"), list(rows), terminal_rows=3)

    sections = [
        remarks("Ran on the CPU", report.fallbacks),
        remarks("Not checked", report.unchecked),
    ]
    if whole := report.end_to_end:
        sections.append(drifts(f"Results that differ from {whole.baseline}", whole.results))
        sections.append(drifts(f"Modules that drift from {whole.baseline}", whole.modules))
    return [section for section in sections if section.rows]


def _notes(report: Findings) -> Iterator[str]:
    yield f"Checked {report.checked} of {report.calls} calls on {report.device or 'the device'}."
    yield f"The reference is {report.reference}'s."
    for what, first in (("NaN", report.first_nan), ("infinity", report.first_infinity)):
        if first:
            yield f"The first {what} is from {first.op} at {first.site}: {first.reason}."
    if whole := report.end_to_end:
        worst = [
            f"{len(drifts)} {what} (largest distance {max(d.distance for d in drifts):.2g})"
            for what, drifts in (("results", whole.results), ("module outputs", whole.modules))
            if drifts
        ]
        yield f"End to end against {whole.baseline}: {' and '.join(worst) or 'nothing to compare'}."
        if whole.different_paths:
            yield f"The runs took different paths: {whole.different_paths}."
        if whole.suspect:
            yield f"The runs part at {whole.suspect.name}, by {whole.suspect.distance:.2g}."
        yield from whole.notes
    yield from report.notes


def _text(words: str, style: str = "") -> Text:
    """Names and source lines are neither markup nor terminal commands."""
    return Text("".join(c if c.isprintable() or c == "\n" else " " for c in words), style)


def _table(rows: list[tuple[str, ...]], columns: tuple[str, ...], header: bool) -> Table:
    table = Table(box=None, show_header=header)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _parts(report: Findings) -> Iterator[RenderableType]:
    yield _text(headline(report), "bold green" if report.ok and report.checked else "bold red")
    for position, divergence in enumerate(report.divergences[:TERMINAL_ROWS]):
        if position:
            yield _text(f"\nThen {divergence.op}, on {divergence.device}", "bold")
        yield _table(list(_facts(divergence)), ("", ""), header=False)
    if len(report.divergences) > TERMINAL_ROWS:
        yield f"\nand {len(report.divergences) - TERMINAL_ROWS} more divergences"
    for section in _sections(report):
        rows = section.rows[: section.terminal_rows]
        part = f" ({len(rows)} of {len(section.rows)})" if rows != section.rows else ""
        yield _text(f"\n{section.title}{part}", "bold")
        yield _table(rows, section.columns, header=True)
    yield ""
    yield from map(_text, _notes(report))


def print_report(report: Findings, console: Console | None = None) -> None:
    console = console or Console()
    if not console.is_terminal:
        console.width = 200
    for part in _parts(report):
        console.print(part)


def as_text(report: Findings) -> str:
    text = io.StringIO()
    print_report(report, Console(file=text, force_terminal=False, force_jupyter=False))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _height(error: float) -> float:
    """From 0 for no error to 1 for an error as large as the values."""
    power = math.log10(error) if error > 0 else -math.inf
    return min(max((power - LOWEST_POWER + 1) / (1 - LOWEST_POWER), 0.0), 1.0)


def as_html(report: Findings) -> str:
    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source).render(
        report=report,
        headline=headline(report),
        notes=list(_notes(report)),
        sections=_sections(report),
        facts=_facts,
        height=_height,
        powers=range(LOWEST_POWER, 1, 3),
    )
