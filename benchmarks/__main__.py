"""Measures devicehub, and prints the tables of docs/performance.md."""

from __future__ import annotations

import argparse
import re

from benchmarks.clients import ROOT
from benchmarks.sections import SECTIONS, Run
from benchmarks.tables import markdown

PAGE = ROOT / "docs" / "performance.md"


def replace_on_page(table: str) -> None:
    """A table is known by its row of headings."""
    old = re.escape(table.partition("\n")[0]) + r"(\n\|.*)+"
    text, found = re.subn(old, lambda _: table, PAGE.read_text())
    if found != 1:
        raise SystemExit(f"{PAGE} has {found} tables with the headings of the last one above.")
    PAGE.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--details", action="store_true", help="also print every client's times")
    purpose = parser.add_mutually_exclusive_group()
    purpose.add_argument("--quick", action="store_true", help="only check that everything runs")
    purpose.add_argument("--update", action="store_true", help="write the tables into the page")
    args = parser.parse_args()
    for name in args.only:
        for table in map(markdown, SECTIONS[name](Run(args.quick, args.details))):
            print(table, end="\n\n", flush=True)
            if args.update:
                replace_on_page(table)


if __name__ == "__main__":
    main()
