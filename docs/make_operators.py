"""Rewrites the second half of docs/operators.md from the JSON of `devicehub test -d npu --full`."""

import argparse
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from devicehub.suite.report.results import SCALAR_BYTES, Report, Row

PAGE = Path(__file__).with_name("operators.md")
MARKER = "<!-- make_operators.py writes the rest of this page. -->"
WIDTH = 120
#: The suite's word for each route and the page's, from best to worst.
ROUTES = {
    "view": "no kernel",
    "native": "native",
    "decomposed": "decomposed",
    "fallback": "CPU",
    "failed": "fails",
}


def worst(samples: Counter[str]) -> int:
    """A position in ROUTES, or -1 if no sample ran."""
    return max((rank for rank, route in enumerate(ROUTES) if samples[route]), default=-1)


def answer(rows: dict[str, Row]) -> str:
    """The route in float32, and then each worse one with the dtypes that take it."""
    ranks = {dtype: worst(row.forward) for dtype, row in sorted(rows.items())}
    usual = ranks.get("float32", -1)
    ranks["gradient"] = worst(rows["float32"].backward) if "float32" in rows else -1
    words = list(ROUTES.values())
    worse = [
        f"{words[rank]}: {', '.join(names)}"
        for rank in range(usual + 1, len(words))
        if (names := [name for name in ranks if ranks[name] == rank])
    ]
    return "; ".join([words[usual]] * (usual >= 0) + worse)


def table(heading: str, answers: Mapping[str, str]) -> Iterator[str]:
    """Names with one answer share a row, as far as they fit a line."""
    groups = defaultdict(list)
    for name, text in sorted(answers.items()):
        groups[text].append(f"`{name.replace('nn.functional.', 'F.')}`")
    yield f"| Operators | {heading} |\n|---|---|"
    for text, names in groups.items():
        width = max(WIDTH - len(f"|  | {text} |"), 1)
        for line in textwrap.wrap(" ".join(names), width, break_long_words=False):
            yield f"| {line} | {text} |"


def why_it_leaves(row: Row) -> str:
    reasons = set(row.forward_fallbacks.values())
    if row.forward["failed"]:
        reasons.add("a sample fails")
    elif not reasons and row.downloaded > SCALAR_BYTES:
        reasons.add("torch reads an operand on the host")
    return "; ".join(sorted(reasons)) or "torch has no CPU form of it to compare with"


def routes(rows: Iterable[Row]) -> dict[str, str]:
    subjects: dict[str, dict[str, Row]] = defaultdict(dict)
    for row in rows:
        subjects[row.subject][row.dtype] = row
    return {name: text for name, dtypes in subjects.items() if (text := answer(dtypes))}


def sections(report: Report) -> Iterator[str]:
    rows = report.rows.values()
    entries = [row for row in rows if (row.source, row.dtype) == ("opinfo", "float32")]
    staying = Counter(list(ROUTES)[worst(row.forward)] for row in entries if row.stays_on_device)
    summary = (
        f"On {report.label} with torch {report.versions['torch']}, **{staying.total()} of the "
        f"{len(entries)} entries that take float32** stay on the device: {staying['native']} are "
        f"native, {staying['decomposed']} are decomposed and {staying['view']} need no kernel. The "
        "decompositions of linear algebra take at most 128 columns, and send larger matrices to "
        "the CPU. These are the other entries:"
    )
    yield f"\n## Coverage\n\n{textwrap.fill(summary, WIDTH)}\n"
    leaving = {row.subject: why_it_leaves(row) for row in entries if not row.stays_on_device}
    yield from table("Why it does not count", leaving)
    yield "\n## Routes\n"
    # The suite's other subjects are its own inventions, under names that no program uses.
    listed = (
        row
        for row in rows
        if row.source in ("opinfo", "module") or row.subject.startswith(("_foreach", "optim."))
    )
    yield from table("Route in float32; worse routes, and where", routes(listed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("later", type=Path, nargs="*", help="reports that replace some of its rows")
    args = parser.parse_args()
    report = Report.load(args.report)
    if (report.device, report.partial) != ("npu", False) or report.sampling == "quick":
        parser.error("the report must be of a whole --full run on npu")
    for file in args.later:
        report.rows |= Report.load(file).rows
    introduction = PAGE.read_text().partition(MARKER)[0]
    PAGE.write_text("\n".join([introduction + MARKER, *sections(report), ""]))


if __name__ == "__main__":
    main()
