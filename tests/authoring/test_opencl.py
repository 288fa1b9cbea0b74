"""examples/opencl, installed as its own package. It needs an OpenCL driver, such as PoCL."""

import ast
import json
import shutil

import pytest
from processes import ROOT, run_devicehub

from devicehub.suite.report.results import Report

EXAMPLE = ROOT / "examples" / "opencl"
DEMO = ROOT / "examples" / "demo.py"
FILES = [EXAMPLE / "pyproject.toml", *(EXAMPLE / "devicehub_ocl").glob("*.*")]


@pytest.fixture(scope="module")
def python(installation):
    installation.install(shutil.copytree(EXAMPLE, installation.folder / "opencl"))
    # The tests' tensors are small, and more of PoCL's threads would only wake each other.
    return lambda *arguments: installation.run(*arguments, POCL_MAX_PTHREAD_COUNT="1").stdout


def test_it_is_short_and_uses_only_the_plugin_interface():
    assert sum(len(file.read_text().splitlines()) for file in FILES) <= 600
    imported = {
        getattr(node, "module", None) or node.names[0].name
        for file in FILES
        if file.suffix == ".py"
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    ours = {name for name in imported if name.startswith("devicehub")}
    assert ours == {"devicehub.plugin", "devicehub.isolation"}


def test_it_passes_the_suite(python, tmp_path, everything):
    # Each further worker would compile the kernels again.
    options = ["-qj1", "--quick" if everything else "--brief", "--json", tmp_path / "report.json"]
    python("-m", "devicehub", "test", "-d", "ocl", *options)
    totals = Report.load(tmp_path / "report.json").totals()
    assert totals["passed"] > (20_000 if everything else 5000)
    assert totals["float32_entries_on_device"] > 500


def test_it_trains_the_demo_with_no_fallback_and_reports_faults_late(python):
    code = f"""if True:
        import runpy, devicehub, pytest
        device = devicehub.use("ocl", fallback="error")
        import torch

        train = runpy.run_path({str(DEMO)!r})["train"]
        losses = train("transformer", device)
        assert losses[-1] < losses[0] / 10
        assert losses == pytest.approx(train("transformer", "cpu"), rel=1e-3)

        x = torch.arange(4, device=device)
        for faulty, words in ((lambda: x[x + 1], "out of range"), (lambda: x // x, "by zero")):
            result = faulty()
            with pytest.raises(RuntimeError, match=words):
                result.cpu()
            assert x.sum().item() == 6

        keys = torch.randint(9, (3, 1000)).float().index_fill(1, torch.tensor([7, 500]), torch.nan)
        for options in ({{"descending": True}}, {{"dim": 0}}, {{}}):
            found = keys.to(device).sort(stable=True, **options).indices
            assert torch.equal(found.cpu(), keys.sort(stable=True, **options).indices)
    """
    python("-c", code)


def test_parity_replays_a_recording_from_npu_on_it(python, tmp_path):
    script, recording, result = (tmp_path / name for name in ("step.py", "calls.zip", "r.json"))
    script.write_text(
        f"import runpy; train = runpy.run_path({str(DEMO)!r})['train']\n"
        "train.__globals__['STEPS'] = 1; train('transformer', 'npu')"
    )
    run_devicehub("parity", "-d", "npu", "--record", recording, script, cwd=tmp_path)
    python("-m", "devicehub", "parity", "-d", "ocl", "--replay", recording, "--json", result)
    report = json.loads(result.read_text())
    assert report["ok"] and not report["fallbacks"]
    assert report["checked"] == report["calls"] > 100
