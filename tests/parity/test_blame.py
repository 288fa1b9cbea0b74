"""Who gets the blame, and which faults get a script."""

import io

import processes
import pytest
import torch

import devicehub
from devicehub.parity import watch

pytestmark = pytest.mark.devices("flaky")


@pytest.fixture
def turn_on(device, monkeypatch):
    import flaky

    def turn_on(fault):
        flaky.calls.clear()
        flaky.latest.clear()
        monkeypatch.setattr(flaky, "on", {fault})
        monkeypatch.setenv("FLAKY_FAULTS", fault)

    monkeypatch.syspath_prepend(processes.ROOT / "tests")
    return turn_on


def test_the_kernel_is_blamed_once_and_not_the_decompositions_above_it(device, turn_on):
    turn_on("exp")
    x = torch.randn(4, 30).to(device)
    with watch() as report:
        x.sigmoid()
        x.logsumexp(1)
        x.clone().exp_()
    (found,) = report.divergences
    assert (found.op, found.route, found.inside) == ("aten::exp", "native", "aten::sigmoid")
    assert found.count == 3 and len(found.other_sites) == 2
    assert "aten.exp" in found.script


def test_a_fault_that_comes_late_gets_a_script_that_repeats_the_call(device, turn_on):
    turn_on("late")
    with watch() as report:
        for _ in range(25):
            torch.ones(3, device=device).exp()
    assert "for _ in range(" in report.first_divergence.script


def test_a_script_that_does_not_fail_is_not_offered(device, turn_on):
    turn_on("context")
    with watch() as report:
        torch.ones(3, device=device).tanh().exp()
    found = report.first_divergence
    assert found.op == "aten::exp" and found.script is None and not found.reproduced
    assert "depends on other calls" in str(report)


def test_a_tensor_that_changes_between_calls_is_a_fault(device, turn_on):
    turn_on("trample")
    with watch() as report:
        x = torch.randn(50).to(device)
        victim = x.tanh()
        x.erf()
        victim + 1
    (found,) = report.divergences
    assert found.kind == "changed" and "victim + 1" not in found.site.line.source
    assert "since aten::tanh" in found.message and "Suspects: aten::erf" in found.message


@pytest.mark.devices("npu")
def test_saving_a_packed_tensor_and_using_a_graph_go_on_as_usual(device):
    weight, graph = torch.randn(17, 33), torch.npu.NPUGraph()
    with watch() as report:
        torch.save(devicehub.formats.cast(weight.to(device), 29), file := io.BytesIO())
        cache = torch.zeros(64, device=device)
        with torch.npu.graph(graph):
            cache[:2] += torch.nn.Sigmoid()(cache[2:4]) * 2
        cache.zero_()
        graph.replay()
        assert cache.sum().item() == 2
    assert torch.load(io.BytesIO(file.getvalue())).cpu().equal(weight)
    assert report.ok and not [each for each in report.unchecked if "raised" in each.reason]


@pytest.mark.devices("npu")
@pytest.mark.parametrize("options", [{}, {"steps": (9, 9)}])
def test_a_kernels_late_failure_still_reaches_the_program(device, options):
    weight = torch.ones(4, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    with watch(**options), pytest.raises(torch.AcceleratorError):
        weight.sum().backward()
        weight.detach().index_select(0, torch.tensor([7]).to(device))
        optimizer.step()
