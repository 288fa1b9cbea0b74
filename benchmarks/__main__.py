"""Measures devicehub beside the native CPU and the genuine torch_npu, in one run."""

from __future__ import annotations

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from rich.console import Console
from rich.table import Table

from benchmarks import operators, real_work, steps
from benchmarks.clients import ROOT, TORCH_NPU, Client, environment, started
from benchmarks.timing import Time

Row = dict[str, Time]
# A measure, its figure, and its target: an upper bound, or a negative number for a lower one.
Finding = tuple[str, float, float]

console = Console(markup=False, width=170)


def best_of(
    turns: int,
    clients: dict[str, Client],
    function: Callable[..., Time],
    subjects: Iterable[str],
    *arguments: Any,
    numbered: bool = False,
) -> dict[str, Row]:
    """Each client's minimum for each subject.

    A turn goes through all of both, so that no disturbance lasts for all turns of one.
    """
    times: dict[str, dict[str, list[Time]]] = {subject: defaultdict(list) for subject in subjects}
    for turn, subject, name in itertools.product(range(turns), times, clients):
        given = (subject, *arguments, *[turn] * numbered)
        times[subject][name].append(clients[name].call(function, *given))
    return {
        subject: {name: Time(*map(min, zip(*runs, strict=True))) for name, runs in row.items()}
        for subject, row in times.items()
    }


def ratio(row: Row, clock: str = "wall", ours: str = "npu") -> float:
    return float(getattr(row[ours], clock) / min(getattr(row[mode], clock) for mode in TORCH_NPU))


def show(title: str, rows: dict[str, Row]) -> None:
    names = list(next(iter(rows.values())))
    table = Table("microseconds", *names, "npu / best", "CPU time", title=title, box=None)
    for label, row in rows.items():
        cells = [f"{row[name].wall:.2f}" for name in names]
        table.add_row(label, *cells, f"{ratio(row):.2f}", f"{ratio(row, 'cpu'):.2f}")
    console.print(table)


def null_kernels() -> Iterator[Finding]:
    with started(["cpu", "cpu_ref", "npu", *TORCH_NPU], "null") as clients:
        every = operators.KERNELS + operators.VIEWS
        rows = best_of(12, clients, operators.repeated, every, 500)
    show("Null kernels, repeated shapes (Qn: torch_npu's queue mode; +c: executor cache)", rows)
    ratios = [ratio(rows[op]) for op in operators.KERNELS]
    yield f"Null kernels, geometric mean of {len(ratios)} operators", geometric_mean(ratios), 0.45
    yield "  worst operator", max(ratios), 0.8
    yield "  worst view", max(ratio(rows[op]) for op in operators.VIEWS), 1
    yield (
        "  a + b, over the native CPU's",
        rows["a + b"]["npu"].wall / rows["a + b"]["cpu"].wall,
        1.3,
    )


def unseen_shapes() -> Iterator[Finding]:
    with started(["npu", *TORCH_NPU], "null") as clients:
        rows = best_of(12, clients, operators.unseen, operators.KERNELS, 150, numbered=True)
    show("Null kernels, shapes never seen before", rows)
    yield "Shapes never seen before, geometric mean", geometric_mean(map(ratio, rows.values())), 0.8


def whole_steps() -> Iterator[Finding]:
    with started(["npu", *TORCH_NPU], "null") as clients:
        rows = best_of(40, clients, steps.measure, steps.STEPS, 4)
        graphs = best_of(15, {"graph": clients["npu"]}, steps.measure, steps.STEPS, 4, True)
        for name, row in rows.items():
            row |= graphs[name]
        (reserved, steady), (theirs, _) = (
            clients[name].call(steps.allocations) for name in ("npu", "Q1+c")
        )
    show("Null kernels, whole steps", rows)
    for name, row in rows.items():
        yield f"Eager step: {name}", ratio(row), 0.75
        yield "  replayed as a graph", ratio(row, ours="graph"), 0.1
    yield "Reserved memory with varying shapes", reserved / theirs, 1
    yield "  runtime allocations in ten steady steps", steady, 0


