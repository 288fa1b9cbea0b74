"""Figures and their goals, as Markdown."""

from __future__ import annotations

from collections.abc import Sequence

Row = Sequence[str | float]
#: The headings come first.
Table = Sequence[Row]


def _cell(value: str | float) -> str:
    if isinstance(value, float):
        return f"{value:.{3 if value < 0.1 else 2 if value < 10 else 0}f}"
    return str(value)


def _bold_unless(met: bool, figure: float) -> str:
    return _cell(figure) if met else f"**{_cell(figure)}**"


def at_most(goal: float, measure: str, figure: float) -> Row:
    return measure, _bold_unless(figure <= goal, figure), f"at most {goal}"


def at_least(goal: float, measure: str, figure: float) -> Row:
    return measure, _bold_unless(figure >= goal, figure), f"at least {goal}"


def markdown(table: Table) -> str:
    headings, *rows = (f"| {' | '.join(map(_cell, row))} |" for row in table)
    return "\n".join([headings, "|---" * len(table[0]) + "|", *rows])
