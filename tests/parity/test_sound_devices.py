"""No false alarm on a training step of any model, on any sound device."""

import pytest
import torch
from models import zoo

import devicehub
from devicehub.parity import watch

SOUND = ("cpu_ref", "npu", "reordered")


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
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", zoo.NAMES)
def test_no_false_alarm(device, name, dtype):
    devicehub.use(device.type, fallback="allow")
    with watch() as report:
        training_step(name, device, dtype)
    assert report.ok, str(report)
    assert report.checked > 0.9 * report.calls > 50
    if device.type == "reordered" and dtype == torch.float32:
        assert any(point.error for point in report.points)


@pytest.mark.devices("reordered")
def test_the_same_convolutions_are_a_fault_if_full_precision_is_asked_for(device):
    devicehub.use(device.type, fallback="allow")
    with watch(precision={"aten::convolution": 23}) as report:
        training_step("unet", device, torch.float32)
    assert {divergence.op for divergence in report.divergences} == {"aten::convolution"}
