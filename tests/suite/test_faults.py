"""The suite can fail: its quick run catches each planted fault, in the check meant for it."""

from fnmatch import fnmatch

import pytest
from faulty import FAULTS


def failures(report):
    return [(*failure.case.split("/")[1:3], failure.kind) for failure in report.unexpected]


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught(suite, name):
    fault = FAULTS[name]
    patience = ["--timeout", 5] if name == "hang" else []
    status, output, report = suite(name, "--op", fault.subject, *patience)
    assert status == 1
    assert any(
        fnmatch(check, fault.check) and kind == fault.kind for _, check, kind in failures(report)
    ), output
    assert f"FAILED {fault.subject}/" in output


def test_the_same_plugins_pass_without_their_faults(suite):
    subjects = {fault.subject for fault in FAULTS.values() if fault.op}
    status, output, report = suite("sound_kernels", "--op", *subjects, "runtime.formats")
    assert status == 0, output
    assert report.rows["runtime.formats/any"].routes.total() == 3

    status, output, report = suite("sound_streams", "--op", "runtime.streams", "runtime.copies")
    assert status == 0, output


def test_a_crash_costs_one_case(suite):
    _, _, sound = suite("sound_kernels", "--op", "cos", "sin", "--dtype", "float32")
    _, _, report = suite("crash", "--op", "cos", "sin", "--dtype", "float32")
    assert failures(report) == [("float32", "extremes", "crash")]
    assert "Aborted" in report.failures[0].message
    assert report.totals()["passed"] == sound.totals()["passed"] - 1
