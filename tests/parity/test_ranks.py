"""``devicehub parity -- torchrun ...``: long runs on two ranks, whose faults start late."""

import json
import sys
from pathlib import Path

import processes
import pytest
from distributed.ranks import QUIET_AND_LOCAL

from devicehub.cli import main

HERE = Path(__file__).parent


def launch(folder, *program, options=("--sample",), device="flaky"):
    environment = processes.environment_with_test_plugins(**QUIET_AND_LOCAL)
    environment["PYTHONPATH"] += f":{HERE.parent}"
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        2,
    ]
    outputs = ["--json", "report.json", "--html", "report.html"]
    done = processes.run_devicehub(
        "parity",
        "-d",
        device,
        *options,
        *outputs,
        "--",
        *torchrun,
        *program,
        env=environment,
        cwd=folder,
        check=False,
    )
    assert (folder / "report.json").exists(), done.stderr
    return done, json.loads((folder / "report.json").read_text())


def train(folder, fault, steps=1000, **options):
    return launch(folder, HERE / "long_run.py", fault, steps, **options)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    return folder, *train(folder, "none")


def test_a_sound_run_is_sampled_evenly_and_raises_no_alarm(sound):
    folder, done, report = sound
    assert done.returncode == 0 and "Ranks checked: 2" in done.stdout, done.stdout + done.stderr
    checked = {step["number"] for step in report["steps"] if step["error"] is not None}
    assert checked >= {1, 2, *range(64, 1001, 64)} and len(checked) < 40
    assert all(step["loss"] and step["gradient_norm"] for step in report["steps"])
    # Only the steps after a spike of one rank's loss are checked by that rank alone.
    alone = sum(each["count"] for each in report["unchecked"] if "c10d" in each["op"])
    assert alone <= 3 * done.stdout.count("so the next 3 were checked")
    assert (folder / "report.html").read_text().count("<polyline") == 4


def test_one_percent_on_one_rank_from_step_700(sound, tmp_path, capsys):
    done, report = train(tmp_path, "exp")
    (found,) = report["divergences"]
    assert (found["op"], found["rank"], found["step"]) == ("aten::exp", 1, 704)
    assert done.returncode == 1 and "aten::exp is wrong on flaky, rank 1" in done.stdout

    reports = [str(folder / "report.json") for folder in (sound[0], tmp_path)]
    assert main(["parity", "--diff", reports[0], reports[0]]) == 0
    assert main(["parity", "--rtol", "1e-3", "--diff", *reports]) == 1
    said = capsys.readouterr().out
    assert "The runs part at step 700, rank" in said
    assert "The first module to differ: step 704, rank" in said


def test_an_all_reduce_that_drops_a_rank(tmp_path):
    done, report = train(tmp_path, "dropped")
    (found,) = report["divergences"]
    assert done.returncode == 1 and (found["op"], found["step"]) == ("c10d::allreduce_", 704)
    assert "without rank 1's" in found["message"]


def test_a_replica_that_parts_from_the_others(tmp_path):
    _, report = train(tmp_path, "replica", 100, options=("--steps", "68:72"))
    assert [(each["kind"], each["step"]) for each in report["divergences"]] == [("replicas", 70)]


def test_the_first_nan_is_traced_to_its_rank(tmp_path):
    done, report = train(tmp_path, "nan", 100)
    assert "The loss is first NaN at step 70, on ranks [1]" in done.stdout
    first = report["first_nan"]
    assert (first["op"], first["rank"], first["step"]) == ("aten::sqrt", 1, 71)


@pytest.mark.parametrize("example", ["ddp", "fsdp"])
def test_the_examples_raise_no_alarm_on_npu(tmp_path, example):
    program = processes.ROOT / "examples" / "distributed" / f"{example}.py"
    done, report = launch(tmp_path, program, options=("--steps", "1:3"), device="npu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert not [
        each for each in report["unchecked"] if "c10d" in each["op"] and "barrier" not in each["op"]
    ]
