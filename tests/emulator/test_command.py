"""`devicehub emulate`."""

import json
import sys

import processes
import pytest
from devicehub_npu import emulate


def test_the_command_finds_the_emulator_and_gives_its_own_status(tmp_path):
    trace = tmp_path / "calls, traced"
    trace.write_text("stale")
    code = """
import ctypes, sys
from devicehub_npu import emulate
assert emulate.is_in_place()
cann, count = ctypes.CDLL("libascendcl.so"), ctypes.c_uint32()
cann.aclrtGetDeviceCount(ctypes.byref(count))
sys.exit(count.value)
"""
    options = ["--cards", 5, "--memory", "1.5G", "--trace", trace, "--sanitize"]
    done = processes.run_devicehub(
        "emulate", *options, "--", sys.executable, "-c", code, check=False
    )
    assert done.returncode == 5, done.stderr
    assert json.loads(trace.read_text())["call"] == "aclrtGetDeviceCount"
    assert not emulate.is_in_place()


@pytest.mark.parametrize("fault", ["allocation:3", "release:12+", "aclInit:1"])
def test_faults_and_seeds_reach_the_command(fault):
    options = ["--fail", fault, "--sanitize", "--seed", 7]
    env = processes.environment(DEVICEHUB_EMULATOR="")
    command = ["printenv", emulate.SETTINGS_VARIABLE]
    done = processes.run_devicehub("emulate", *options, "--", *command, env=env)
    assert done.stdout == f"sanitize=1,seed=7,fail={fault}\n"


def test_it_imports_no_torch():
    done = processes.run("-X", "importtime", "-m", "devicehub", "emulate", "--", "true")
    assert "devicehub_npu.emulate" in done.stderr
    assert "torch" not in done.stderr.split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--memory", "lots", "--", "true"], "not a size"),
        (["--cards", "99", "--", "true"], "invalid choice"),
        (["--fail", "launch", "--", "true"], "not KIND:N"),
        (["--seed", "-1", "--", "true"], "not a whole number"),
        (["--sanitize", "--kernels", "null", "--", "true"], "needs --kernels real"),
        (["--trace", "/no/such/folder/trace", "--", "true"], "No such file"),
        (["--", "no-such-program"], "cannot run no-such-program"),
    ],
)
def test_bad_input_is_named(arguments, message):
    done = processes.run_devicehub("emulate", *arguments, check=False)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr
