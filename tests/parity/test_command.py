"""``devicehub parity``, as it is typed."""

import json

import pytest
from processes import environment_with_test_plugins, run, run_code, run_devicehub

from devicehub.cli import main

PROGRAM = """
import sys
import torch

device = torch.device(sys.argv[1], 0)
model = torch.nn.Linear(8, 8).to(device)
hidden = model(torch.randn(6, 8).to(device))
output = hidden.chunk(2, -1)[1].tanh()
output.sum().backward()
getattr(torch, device.type).synchronize()
"""


def test_a_hunt_from_program_to_script(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    options = {"env": environment_with_test_plugins(), "cwd": tmp_path, "check": False}
    outputs = ["--json", "report.json", "--html", "report.html", "--record", "calls.zip"]
    done = run_devicehub(
        "parity", "-d", "wrong_tanh", *outputs, "train.py", "wrong_tanh", **options
    )
    assert done.returncode == 1, done.stderr
    assert "aten::tanh is wrong on wrong_tanh" in done.stdout and "train.py:8" in done.stdout
    assert "aten::tanh" in (tmp_path / "report.html").read_text()
    report = json.loads((tmp_path / "report.json").read_text())
    drift = {each["name"]: each["distance"] for each in report["end_to_end"]["results"]}
    assert drift["hidden"] < 1e-6 and drift["output"] > 0.1

    script = "parity-scripts/aten_tanh.py"
    assert script in done.stdout
    assert "not close" in run(script, **options).stderr
    assert run(script, "cpu_ref", **options).returncode == 0
    assert (
        run_devicehub("parity", "-d", "cpu_ref", "--replay", "calls.zip", **options).returncode == 0
    )


def test_the_run_on_the_cpu_has_the_vendors_operators(tmp_path):
    (program := tmp_path / "fused.py").write_text(
        "import torch, torch_npu\n"
        "output = torch_npu.npu_swiglu(torch.randn(2, 8).npu())\n"
        "torch_npu._npu_matmul_add_fp32(*(torch.ones(3, n).half().npu() for n in (2, 4)), output)"
    )
    run_devicehub("parity", "-d", "npu", "--json", tmp_path / "report.json", program)
    (result,) = json.loads((tmp_path / "report.json").read_text())["end_to_end"]["results"]
    assert result["name"] == "output" and result["distance"] < 1e-6


def test_a_program_that_fails_is_reported_up_to_there(tmp_path):
    program = tmp_path / "stops.py"
    program.write_text(
        "import devicehub, torch\ntorch.ones(2, device=devicehub.use('cpu_ref'))\nexit(3)"
    )
    done = run_devicehub("parity", "--no-end-to-end", program, check=False)
    assert done.returncode == 2
    assert "Checked 1 of 1" in done.stdout and "SystemExit(3)" in done.stdout


def test_a_crash_between_calls_is_not_blamed_on_one(tmp_path):
    program = tmp_path / "aborts.py"
    program.write_text(
        "import os, resource, torch\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "torch.ones(2)\nos.abort()"
    )
    done = run_devicehub("parity", "-d", "cpu", program, check=False)
    assert done.returncode == 2 and "No call is known to be the cause" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "give a script"),
        (["missing.py"], "no script missing.py"),
        (["--replay", "calls.zip"], "needs -d"),
        (["--html", "no/such/folder.html", __file__], "cannot write"),
        (["--precision", "mm=99", __file__], "1 to 23 bits"),
        (["--rtol", "nan", __file__], "0 or more"),
    ],
)
def test_bad_arguments_are_refused_before_the_run(arguments, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["parity", *arguments])
    assert complaint in capsys.readouterr().err


def test_torch_is_imported_late_enough_for_use():
    run_code("import sys, devicehub.cli.parity; assert 'torch' not in sys.modules")
