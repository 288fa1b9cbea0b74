"""Hugging Face's models through a compiler that takes only the primitive operators."""

import copy

import pytest
import torch
from on_device import gradients, moved
from torch.testing import assert_close

import devicehub


@pytest.mark.devices("graphed")
@pytest.mark.parametrize("name", ["qwen3", "bert"])
def test_a_model_and_its_gradients_match_the_cpu(device, graphed, name):
    from architectures import tiny

    def step(model, forward, inputs):
        outputs = [each for each in forward(**inputs).values() if torch.is_tensor(each)]
        return moved([outputs, gradients(outputs, [*model.parameters()])], "cpu", backward=False)

    model, inputs = tiny.build(name, 0)
    twin = copy.deepcopy(model).to(device)
    with devicehub.routes() as routes:
        actual = step(twin, torch.compile(twin), moved(inputs, device))
    assert routes.native["devicehub::compiled"] >= 2 and "aten::bmm" not in routes.native
    assert_close(actual, step(model, model, inputs), rtol=1e-4, atol=1e-4)
