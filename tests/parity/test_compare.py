"""``compare()``: call by call on the device, and end to end against a clean process."""

import processes
import pytest
import torch
from parity.planting import Net
from torch.utils.checkpoint import checkpoint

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


def test_both_runs_get_the_same_random_numbers(device):
    def noisy(x):
        dropped = checkpoint(torch.nn.Dropout(0.3), x * x, use_reentrant=False)
        return dropped + torch.randn_like(x) + torch.rand(100).to(x.device)

    report = compare(noisy, torch.ones(100, requires_grad=True), backward=True)
    whole = report.end_to_end
    assert report.ok and not whole.limit, str(report)
    assert len(whole.results) == 2 and max(drift.distance for drift in whole.results) < 1e-6


@pytest.mark.devices("cpu_ref")
def test_draws_that_cannot_be_shared_are_no_alarm_and_no_claim(device):
    def noisy(x):
        return x + torch.randn(
            100, device=x.device, generator=torch.Generator(x.device).manual_seed(1)
        )

    report = compare(noisy, torch.zeros(100))
    assert report.ok and report.end_to_end.results[0].distance > 0.5
    assert "random" in report.end_to_end.limit and "only partly compared" in str(report)


@pytest.mark.devices("cpu_ref")
def test_a_program_that_sets_the_devices_generator_back_draws_the_same_again(device):
    def twice(x):
        states = torch.get_device_module(x.device) if not x.is_cpu else torch
        state = states.get_rng_state()
        first = torch.rand_like(x)
        states.set_rng_state(state)
        assert torch.rand_like(x).equal(first)

    assert compare(twice, torch.zeros(9)).ok


def training(model, tokens, fault):
    """The fault is in what no call shows: the program differs where it sees a device."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(12):
        optimizer.zero_grad()
        logits = torch.nn.functional.dropout(model(tokens), 0.1)
        torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten()).backward()
        model.head.weight.grad *= -1 if fault and step > 4 and not tokens.is_cpu else 1
        optimizer.step()
    return model


@pytest.mark.devices("reordered")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fault", [False, True])
def test_training_that_drifts_apart_is_unexplained_unless_rounding_does_that(device, dtype, fault):
    devicehub.use(device.type, fallback="allow")
    torch.manual_seed(0)
    report = compare(training, Net().to(dtype), torch.randint(50, (4, 10)), fault)
    assert not report.divergences and report.ok != fault, str(report)
    if fault:
        assert str(report).startswith("Unexplained")
        assert report.end_to_end.suspect.name.endswith(("at step 7", "at step 8"))


@pytest.mark.devices("reordered")
def test_cancellation_in_a_forward_pass_is_no_drift(device):
    devicehub.use(device.type, fallback="allow")
    report = compare(lambda x: x.sum(1) - x.flip(1).sum(1) + 1e-4, torch.randn(64, 500))
    assert report.ok and report.end_to_end.results[0].distance > 0.01, str(report)


@pytest.mark.devices("cpu_ref")
def test_compiled_is_held_to_eager(device):
    def loses_a_factor(graph, inputs):
        return lambda *args: [each * 1.01 for each in graph(*args)]

    model, tokens = Net(), torch.randint(50, (2, 6))
    sound = compare(model, tokens, backward=True, compiled=True)
    assert sound.ok and sound.checked > 50 and len(sound.end_to_end.results) > 10, str(sound)
    wrong = compare(model, tokens, compiled={"backend": loses_a_factor})
    assert not wrong.divergences and wrong.end_to_end.suspect.name == "result"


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
