"""The quick suite passes on both bundled plugins."""

import pytest

from devicehub.suite.report import Report


@pytest.mark.parametrize("plugin", ["cpu_ref", "npu"])
def test_quick_run_passes(commands, tmp_path, plugin):
    status, output = commands.run("test", "-d", plugin, "-q", "--json", tmp_path / "report.json")
    assert status == 0, output
    report = Report.load(tmp_path / "report.json")
    totals = report.totals()
    assert totals["cases"] > 20_000
    assert totals["expected"] < totals["cases"] / 100
    assert totals["float32_entries_on_device"] >= 570
    assert ("emulated" in output.splitlines()[-5]) == report.emulated
