"""Trains a tiny model on two emulated cards in several ways, against one CPU process.

Each program runs unchanged under `devicehub run`, with no CPU fallback allowed, and under
`devicehub emulate` with Huawei's wheel. `make training` puts the libraries on PYTHONPATH.
"""

import functools
import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import processes
import pytest
from distributed.ranks import QUIET_AND_LOCAL
from witness import evidence

PROGRAMS = Path(__file__).with_name("programs")
#: `make versions` names other releases of the wheel.
WHEEL = Path(os.environ.get("WITNESS", evidence.WHEEL))
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
LAUNCHERS = {"run": ["run", "-d", "npu", "--fallback", "error"], "emulate": ["emulate"]}


class Case(NamedTuple):
    program: list[str]
    model: str
    collective: str  # one that this way of training cannot do without
    shards_weights: bool = False


CASES = {
    "zero1": Case(["zero.py", "1"], "dense", "HcclAllGather"),
    "zero2": Case(["zero.py", "2"], "dense", "HcclAllGather"),
    "zero3": Case(["zero.py", "3"], "dense", "HcclReduceScatter", True),
    "tensor_parallel": Case(["tensor_parallel.py"], "dense", "HcclAllReduce", True),
    "sharded_heads": Case(
        ["tensor_parallel.py", "--sharded-heads"], "dense", "HcclAllReduce", True
    ),
    "experts": Case(["experts.py"], "experts", "HcclReduceScatter", True),
    "lightning": Case(["trainer.py"], "dense", "HcclBroadcast"),
}
# Lightning has no accelerator for Huawei's wheel.
RUNS = [(name, way) for name in CASES for way in LAUNCHERS]
RUNS.remove(("lightning", "emulate"))


@functools.cache
def on_the_cpu(model):
    with tempfile.TemporaryDirectory() as folder:
        processes.run(PROGRAMS / "task.py", model, env=processes.environment(REPORTS=folder))
        steps = processes.json_lines(Path(folder, "0.jsonl"))
    assert steps[0]["devices"] == ["cpu"]
    assert steps[-1]["loss"] < steps[0]["loss"] - 0.1, "a model that does not learn would pass"
    return steps


@pytest.mark.parametrize(("name", "way"), RUNS)
def test_two_ranks_have_the_losses_of_one_cpu_process(name, way, tmp_path):
    case, trace = CASES[name], tmp_path / "trace"
    settings = f"{os.environ.get('DEVICEHUB_EMULATOR', '')},trace={trace}".lstrip(",")
    environment = processes.environment(
        *[WHEEL] * (way == "emulate"),
        **QUIET_AND_LOCAL,
        DEVICEHUB_EMULATE="1",
        DEVICEHUB_EMULATOR=settings,
        REPORTS=str(tmp_path),
    )
    ranks = [] if name == "lightning" else [*TORCHRUN, "--nproc-per-node", 2]
    command = [sys.executable, *ranks, PROGRAMS / case.program[0], *case.program[1:]]
    done = processes.run_devicehub(*LAUNCHERS[way], "--", *command, env=environment, cwd=tmp_path)

    expected = on_the_cpu(case.model)
    for rank in range(2):
        steps = processes.json_lines(tmp_path / f"{rank}.jsonl")
        losses = [step["loss"] for step in steps]
        assert losses == pytest.approx([step["loss"] for step in expected], rel=2e-5)
        assert all(step["devices"] == [f"npu:{rank}"] for step in steps)
        assert (steps[-1]["weights"] < expected[-1]["weights"]) == case.shards_weights
        if way == "emulate":
            assert Path(steps[-1]["torch_npu"]).is_relative_to(WHEEL)

    # The wheel has a CPU fallback too, and only warns of it.
    assert "fall back to run on the CPU" not in done.stderr
    calls = Counter(line["call"] for line in processes.json_lines(trace))
    assert calls[case.collective] > 0, json.dumps(calls)
    for backward in ("aclnnSiluBackward", "aclnnEmbeddingDenseBackward"):
        assert calls[backward] >= 2 * len(expected), json.dumps(calls)
    error = max(abs(loss / cpu["loss"] - 1) for loss, cpu in zip(losses, expected, strict=True))
    print(f"\n{name} under {way}: loss {losses[0]:.4f} to {losses[-1]:.4f}, error {error:.0e}")
