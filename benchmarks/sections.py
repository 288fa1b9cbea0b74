"""What is measured for each section of docs/performance.md."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import Any

from devicehub_npu import emulate

from benchmarks import distributed, models, operators, parity, real_work, steps
from benchmarks.clients import ROOT, TORCH_NPU, Client, started
from benchmarks.tables import Row, Table, at_least, at_most, markdown
from benchmarks.timing import Time

#: One subject's time under each client.
Times = dict[str, Time]
RIVALS = ["npu", *TORCH_NPU]
SHOWN = ["a + b", "a.sum()", "F.linear(a, w, v)", "F.conv2d(image, kernel)", "a.view(-1)"]


def _middle(times: Sequence[float]) -> float:
    """The mean of the middle half. On a shared machine, a minimum goes to the luckiest client."""
    quarter = len(times) // 4
    return fmean(sorted(times)[quarter : len(times) - quarter])


@dataclass(frozen=True)
class Run:
    quick: bool
    details: bool

    def turns(self, usually: int) -> int:
        return 1 if self.quick else usually

    def compare(
        self,
        turns: int,
        clients: dict[str, Client],
        function: Callable[..., Time],
        subjects: Iterable[str],
        *arguments: Any,
        numbered: bool = False,
    ) -> dict[str, Times]:
        """Each client's typical time for each subject.

        A turn goes through all of both, so that no disturbance lasts for all turns of one.
        """
        times: dict[str, dict[str, list[Time]]] = {each: defaultdict(list) for each in subjects}
        for turn, subject, name in itertools.product(range(self.turns(turns)), times, clients):
            given = (subject, *arguments, *[turn] * numbered)
            times[subject][name].append(clients[name].call(function, *given))
        typical = {
            subject: {
                name: Time(*map(_middle, zip(*runs, strict=True))) for name, runs in row.items()
            }
            for subject, row in times.items()
        }
        if self.details:
            kernels = next(iter(clients.values())).kernels
            title = f"{function.__name__}, {kernels} kernels: microseconds, wall / CPU"
            rows = (
                (subject, *(f"{wall:.2f} / {cpu:.2f}" for wall, cpu in row.values()))
                for subject, row in typical.items()
            )
            print(markdown([(title, *clients), *rows]), end="\n\n")
        return typical


def _torch_npus_best(times: Times, clock: str = "wall") -> float:
    return min(getattr(time, clock) for mode, time in times.items() if mode in TORCH_NPU)


def _ratios(rows: Iterable[Times], clock: str = "wall") -> list[float]:
    return [getattr(times["npu"], clock) / _torch_npus_best(times, clock) for times in rows]


def _costed(what: str, rows: dict[str, Times]) -> Iterator[Row]:
    for clock, label, goal in (("wall", "wall", 1.05), ("cpu", "CPU", 1)):
        worst = max(_ratios(rows.values(), clock))
        yield at_most(goal, f"The worst {what} with costed kernels, in {label} time", worst)


def _unrepeatable(run: Run, kernels: str) -> Row:
    with started(RIVALS, kernels) as clients:
        rows = run.compare(8, clients, operators.repeated, operators.UNREPEATABLE, 200)
    measure = f"The worst of {len(rows)} calls whose executor cannot be kept, {kernels} kernels"
    return at_most(1.05, measure, max(_ratios(rows.values())))


def single_operators(run: Run) -> Iterator[Table]:
    kernels, views = operators.KERNELS, operators.VIEWS
    with started(["cpu", "cpu_ref", *RIVALS], "null") as clients:
        rows = run.compare(12, clients, operators.repeated, kernels + views, 500)
        rivals = {name: clients[name] for name in RIVALS}
        vendor = run.compare(12, rivals, operators.with_gradients, operators.VENDOR, 32)
    with started(RIVALS, "null") as clients:
        unseen = run.compare(12, clients, operators.unseen, kernels, 150, numbered=True)
    with started(RIVALS, "costed") as clients:
        costed = run.compare(12, clients, operators.repeated, kernels, 400)

    def microseconds(op: str) -> Row:
        cpu, cpu_ref, npu, default = (rows[op][n].wall for n in ("cpu", "cpu_ref", "npu", "Q1+c"))
        return f"`{op}`", cpu, cpu_ref, npu, _torch_npus_best(rows[op]), default

    clients_shown = ("torch's CPU", "cpu_ref", "npu", "torch_npu, best", "torch_npu, default")
    yield [("Microseconds a call", *clients_shown), *map(microseconds, SHOWN)]
    ratios, add = _ratios(rows[op] for op in kernels), rows["a + b"]
    yield [
        ("One operator: npu's time over torch_npu's", "Ratio", "Goal"),
        at_most(0.33, f"Geometric mean of {len(ratios)} operators", geometric_mean(ratios)),
        at_most(0.8, "The worst of those operators", max(ratios)),
        at_most(1, "The worst view or allocation", max(_ratios(rows[op] for op in views))),
        at_most(1.3, "`a + b`, over torch's CPU instead", add["npu"].wall / add["cpu"].wall),
        at_most(
            0.5,
            "Geometric mean with shapes never seen before",
            geometric_mean(_ratios(unseen.values())),
        ),
        at_most(
            0.6,
            f"Geometric mean of {len(vendor)} vendor operators, with their gradients",
            geometric_mean(_ratios(vendor.values())),
        ),
        *_costed("operator", costed),
        *(_unrepeatable(run, each) for each in ("null", "costed")),
    ]


def real_models(run: Run) -> Iterator[Table]:
    jobs = models.JOBS[:1] if run.quick else models.JOBS
    with started(RIVALS, "null") as clients:
        null = run.compare(16, clients, models.eager, jobs)
    with started(RIVALS, "costed") as clients:
        eager = run.compare(12, clients, models.eager, jobs)
        ours = run.compare(12, {"npu": clients["npu"]}, models.compiled, jobs)
    columns = {
        "Null": (0.55, _ratios(null.values())),
        "Costed": (0.9, _ratios(eager.values())),
        "Costed, CPU time": (1, _ratios(eager.values(), "cpu")),
        "Costed, compiled": (0.5, _ratios(eager[job] | ours[job] for job in jobs)),
    }
    cells = [
        [at_most(goal, "", ratio)[1] for ratio in (*ratios, geometric_mean(ratios))]
        for goal, ratios in columns.values()
    ]
    yield [
        ("npu's time over torch_npu's eager time", *columns),
        *zip((*jobs, "Geometric mean"), *cells, strict=True),
        ("Goal", *(f"at most {goal}" for goal, _ in columns.values())),
    ]


def whole_steps(run: Run) -> Iterator[Table]:
    with started(RIVALS, "null") as clients:
        rows = run.compare(40, clients, steps.measure, steps.STEPS, 4)
        (reserved, steady), (theirs, _) = (
            clients[name].call(steps.allocations) for name in ("npu", "Q1+c")
        )
    with started(RIVALS, "costed") as clients:
        costed = run.compare(20, clients, steps.measure, steps.STEPS, 2)
        # torch_npu cannot capture in its third mode.
        capturing = {name: client for name, client in clients.items() if "Q2" not in name}
        graphs = run.compare(15, capturing, steps.measure, steps.STEPS, 50, True)
    eager = zip(rows, _ratios(rows.values()), strict=True)
    yield [
        ("One step: npu's time over torch_npu's", "Ratio", "Goal"),
        *(at_most(0.75, f"Eager {name}", ratio) for name, ratio in eager),
        at_most(
            1, "The worst replay of a graph, with costed kernels", max(_ratios(graphs.values()))
        ),
        *_costed("step", costed),
    ]
    yield [
        ("Device memory", "Figure", "Goal"),
        at_most(1, "Peak reserved with varying shapes, over torch_npu's", reserved / theirs),
        at_most(0, "Allocations from CANN in ten steps of one shape", steady),
    ]


def _python(*arguments: str, **settings: str) -> bytes:
    """Runs on the emulator only if given its settings."""
    variables = emulate.environment(**settings) if settings else None
    return subprocess.check_output(
        [sys.executable, *arguments], cwd=ROOT, env=variables, stderr=subprocess.DEVNULL
    )


def _cann_calls(repetitions: int) -> Counter[str]:
    code = (
        "from benchmarks import clients, operators as o\n"
        f"for op in o.KERNELS: o.repeated(clients.activate('npu'), op, {repetitions})"
    )
    with tempfile.NamedTemporaryFile("r") as trace:
        _python("-c", code, kernels="null", trace=trace.name)
        return Counter(json.loads(line)["call"] for line in trace)


def overheads(run: Run) -> Iterator[Table]:
    starts = [json.loads(_python("-m", "benchmarks.start_up")) for _ in range(run.turns(5))]
    seconds, mebibytes = map(min, zip(*starts, strict=True))
    cheap = ("aclSetTensorAddr", "aclrtMemcpyAsync")
    costly = sum(
        count
        for call, count in (_cann_calls(11) - _cann_calls(1)).items()
        if call not in cheap and (call.endswith("GetWorkspaceSize") or not call.startswith("aclnn"))
    )
    with started(["npu"], "null") as clients:
        lstm, gru = (
            clients["npu"].call(operators.recurrent_launches, name, 32) for name in ("LSTM", "GRU")
        )
    yield [
        ("Overhead", "Figure", "Goal"),
        at_most(0.2, 'Seconds that `use("npu")` and one operator add to `import torch`', seconds),
        at_most(40, "MiB of host memory that they add", mebibytes),
        at_most(0, "CANN calls of repeated operators besides launches, rebinds and copies", costly),
        at_most(1, "Launches for 32 time steps of an LSTM", lstm),
        ("Launches for 32 time steps of a GRU, which CANN lacks", gru, "none"),
    ]


def real_kernels(run: Run) -> Iterator[Table]:
    ratios: list[Row] = [("Time over torch's CPU", "Ratio", "Goal")]
    with started(["cpu", "cpu_ref", "npu"], "real") as clients:
        for name, mode in itertools.product(real_work.MODELS, ("forward", "training")):
            row = run.compare(8, clients, real_work.model, [name], mode == "training")[name]
            for device, goal in (("cpu_ref", 1.05), ("npu", 1.25)):
                ratio = row[device].wall / row["cpu"].wall
                ratios.append(at_most(goal, f"{name} {mode} on {device}", ratio))
        shares = {name: clients["npu"].call(real_work.copy, name) for name in real_work.COPIES}
    yield ratios
    plain = min(shares.pop(name) for name in ("upload", "download", "on the card"))
    yield [
        ("Rate on npu over memcpy's", "Ratio", "Goal"),
        at_least(0.5, "The slowest of upload, download and a copy on the card", plain),
        *(at_least(0.5, f"A {name}", share) for name, share in shares.items()),
    ]


def collectives(run: Run) -> Iterator[Table]:
    columns = {}
    for device in ("cpu_ref", "npu"):
        with (
            tempfile.TemporaryDirectory() as folder,
            started([device], "real", takes_turns=False) as first,
            started([device], "real", takes_turns=False) as second,
            ThreadPoolExecutor() as threads,
        ):
            ranks = [
                threads.submit(each[device].call, distributed.measure, rank, folder, run.turns(9))
                for rank, each in enumerate((first, second))
            ]
            columns |= ranks[0].result()
    names = next(iter(columns.values()))
    rows = ((f"`{name}`", *(column[name] for column in columns.values())) for name in names)
    yield [("Time over Gloo's", *columns), *rows]


def _small_gpt_under_parity(quick: bool) -> dict[str, float]:
    """Two clients take turns, since a shared machine's speed drifts by more than is measured."""

    def seconds(turns: int, steps: int = 2) -> list[float]:
        """For a step that is watched, and for one that is not."""
        times = [
            [client.call(parity.small_gpt_steps, steps) for client in (watched, plain)]
            for _ in range(turns)
        ]
        return [fmean(each) for each in zip(*times, strict=True)]

    with started(["Q1+c"], "real") as first, started(["Q1+c"], "real") as second:
        watched, plain = first["Q1+c"], second["Q1+c"]
        watched.call(parity.start_watching, False)
        start, later = seconds(1, 1), seconds(1 if quick else 10)
        watched.call(parity.stop_watching)
        watched.call(parity.start_watching, True)
        sampled = seconds(2 if quick else 500)
        watched.call(parity.stop_watching)
    return {
        "Seconds for an unchecked step": sampled[1],
        "The first checked step, over an unchecked one": start[0] / start[1],
        "Later checked steps, over an unchecked one": later[0] / later[1],
        "1,000 steps under `--sample`, over unchecked ones": sampled[0] / sampled[1],
    }


