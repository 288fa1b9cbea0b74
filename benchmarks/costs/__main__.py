"""Measures OpInfo's entries on the emulator and the CPU, and prints the costliest."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import gc
import json
import multiprocessing
import os
import signal
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import devicehub

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
devicehub.use("npu", emulate=True, fallback="allow")

import torch  # noqa: E402

from benchmarks.costs import measuring, report, scaling, written  # noqa: E402
from devicehub import decompositions  # noqa: E402
from devicehub.suite.samples import databases  # noqa: E402
from devicehub.suite.samples.sample import Sample, Subject  # noqa: E402

#: Seconds after which an entry is given up. A timer of CPU time would make that clock coarse.
LIMIT = 120
#: The backward pass is measured where the larger forward call takes less for each multiple.
CHEAP = 0.004


def all_subjects() -> Iterator[Subject]:
    for each in databases.subjects():
        if each.source == "opinfo" and torch.float32 in each.dtypes:
            yield each
    for name, (function, _) in written.OTHERS.items():
        samples = [Sample(function, ())]
        yield Subject(name, "extra", lambda *_, samples=samples: samples, (), [torch.float32])


def calls_of(subject: Subject, growth: int) -> tuple[Any, ...] | None:
    if not (make := written.CALLS.get(subject.name)):
        return next(scaling.scaled(subject, growth), None)
    function = next(iter(subject.samples(torch.float32, False))).function

    def call(scale: int) -> Sample:
        *args, last = make(scale)
        if isinstance(last, dict):
            return Sample(function, tuple(args), last)
        return Sample(function, (*args, last))

    return "written", call(1), call(growth)


def measure(subject: Subject, growth: int) -> dict[str, Any]:
    torch.manual_seed(0)
    if not (found := calls_of(subject, growth)):
        return {"missing": "no rule grows its samples"}
    rule, *calls = found

    def once(make: Any) -> list[list[measuring.Cost]]:
        return [[measuring.cost(make(call, side)) for side in ("cpu", "npu")] for call in calls]

    def costs(make: Any) -> list[list[measuring.Cost]]:
        """Another process may have emptied the caches, so a bad figure is measured again."""
        best = once(make)
        for _ in range(2):
            if report.Pass(subject.name, "", *best).misses_a_goal:
                best = [list(map(min, *pair)) for pair in zip(best, once(make), strict=True)]
        return best

    shapes = [list(x.shape) for x in calls[0].operands.values()]
    row = {"rule": rule, "shapes": shapes, "forward": costs(measuring.forward)}
    cheap = max(cost.seconds for cost in row["forward"][1]) < CHEAP * growth
    if cheap and torch.float32 in subject.backward_dtypes:
        with contextlib.suppress(RuntimeError, IndexError):  # these results have no gradient
            row["backward"] = costs(measuring.backward)
    return row


def append(file: Path, name: str, row: dict[str, Any]) -> None:
    with file.open("a") as lines:
        print(json.dumps({"name": name, **row}), file=lines)


def work_through(subjects: list[Subject], growth: int, file: Path, done: Any) -> None:
    measuring.keep_freed_memory()
    for subject in subjects[done.value :]:
        signal.alarm(LIMIT)
        try:
            row = measure(subject, growth)
        except Exception as error:
            row = {"missing": f"{type(error).__name__}: {str(error).splitlines()[0][:80]}"}
        append(file, subject.name, row)
        done.value += 1
        gc.collect()


def sweep(subjects: list[Subject], growth: int, file: Path) -> None:
    """In a child process, since the CPU's kernels trust some operands that growing spoils."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    decompositions.load()
    gc.freeze()
    gc.disable()
    context = multiprocessing.get_context("fork")
    done = context.RawValue("i")
    while done.value < len(subjects):
        child = context.Process(target=work_through, args=(subjects, growth, file, done))
        child.start()
        child.join()
        if child.exitcode:
            slow = child.exitcode == -signal.SIGALRM
            why = f"it takes over {LIMIT} seconds" if slow else "its process crashed"
            append(file, subjects[done.value].name, {"missing": why})
            done.value += 1


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    parser.add_argument("names", nargs="*", help="such as cumsum or 'fft.*' (default: all)")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("build/costs.jsonl"),
        help="where measurements are added, each replacing any earlier one (default: %(default)s)",
    )
    parser.add_argument(
        "--growth", type=int, default=10, help="the larger size (default: 10 times)"
    )
    parser.add_argument("--report", action="store_true", help="print what is there, and stop")
    args = parser.parse_args()
    patterns = [name.replace("F.", "nn.functional.") for name in args.names]

    def chosen(name: str) -> bool:
        return not patterns or any(fnmatch.fnmatchcase(name, each) for each in patterns)

    if not args.report:
        args.results.parent.mkdir(parents=True, exist_ok=True)
        subjects = [each for each in all_subjects() if chosen(each.name)]
        if not subjects:
            parser.error("no entry has such a name")
        sweep(subjects, args.growth, args.results)
    rows = [row for row in report.load(args.results) if chosen(row["name"])]
    print(report.details(rows) if patterns else report.summary(rows))


if __name__ == "__main__":
    main()
