"""Prints docs/operators.md from the JSON of `devicehub test -d npu --full`."""

import argparse
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from devicehub_npu import library

from devicehub.suite.report.results import SCALAR_BYTES, Report, Row
from devicehub.suite.selection import DTYPES

EVIDENCE = Path(__file__).parent.parent / "tests" / "witness"
HEADINGS = ("f32", "f16", "bf16", "f64", "i64", "bool", "c64", "grad")
#: From worst to best.
MARKS = {"failed": "x", "fallback": "**F**", "decomposed": "D", "native": "N", "view": "V"}
SECTIONS = {"opinfo": "Functions", "module": "Modules", "extra": "Foreach, optimizers and others"}


def mark(samples: Counter[str]) -> str:
    return next((letter for route, letter in MARKS.items() if samples[route]), "")


def listing(names: Iterable[str]) -> str:
    return " ".join(f"`{name.replace('nn.functional.', 'F.')}`" for name in sorted(names))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 100, break_on_hyphens=False)


def routes_table(report: Report, source: str) -> str:
    groups = defaultdict(list)
    for subject in {row.subject for row in report.rows.values() if row.source == source}:
        rows = [report.rows.get(f"{subject}/{d}", Row(subject, d, source)) for d in DTYPES]
        marks = (*(mark(row.forward) for row in rows), mark(rows[0].backward))
        if any(marks):
            groups[marks].append(subject)
    rank = [*reversed(MARKS.values()), ""].index
    order = sorted(groups, key=lambda marks: [rank(each) for each in marks])
    return table((*HEADINGS, "Names"), ((*marks, listing(groups[marks])) for marks in order))


def reasons_table(report: Report) -> str:
    groups = defaultdict(set)
    for row in report.rows.values():
        if (row.source, row.dtype) != ("opinfo", "float32") or row.stays_on_device:
            continue
        reasons = set(row.forward_fallbacks.values())
        if row.forward["failed"]:
            reasons.add("a sample fails")
        elif not reasons and row.downloaded > SCALAR_BYTES:
            reasons.add("torch reads an operand on the host")
        for reason in reasons or ["torch has no CPU form of it to compare with"]:
            groups[reason].add(row.subject)
    rows = ((reason.replace("|", "/"), listing(names)) for reason, names in sorted(groups.items()))
    return table(("Why", "Names"), rows)


def listed_in(name: str) -> set[str]:
    lines = (EVIDENCE / name).read_text().splitlines()
    return {line.split()[0] for line in lines if not line.startswith("#")}


def evidence_section() -> str:
    called = {operator.name for operator in library.operators()}
    witnessed, read = called & listed_in("witnessed.txt"), called & listed_in("read.txt")
    kinds = {
        "both": witnessed & read,
        "witnessed only": witnessed - read,
        "read only": read - witnessed,
        "neither": called - witnessed - read,
    }
    introduction = paragraph(
        f"""The plugin can call {len(called)} aclnn operators. One is *witnessed* if Huawei's
        torch_npu launches it on the [emulator](emulator.md) with right results. It is *read* if its
        first phase in [CANN's source](cann.md#what-vouches-for-it) was compared with the limits of
        the plugin and of the emulator."""
    )
    rows = ((kind, str(len(names)), listing(names)) for kind, names in kinds.items())
    return f"{introduction}\n\n{table(('Evidence', 'Count', 'Operators'), rows)}"


def page(report: Report) -> str:
    totals = report.totals()
    parts = [
        "# Operators on npu",
        paragraph(
            f"""Generated from a full run of the [suite](suite.md) on {report.label}, with torch
            {report.versions["torch"]}. **{totals["float32_entries_on_device"]} of the
            {totals["float32_entries"]} OpInfo entries that take float32** pass every forward sample
            with no CPU fallback, and no download but scalars and sizes. To make this page again,
            optionally adding later reports of `--full --op NAME`:"""
        ),
        "```sh\ndevicehub test -d npu --full --json npu.json\n"
        "python docs/make_operators.py npu.json > docs/operators.md\n```",
        paragraph(
            """Each cell is the worst route that a forward sample took; `grad` is the same for
            backward in float32. N is a native kernel, D a decomposition into other kernels, **F**
            the CPU fallback, V no kernel (a view, an allocation or a plain copy) and x a failure. A
            cell is empty where the CPU refuses the dtype too. Names that share a line share all
            its cells, and `F.` is `torch.nn.functional`."""
        ),
    ]
    for source, title in SECTIONS.items():
        parts += [f"## {title}", routes_table(report, source)]
    parts += ["## What leaves the device in float32", reasons_table(report)]
    parts += ["## Evidence for each aclnn operator", evidence_section()]
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument(
        "later", type=Path, nargs="*", help="reports whose subjects replace its own"
    )
    args = parser.parse_args()
    report = Report.load(args.report)
    if (report.device, report.partial) != ("npu", False) or report.sampling == "quick":
        parser.error("the report must be of a whole --full run on npu")
    for file in args.later:
        report.rows |= Report.load(file).rows
    print(page(report))


if __name__ == "__main__":
    main()
