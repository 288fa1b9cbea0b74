"""Rewrites the second half of docs/operators.md.

It counts the coverage and the launches itself. A row's routes stay as they are on the page, unless
a report of `devicehub test -d npu --full --json FILE` has that row.
"""

import argparse
import random
import re
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import devicehub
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


def short(name: str) -> str:
    return name.replace("nn.functional.", "F.")


def table(headings: tuple[str, ...], answers: Mapping[str, tuple[Any, ...]]) -> Iterator[str]:
    """Names with the same cells share a row, as far as they fit a line."""
    groups: dict[Any, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, (text, *others) in sorted(answers.items()):
        groups[text][tuple(others)].append(f"`{name}`")
    yield f"| Operators | {' | '.join(headings)} |\n|---|{'---|' * len(headings)}"
    for text, rows in groups.items():
        for others in sorted(rows, key=lambda cells: [int(cell or -1) for cell in cells]):
            cells = " | ".join([text, *others])
            width = max(WIDTH - len(f"|  | {cells} |"), 1)
            for line in textwrap.wrap(" ".join(rows[others]), width, break_long_words=False):
                yield f"| {line} | {cells} |"


def on_page() -> dict[str, tuple[str, str]]:
    """Each name's routes and launches."""
    rows = re.findall(r"^\| (`.*)\|$", PAGE.read_text().partition("\n## Routes")[2], re.M)
    cells = ([cell.strip() for cell in row.split("|")] + [""] for row in rows)
    return {name.strip("`"): (row[1], row[2]) for row in cells for name in row[0].split()}


def why_it_leaves(row: Row) -> str:
    causes = [READS_ON_HOST] * reads_on_host(row)
    if row.forward["fallback"]:
        in_part = row.forward["native"] or row.forward["decomposed"]
        causes.append(f"in {share(row.forward, 'fallback')}, " * bool(in_part) + reasons(row))
    return "; ".join(causes) or "torch has no CPU form of it to compare with"


def routes(rows: Iterable[Row]) -> dict[str, str]:
    subjects: dict[str, dict[str, Row]] = defaultdict(dict)
    for row in rows:
        subjects[row.subject][row.dtype] = row
    return {short(name): text for name, dtypes in subjects.items() if (text := answer(dtypes))}


def is_listed(name: str, source: str) -> bool:
    """The suite's other subjects are its own inventions, under names that no program uses."""
    return source in ("opinfo", "module") or name.startswith(("_foreach", "optim."))


class Count(NamedTuple):
    row: Row
    launches: int


def count(subject: Any) -> Count:
    """Runs each of its float32 samples forward on the emulator, and judges nothing."""
    import numpy
    import torch
    from devicehub_npu import faults

    from devicehub import _bridge
    from devicehub._core import routing
    from devicehub.suite.run.placement import Placement

    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)
    row, most = Row(subject.name, "float32", subject.source), 0
    for call in list(subject.samples(torch.float32, False)):
        placed = Placement(call, torch.device("npu"))
        routing.last_route()
        launches, downloaded = faults.launches(), _bridge.downloaded_bytes()
        try:
            placed.run()
            torch.npu.synchronize()
        except Exception:
            row.forward["refused"] += 1
            continue
        route, reason = routing.last_route() or ("view", "")
        row.forward[route] += 1
        row.downloaded = max(row.downloaded, _bridge.downloaded_bytes() - downloaded)
        most = max(most, faults.launches() - launches)
        if route == "fallback":
            row.forward_fallbacks[reason] = reason
    return Count(row, most)


def counts(wanted: Any = is_listed) -> dict[str, Count]:
    import torch

    from devicehub.suite.samples import databases, extras

    devicehub.use("npu", fallback="allow")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {
            short(each.name): count(each)
            for each in (*databases.subjects(), *extras.subjects())
            if torch.float32 in each.dtypes and wanted(each.name, each.source)
        }


def coverage(counted: Mapping[str, Count]) -> Iterator[str]:
    import torch

    entries = [each.row for each in counted.values() if each.row.source == "opinfo"]
    staying = Counter(list(ROUTES)[worst(row.forward)] for row in entries if row.stays_on_device)
    summary = (
        f"On the emulator with torch {torch.__version__}, **{staying.total()} of the "
        f"{len(entries)} entries that take float32** stay on the device: {staying['native']} are "
        f"always native, {staying['decomposed']} are decomposed in some or all samples, and "
        f"{staying['view']} need no kernel. Most decompositions of linear algebra take at most 128 "
        "columns, and send larger matrices to the CPU. These are the other entries:"
    )
    yield f"\n## Coverage\n\n{textwrap.fill(summary, WIDTH)}\n"
    leaving = {short(r.subject): (why_it_leaves(r),) for r in entries if not r.stays_on_device}
    yield from table(("Why it does not count",), leaving)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", type=Path, nargs="*", help="a later one replaces an earlier one")
    args = parser.parse_args()
    devicehub.use("npu", emulate=True)
    texts = {name: text for name, (text, _) in on_page().items()}
    for report in map(Report.load, args.reports):
        if report.device != "npu" or report.sampling not in ("full", "exhaustive"):
            parser.error("each report must be of a --full run on npu")
        listed = routes(row for row in report.rows.values() if is_listed(row.subject, row.source))
        texts = texts | listed if report.partial else listed
    counted = counts()
    cells = {
        name: (text, str(counted[name].launches) if name in counted else "")
        for name, text in texts.items()
    }
    lines = [
        PAGE.read_text().partition(MARKER)[0] + MARKER,
        *coverage(counted),
        "\n## Routes\n",
        *table(("Usual route in float32; exceptions", "Most launches"), cells),
    ]
    PAGE.write_text("\n".join([*lines, ""]))


if __name__ == "__main__":
    main()
