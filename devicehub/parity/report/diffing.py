"""Compares the JSON reports of two runs of one program, by step and by module."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from devicehub.parity.report.findings import ParityError, Step
from devicehub.parity.report.rendering import TERMINAL_ROWS, plain_table, plain_text

#: By default, two figures differ if they are further apart than this share of the larger.
RTOL = 0.01


def _read(file: Path) -> tuple[str, dict[tuple[int, int], Step]]:
    try:
        document = json.loads(file.read_bytes())
        steps = [Step(**step) for step in document["steps"]]
        for step in steps:
            list(_figures(step))
        return str(document["device"]), {
            (int(step.number), int(step.rank or 0)): step for step in steps
        }
    except OSError as error:
        raise ParityError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ParityError(
            f"{file} is not a report with steps, from `devicehub parity --json`."
        ) from None


def _figures(step: Step) -> Iterator[tuple[str, float]]:
    """In the order in which the program made them."""
    yield from ((f"output of {name}", float(norm)) for name, norm in step.outputs.items())
    yield from [("loss", float(step.loss))] if step.loss is not None else ()
    yield from (
        (f"gradients of {name}", float(norm)) for name, norm in reversed(step.gradients.items())
    )
    yield from (
        [("gradient norm", float(step.gradient_norm))] if step.gradient_norm is not None else ()
    )


def _distance(a: float, b: float, floor: float) -> float:
    if a == b or (math.isnan(a) and math.isnan(b)):
        return 0.0
    return abs(a - b) / max(abs(a), abs(b), floor) if math.isfinite(a - b) else 1.0


def print_difference(first: Path, second: Path, rtol: float | None) -> bool:
    """Returns whether the runs part."""
    (name, ours), (other, theirs) = _read(first), _read(second)
    if not (shared := sorted(ours.keys() & theirs.keys())):
        raise ParityError("The two reports have no step in common. A step is an optimizer's.")
    rtol = RTOL if rtol is None else rtol
    rows, worst = [], 0.0
    for key in shared:
        others = dict(_figures(theirs[key]))
        for what, value in _figures(ours[key]):
            # A gradient that ought to be zero is all rounding.
            floor = (ours[key].gradient_norm or 0.0) / 1000 if what.startswith("gradients") else 0.0
            distance = _distance(value, others.get(what, value), floor)
            worst = max(worst, distance)
            if distance > rtol:
                rows.append(
                    (*map(str, key), what, f"{value:.6g}", f"{others[what]:.6g}", f"{distance:.2g}")
                )
    console = Console()
    console.width = console.width if console.is_terminal else 200
    if rows:
        step, rank, what, *_ = rows[0]
        console.print(
            plain_text(f"The runs part at step {step}, rank {rank}, in the {what}", "bold red")
        )
        columns = (
            "step",
            "rank",
            "figure",
            f"{first.name} ({name})",
            f"{second.name} ({other})",
            "distance",
        )
        console.print(plain_table(rows[:TERMINAL_ROWS], columns, header=True))
    if module := next((row for row in rows if " of " in row[2]), None):
        step, rank, what, *_ = module
        console.print(plain_text(f"The first module to differ: step {step}, rank {rank}, {what}."))
    compared = len({number for number, _ in shared})
    console.print(
        f"Compared {compared} steps: {len(rows)} figures differ by more than {rtol:g}, "
        f"and none by more than {worst:.2g}."
    )
    return bool(rows)
