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
@pytest.mark.parametrize("name", zoo.NAMES)
def test_a_wrong_gradient_is_noticed(device, name, precision, error):
    """Any judged gradient if it is zero, and the last layer's if it is slightly off."""
    known, results = baselines()[name], example.run(*zoo.build(name), device.type, precision)

    def noticed(tensor, factor):
        spoilt = {**results, tensor: results[tensor] * factor}
        multiple, where = example.worst(spoilt, known, precision)
        return multiple > example.SLACK and where == tensor

    gradients = [each for each in results if "gradient" in each and known["reference"][each].any()]
    judged = [each for each in gradients if each not in example.unjudged(known, precision)]
    assert [each for each in judged if not noticed(each, 0)] == []
    if precision == torch.float32 or name not in zoo.WITH_RELU:
        assert len(judged) >= 0.9 * len(gradients)
        assert noticed([each for each in gradients if each.endswith("weight")][-1], 1 + error)
