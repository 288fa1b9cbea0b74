"""The model zoo in each mode, against eager mode on the same device."""

import re
import warnings

import pytest
import torch
from models import zoo
from modes.modes import MODES, RUNS, results

import devicehub

#: What CI runs; `--everything` runs every pair.
PAIRS = {
    "trace": zoo.NAMES,
    "script": ("unet", "gru"),
    "export": ("resnet", "llama"),
    "compile": ("unet",),
    "reduce-overhead": ("llama",),
}


def pytest_generate_tests(metafunc):
    everything = metafunc.config.getoption("--everything")
    pairs = [
        (mode, name)
        for mode in MODES
        for name in (zoo.NAMES if everything else PAIRS.get(mode, ()))
    ]
    metafunc.parametrize(("mode", "name"), pairs)


class Logits(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True))).logits


def compare_with_eager_mode(device, mode, name):
    model, inputs = zoo.build(name)
    if hasattr(model, "config"):
        model.config.use_cache = False
    # Channels-last is where a device's strides and those of tracing part ways.
    module = Logits(model, list(inputs)).to(device, memory_format=torch.channels_last)
    seen = [each.to(device) for each in inputs.values()]
    other = [each.flip(0) if not each.is_floating_point() else each.flip(-1) for each in seen]
    parameters = list(module.parameters())
    expected = results(module, other, parameters)
    made = MODES[mode](module, seen)
    for tensors in [seen] * RUNS + [[each.clone() for each in seen]]:
        results(made, tensors, parameters)
    with devicehub.routes() as routes:
        actual = results(made, other, parameters)
    for got, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4 * max(wanted.abs().max(), 1))
    return routes


def test_outputs_and_gradients_are_those_of_eager_mode(device, mode, name):
    warnings.simplefilter("ignore")
    try:
        routes = compare_with_eager_mode(device, mode, name)
    except RuntimeError as error:
        # What torch itself cannot do in a mode must fail in the same words on the CPU.
        with pytest.raises(RuntimeError, match=re.escape(str(error).strip().splitlines()[-1])):
            compare_with_eager_mode("cpu", mode, name)
        assert name not in PAIRS.get(mode, ())
        return
    if mode == "reduce-overhead" and name == "llama" and device.type == "npu":
        assert "aten::mm" not in routes.native, "it was not replayed"
