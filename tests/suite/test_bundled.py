"""The quick suite passes on both bundled plugins. On cpu_ref, CI takes the brief one."""

import pytest

from devicehub.suite.report.results import Report


@pytest.mark.parametrize("plugin", ["cpu_ref", "npu"])
def test_quick_run_passes(commands, tmp_path, plugin, everything):
    whole = everything or plugin == "npu"
    options = ["-q", "--quick" if whole else "--brief", "--json", tmp_path / "report.json"]
    status, output = commands.run("test", "-d", plugin, *options)
    assert status == 0, output
    report = Report.load(tmp_path / "report.json")
    totals = report.totals()
    assert totals["cases"] > (20_000 if whole else 5000)
    assert totals["expected"] < totals["cases"] / 100
    assert totals["float32_entries_on_device"] >= 570
    assert ("emulated" in output.splitlines()[-5]) == report.emulated


@pytest.mark.parametrize(
    ("plugin", "subject", "dtype", "check"),
    [
        ("cpu_ref", "linalg.lu_solve", "complex64", "out"),
        ("npu", "nn.functional.gelu", "float16", "out-strided"),
    ],
)
def test_faults_that_only_a_full_run_meets(suite, plugin, subject, dtype, check):
    status, output, _ = suite(
        plugin, "--op", subject, "--dtype", dtype, "--check", check, "--exhaustive"
    )
    assert status == 0, output
