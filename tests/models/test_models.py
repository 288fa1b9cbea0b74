"""Whole models stay on the device, and match the CPU as examples/pretrained.py judges it."""

import functools
import runpy
import tempfile
from types import SimpleNamespace

import pytest
import torch
from models import zoo
from processes import ROOT, environment, run_code

EXAMPLE = ROOT / "examples" / "pretrained.py"
PRECISIONS = [torch.float32, torch.bfloat16, torch.float16]

pytestmark = pytest.mark.devices("npu")
example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@functools.cache
def baselines():
    """From a process with no NPU, in which transformers treats the CPU as it usually does."""
    code = """
        import torch
        from models import zoo
        from pretrained import baseline

        known = {}
        for name in zoo.NAMES:
            torch.backends.mkldnn.enabled = name != "lstm"  # it lacks half precision on most CPUs
            known[name] = baseline(*zoo.build(name))
        torch.save(known, "baselines.pt")
    """
    with tempfile.TemporaryDirectory() as folder:
        run_code(code, env=environment(EXAMPLE.parent, ROOT / "tests"), cwd=folder)
        return torch.load(f"{folder}/baselines.pt")


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
@pytest.mark.parametrize("name", zoo.NAMES)
def test_outputs_and_gradients(device, name, precision):
    results = example.run(*zoo.build(name), device.type, precision)
    multiple, where = example.worst(results, baselines()[name], precision)
    assert multiple <= example.SLACK, where


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
@pytest.mark.parametrize("name", zoo.GENERATING)
def test_greedy_and_sampled_generation(device, name, precision):
    greedy = baselines()[name]["greedy"]
    assert not example.generation_faults(*zoo.build(name), device.type, precision, greedy)


@pytest.mark.parametrize(("precision", "error"), [*zip(PRECISIONS, [1e-5, 0.1, 0.01], strict=True)])
def test_a_slightly_wrong_gradient_is_noticed(device, precision, error):
    results = example.run(*zoo.build("gru"), device.type, precision)
    results["gradient of head.weight"] *= 1 + error
    multiple, where = example.worst(results, baselines()["gru"], precision)
    assert multiple > example.SLACK
    assert where == "gradient of head.weight"