def costed_kernels() -> Iterator[Finding]:
    with started(["npu", *TORCH_NPU], "costed") as clients:
        rows = best_of(12, clients, operators.repeated, operators.KERNELS, 400)
        whole = best_of(20, clients, steps.measure, steps.STEPS, 2)
    show("Costed kernels", rows | whole)
    for kind, group in (("operator", rows), ("step", whole)):
        yield f"Costed kernels, worst {kind}: wall time", max(map(ratio, group.values())), 1.05
        yield "  process CPU time", max(ratio(row, "cpu") for row in group.values()), 1


def unrepeatable() -> Iterator[Finding]:
    for kernels in ("null", "costed"):
        with started(["npu", *TORCH_NPU], kernels) as clients:
            rows = best_of(8, clients, operators.repeated, operators.UNREPEATABLE, 200)
        show(f"Calls that CANN will not repeat, {kernels} kernels", rows)
        worst = max(map(ratio, rows.values()))
        yield f"Calls that CANN will not repeat, the worst with {kernels} kernels", worst, 1.05


def cann_calls() -> Iterator[Finding]:
    def traced(count: int) -> Counter[str]:
        code = (
            "from benchmarks import clients, operators as o\n"
            f"for op in o.KERNELS: o.repeated(clients.activate('npu'), op, {count})"
        )
        with tempfile.NamedTemporaryFile("r") as trace:
            emulate = [
                sys.executable,
                "-m",
                "devicehub",
                "emulate",
                "--kernels",
                "null",
                "--trace",
                trace.name,
            ]
            subprocess.run(
                [*emulate, "--", sys.executable, "-c", code],
                cwd=ROOT,
                check=True,
                capture_output=True,
            )
            return Counter(json.loads(line)["call"] for line in trace)

    further = traced(11) - traced(1)
    cheap = ("aclSetTensorAddr", "aclrtMemcpyAsync")
    costly = [
        count
        for call, count in further.items()
        if call not in cheap and (call.endswith("GetWorkspaceSize") or not call.startswith("aclnn"))
    ]
    yield "CANN calls of repeated operators, other than launches and rebinds", sum(costly), 0


def start_up() -> Iterator[Finding]:
    script = Path(__file__).with_name("start_up.py")
    runs = [
        json.loads(
            subprocess.run(
                [sys.executable, script],
                env=environment("cpu", "real"),
                check=True,
                capture_output=True,
            ).stdout
        )
        for _ in range(5)
    ]
    yield 'use("npu") and the first operator: seconds', min(seconds for seconds, _ in runs), 0.2
    yield "  MiB", min(mebibytes for _, mebibytes in runs), 40


def real_kernels() -> Iterator[Finding]:
    with started(["cpu", "cpu_ref", "npu"], "real") as clients:
        for name in real_work.MODELS:
            for training in (False, True):
                row = best_of(8, clients, real_work.model, [name], training)[name]
                label = f"{name} {'training' if training else 'forward'}, over the native CPU"
                yield f"{label}: cpu_ref", row["cpu_ref"].wall / row["cpu"].wall, 1.05
                yield "  the emulator", row["npu"].wall / row["cpu"].wall, 1.25
        for name in real_work.COPIES:
            yield f"Share of memcpy's rate: {name}", clients["npu"].call(real_work.copy, name), -0.5


def main() -> None:
    parts = [
        null_kernels,
        unseen_shapes,
        whole_steps,
        costed_kernels,
        unrepeatable,
        cann_calls,
        start_up,
        real_kernels,
    ]
    sections = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    summary = Table(
        "Measure",
        "Figure",
        "Target",
        "",
        title="Times are ratios to torch_npu's best mode. npu is emulated.",
    )
    for name in parser.parse_args().only:
        for measure, figure, target in sections[name]():
            met = figure <= target if target >= 0 else figure >= -target
            bound = f"at most {target}" if target >= 0 else f"at least {-target}"
            summary.add_row(measure, f"{figure:.3g}", bound, "met" if met else "MISSED")
    console.print(summary)


if __name__ == "__main__":
    main()
