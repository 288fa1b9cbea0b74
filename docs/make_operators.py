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
DECLINED = "its kernel declined: "
READS_ON_HOST = "torch reads an operand on the host"


def worst(samples: Counter[str]) -> int:
    """A position in ROUTES, or -1 if no sample ran."""
    return max((rank for rank, route in enumerate(ROUTES) if samples[route]), default=-1)


def usual(samples: Counter[str], ties_go_to_worse: bool = False) -> int:
    """The position of the commonest route.

    Samples with no kernel count only if all are such, since most are merely empty.
    """
    counts = {rank: samples[route] for rank, route in enumerate(ROUTES) if route != "view"}
    ranks = sorted(counts, reverse=ties_go_to_worse)
    return max(ranks, key=counts.__getitem__) if any(counts.values()) else worst(samples)


def share(samples: Counter[str], route: str) -> str:
    computed = samples.total() - samples["refused"] - samples["view"]
    return f"{samples[route]} of {computed} samples"


def reasons(row: Row) -> str:
    return "; ".join(sorted(set(row.forward_fallbacks.values())))


def reads_on_host(row: Row) -> bool:
    return not row.forward["fallback"] and row.downloaded > SCALAR_BYTES


def answer(rows: dict[str, Row]) -> str:
    """The usual route in float32, and then each worse one with the calls that take it."""
    single = rows.get("float32", Row("", "float32", ""))
    first, words = usual(single.forward), list(ROUTES.values())
    worse: dict[int, list[str]] = defaultdict(list)
    for rank, route in enumerate(ROUTES):
        if rank > first and single.forward[route]:
            why = f" ({reasons(single).removeprefix(DECLINED)})" if route == "fallback" else ""
            worse[rank].append(share(single.forward, route) + why)
    others = {dtype: row.forward for dtype, row in sorted(rows.items()) if row is not single}
    for name, samples in (others | {"gradient": single.backward}).items():
        # A tie that float32 lacks is the dtype's doing: of mm's two samples, one is empty.
        is_worse = worst(samples) > worst(single.forward)
        if (rank := usual(samples, ties_go_to_worse=is_worse)) > first:
            worse[rank].append(name)
        if is_worse and worst(samples) > rank:
            worse[worst(samples)].append(f"{name} in part")
    parts = [words[first]] * (first >= 0) + [READS_ON_HOST] * reads_on_host(single)
    return "; ".join(parts + [f"{words[rank]}: {', '.join(worse[rank])}" for rank in sorted(worse)])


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
    causes = [READS_ON_HOST] * reads_on_host(row) + ["a sample fails"] * bool(row.forward["failed"])
    if row.forward["fallback"]:
        in_part = row.forward["native"] or row.forward["decomposed"]
        causes.append(f"in {share(row.forward, 'fallback')}, " * bool(in_part) + reasons(row))
    return "; ".join(causes) or "torch has no CPU form of it to compare with"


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
        f"always native, {staying['decomposed']} are decomposed in some or all samples, and "
        f"{staying['view']} need no kernel. The decompositions of linear algebra take at most 128 "
        "columns, and send larger matrices to the CPU. These are the other entries:"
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
    yield from table("Usual route in float32; exceptions", routes(listed))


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
