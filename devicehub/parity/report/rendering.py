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
    """It claims no more than was checked."""
    whole = report.end_to_end
    if first := report.first_divergence:
        claim = "may have overwritten a tensor" if first.kind == "changed" else "is wrong"
        return f"{first.op} {claim} on {first.place}"
    if whole and whole.suspect:
        return f"Unexplained: no checked call is wrong, but the runs part at {whole.suspect.name}"
    if not report.checked:
        return "Nothing was checked" + ("" if report.calls else ": no call ran on the device")
    found = f"No fault in the {report.checked} calls checked on {report.device}"
    if whole and not whole.limit and (whole.results or whole.modules):
        return f"{found}, and rounding explains the drift from {whole.baseline}"
    return f"{found}; whole runs were {'only partly' if whole else 'not'} compared"


def _facts(divergence: Divergence) -> list[tuple[str, str]]:
    site = divergence.site
    facts = [
        (title, f"{line.short}  {line.source}")
        for title, line in (("line", site.line), ("through", site.library_line))
        if line
    ]
    if site.module:
        facts.append(("module", site.module))
    if divergence.inside:
        facts.append(("inside", f"the decomposition of {divergence.inside}"))
    step = f", in step {divergence.step}" if divergence.step > 1 else ""
    later = f", and {divergence.count - 1} more that are wrong" if divergence.count > 1 else ""
    facts.append(("call", f"{divergence.index}{step} ({site.phase}, {divergence.route}){later}"))
    if divergence.other_sites:
        facts.append(("also at", "\n".join(map(str, divergence.other_sites))))
    shown = [str(tensor) for tensor in divergence.inputs[:8]]
    if len(divergence.inputs) > len(shown):
        shown.append(f"and {len(divergence.inputs) - len(shown)} more")
    facts += [("inputs", "\n".join(shown))] * bool(shown)
    facts.append(("wrong", f"{divergence.output}: {divergence.message}"))
    if divergence.kind == "value":
        sizes = (
            f"{divergence.error:.2g} of the largest value; the CPU's is {divergence.cpu_error:.2g}"
        )
        facts.append(("error", sizes))
    if not divergence.script and divergence.no_script:
        facts.append(("no script", divergence.no_script))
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
    if report.steps and any(step.error is None for step in report.steps):
        last = max(step.number for step in report.steps)
        yield f"Those are the calls of the steps that were checked, in a run of {last} steps."
    yield f"The reference is {report.reference}'s."
    for what, first in (("NaN", report.first_nan), ("infinity", report.first_infinity)):
        if first:
            rank = "" if first.rank is None else f" on rank {first.rank}"
            place = (
                f"{first.site}{rank}, in step {first.step}"
                if report.steps
                else f"{first.site}{rank}"
            )
            yield f"The first {what} is from {first.op} at {place}: {first.reason}."
    if whole := report.end_to_end:
        worst = [
            f"{len(drifts)} {what} (largest distance {max(d.distance for d in drifts):.2g})"
            for what, drifts in (
                ("results", whole.results),
                ("module outputs", whole.modules),
                ("losses", whole.losses),
            )
            if drifts
        ]
        yield f"End to end against {whole.baseline}: {', '.join(worst) or 'nothing to compare'}."
        if whole.different_paths:
            yield f"The runs took different paths: {whole.different_paths}."
        if whole.limit:
            yield f"The comparison is limited: {whole.limit}."
        yield from whole.notes
    yield from report.notes


def plain_text(words: str, style: str = "") -> Text:
    """Names and source lines are neither markup nor terminal commands."""
    return Text("".join(c if c.isprintable() or c == "\n" else " " for c in words), style)


def plain_table(rows: list[tuple[str, ...]], columns: tuple[str, ...], header: bool) -> Table:
    table = Table(box=None, show_header=header)
    for column in columns:
        table.add_column(plain_text(column), overflow="fold")
    for row in rows:
        table.add_row(*map(plain_text, row))
    return table


def _parts(report: Findings) -> Iterator[RenderableType]:
    yield plain_text(headline(report), "bold green" if report.ok and report.checked else "bold red")
    for position, divergence in enumerate(report.divergences[:TERMINAL_ROWS]):
        if position:
            yield plain_text(f"\nThen {divergence.op}, on {divergence.place}", "bold")
        yield plain_table(list(_facts(divergence)), ("", ""), header=False)
    if len(report.divergences) > TERMINAL_ROWS:
        yield f"\nand {len(report.divergences) - TERMINAL_ROWS} more divergences"
    for section in _sections(report):
        rows = section.rows[: section.terminal_rows]
        part = f" ({len(rows)} of {len(section.rows)})" if rows != section.rows else ""
        yield plain_text(f"\n{section.title}{part}", "bold")
        yield plain_table(rows, section.columns, header=True)
    yield ""
    yield from map(plain_text, _notes(report))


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


def _curves(report: Findings) -> Iterator[tuple[str, float, float, list[list[tuple[int, float]]]]]:
    """For the loss and the gradient norm: a title, the range, and each rank's steps and heights."""
    for title, name in (("Loss", "loss"), ("Gradient norm", "gradient_norm")):
        known = [
            (s.rank, s.number, getattr(s, name))
            for s in report.steps
            if getattr(s, name) is not None
        ]
        if finite := [value for *_, value in known if math.isfinite(value)]:
            low, high = min(finite), max(finite)
            # The scale is logarithmic where it can be, so that a spike does not flatten the rest.
            scale = math.log if low > 0 else float
            span = scale(high) - scale(low) or 1.0
            ranks: dict[object, list[tuple[int, float]]] = {}
            for rank, number, value in known:
                level = (scale(value) - scale(low)) / span if math.isfinite(value) else 1.0
                ranks.setdefault(rank, []).append((number, level))
            yield title, low, high, list(ranks.values())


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
        curves=list(_curves(report)),
        powers=range(LOWEST_POWER, 1, 3),
    )
