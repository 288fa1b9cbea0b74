"""No false alarm on a training step of any model, on any sound device."""

import pytest
import torch
from models import zoo

import devicehub
from devicehub.parity import watch
from devicehub.parity.probes import definitions

SOUND = ("cpu_ref", "npu", "reordered")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def pytest_generate_tests(metafunc):
    """In each turn, a model meets each device in another dtype. CI takes the first."""
    if "turn" in metafunc.fixturenames:
        turns = len(DTYPES) if metafunc.config.getoption("--everything") else 1
        metafunc.parametrize("turn", range(turns))


def training_step(name, device, dtype):
    model, inputs = zoo.build(name)
    model.to(device)
    inputs = {key: value.to(device) for key, value in inputs.items()}
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        loss = model(**inputs).loss
    loss.backward()
    optimizer.step()


@pytest.mark.devices(*SOUND)
@pytest.mark.parametrize("name", zoo.NAMES)
def test_no_false_alarm(device, name, turn):
    devicehub.use(device.type, fallback="allow")
    dtype = DTYPES[(zoo.NAMES.index(name) + SOUND.index(device.type) + turn) % len(DTYPES)]
    with watch() as report:
        training_step(name, device, dtype)
    assert report.ok, f"{dtype}: {report}"
    assert report.checked > 0.9 * report.calls > 50
    if device.type == "reordered" and dtype == torch.float32:
        assert any(point.error for point in report.points)


@pytest.mark.devices("npu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("bias", [True, False])
def test_the_fused_lstm_cell_is_judged_in_both_directions(device, dtype, bias):
    cell = torch.nn.LSTMCell(5, 7, bias).to(device, dtype)
    x = torch.randn(3, 5).to(device, dtype)
    with watch() as report:
        cell(x, cell(x))[0].sum().backward()
    assert report.ok and not report.unchecked, str(report)
    assert "aten::_thnn_fused_lstm_cell_backward_impl" in {point.op for point in report.points}


DRAWS = [
    lambda x: x.clone().uniform_(-1, 1),
    lambda x: x.clone().normal_(100, 0.1),
    lambda x: x.clone().exponential_(3),
    lambda x: x.clone().random_(5),
    lambda x: x.clone().bernoulli_(1e-9),
    lambda x: torch.bernoulli(x),
    lambda x: torch.native_dropout(torch.ones_like(x), 0.3, True),
    lambda x: torch.randperm(len(x), device=x.device),
    lambda x: torch.multinomial(x.float(), 2000),
]


@pytest.mark.devices("cpu_ref", "npu")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sound_draws_and_reseeding_raise_no_alarm(device, dtype, monkeypatch):
    devicehub.use(device.type, fallback="allow")
    verdicts, probe = [], definitions.draws_as_the_cpu
    monkeypatch.setattr(
        definitions, "draws_as_the_cpu", lambda *args: verdicts.append(probe(*args))
    )
    x, module = torch.rand(1 << 14).to(device, dtype), torch.get_device_module(device)
    with watch() as report:
        for draw in DRAWS * 2:
            torch.manual_seed(0)
            draw(x)
        states = torch.get_rng_state(), module.get_rng_state()
    assert report.ok and verdicts == [None] * len(DRAWS), str(report)
    assert all(map(torch.equal, states, (torch.get_rng_state(), module.get_rng_state())))


@pytest.mark.devices("reordered")
def test_the_same_convolutions_are_a_fault_if_full_precision_is_asked_for(device):
    devicehub.use(device.type, fallback="allow")
    with watch(precision={"aten::convolution": 23}) as report:
        training_step("unet", device, torch.float32)
    assert {divergence.op for divergence in report.divergences} == {"aten::convolution"}