def parity_tool(run: Run) -> Iterator[Table]:
    yield [("A small GPT under torch_npu", "Figure"), *_small_gpt_under_parity(run.quick).items()]
    with started(["cpu_ref"], "real") as clients:
        figures = clients["cpu_ref"].call(parity.distilgpt2, run.quick)
    yield [("distilgpt2 on cpu_ref", "Figure"), *figures.items()]


def jax_device(run: Run) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(ROOT / "examples" / "xla", f"{folder}/source")
        _python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "-t", folder, source)
        variables = {"PYTHONPATH": folder, "XDG_CACHE_HOME": folder, "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-m", "benchmarks.xla_step"]
        times = json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | variables))
    yield [
        ("A training step", "Seconds for the first", "Milliseconds for a later one"),
        *((name, first, later * 1e3) for name, (first, later) in times.items()),
    ]
    cpu, eager, compiled, by_hand = (later for _, later in times.values())
    yield [
        ("A later step on `jax`", "Ratio", "Goal"),
        at_most(1.25, "Eager, over torch's CPU", eager / cpu),
        at_most(1, "Compiled, over torch's CPU", compiled / cpu),
        at_most(1.25, "Compiled, over the step written by hand", compiled / by_hand),
    ]


SECTIONS = {
    section.__name__: section
    for section in (
        real_models,
        single_operators,
        whole_steps,
        overheads,
        real_kernels,
        collectives,
        parity_tool,
        jax_device,
    )
}
