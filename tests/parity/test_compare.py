"""``compare()``: call by call on the device, and end to end against a clean process."""

import processes
import pytest
import torch
from parity.planting import Net

import devicehub
from devicehub.parity import ParityError, compare


@pytest.mark.devices("cpu_ref")
def test_a_module_agrees_forward_and_backward_and_is_left_alone(device):
    model, tokens = Net(), torch.randint(50, (2, 6))
    report = compare(model, tokens, backward=True)
    whole = report.end_to_end
    assert report.ok and report.checked == report.calls > 50, str(report)
    assert whole.different_paths is None
    assert {"result", "gradient.head.weight"} <= {drift.name for drift in whole.results}
    assert "Net.blocks.1.norm" in {drift.name for drift in whole.modules}
    assert max(drift.distance for drift in whole.modules) < 1e-5
    assert model.head.weight.is_cpu and model.head.weight.grad is None
    assert model.batch.num_batches_tracked == 0


class ChangesOnSight(torch.nn.Module):
    """Drops its bias whenever the process has a device, whatever the tensors are on."""

    def forward(self, scores, bias):
        if torch.accelerator.is_available():
            bias = (bias != 0).float()
        return (scores + bias).softmax(-1)


@pytest.mark.devices("cpu_ref")
def test_a_library_that_changes_on_seeing_a_device_is_found(device):
    report = compare(ChangesOnSight(), torch.randn(4, 4), bias=torch.randn(4, 4))
    assert not report.ok and not report.divergences
    assert report.end_to_end.suspect.name == "ChangesOnSight"
    assert "bias != 0" in report.end_to_end.different_paths


@pytest.mark.devices("cpu_ref")
def test_the_devices_own_random_numbers_are_no_alarm(device):
    report = compare(lambda x: x + torch.randn_like(x), torch.zeros(100))
    assert report.ok and report.end_to_end.results[0].distance > 0.5
    assert "random" in report.end_to_end.notes[0]


@pytest.mark.devices("cpu_ref")
def test_what_cannot_reach_a_worker_is_still_checked_call_by_call(device):
    numbers = iter(number for number in (1, 2))
    report = compare(lambda x: x + next(numbers), torch.zeros(3))
    assert report.ok and report.checked == 1 and report.end_to_end is None
    assert "Not compared end to end" in report.notes[0]


@pytest.mark.devices("reordered")
def test_fallbacks_are_listed_with_their_reason_and_line(device):
    devicehub.use(device.type, fallback="allow")
    report = compare(lambda x: torch.special.airy_ai(x @ x), torch.ones(3, 3), end_to_end=False)
    (fallback,) = report.fallbacks
    assert fallback.op.startswith("aten::special_airy_ai") and "no kernel" in fallback.reason
    assert "airy_ai(x @ x)" in fallback.site.line.source


def test_the_reference_is_cpu_refs_unless_another_is_chosen(tmp_path):
    """This plugin sorts first, and its reference excuses a sine that is twice too large."""
    processes.declare_plugins(tmp_path, aaa="lenient")
    (tmp_path / "lenient.py").write_text(
        "from devicehub_cpu_ref import *\n"
        "@hookimpl\n"
        "def devicehub_reference():\n"
        "    return lambda function, args, kwargs: [2 * args[0].double().sin()]\n"
    )
    code = """
        import torch, devicehub
        from parity.planting import Planted, aten
        for choice in ({}, {"reference": "aaa"}):
            with Planted(aten.sin.default, lambda op, x: 2 * op(x)):
                with devicehub.parity.watch("cpu", **choice) as report:
                    torch.linspace(0.1, 1, 9).sin()
            print(report.ok, report.reference, f"{report.reference}'s" in str(report))
        devicehub.parity.watch(reference="npu").__enter__()
    """
    environment = processes.environment(tmp_path, processes.ROOT / "tests")
    done = processes.run_code(code, env=environment, check=False)
    assert done.stdout.splitlines() == ["False cpu_ref True", "True aaa True"], done.stderr
    assert "'npu' cannot be the reference" in done.stderr


def test_two_plugins_are_compared_in_workers(monkeypatch):
    for folder in processes.environment_with_test_plugins()["PYTHONPATH"].split(":"):
        monkeypatch.syspath_prepend(folder)
    report = compare(
        lambda x: x[:, ::2].tanh(), torch.randn(6, 8), devices=("cpu_ref", "wrong_tanh")
    )
    first = report.first_divergence
    assert (first.op, first.device, first.route) == ("aten::tanh", "wrong_tanh", "native")
    assert first.site.line.file == __file__ and first.reproduced
    assert report.end_to_end.baseline == "cpu_ref" and report.end_to_end.results[0].distance > 0.1


def test_mistakes_are_named():
    with pytest.raises(ParityError, match=r"devicehub\.use"):
        compare(torch.tanh, torch.ones(1))
    with pytest.raises(ValueError, match="pair"):
        compare(torch.tanh, torch.ones(1), devices="cpu")
    with pytest.raises(ParityError, match="Cannot use the device 'nowhere'"):
        compare(torch.tanh, torch.ones(1), devices=("nowhere", "cpu"))
