"""torch's own decompositions serve the long tail, and training never pays for their imports."""

from unittest import mock

import pytest
import torch
from models import zoo
from processes import ROOT, environment_with_test_plugins, run_code
from torch._decomp import decomposition_table

from devicehub.decompositions import borrowed
from devicehub.decompositions.machinery.common import overload

pytestmark = pytest.mark.devices("primitives", "npu")


def run_on_primitives(code):
    run_code(code, env=environment_with_test_plugins(), cwd=ROOT / "tests")


def test_torch_has_each_of_them():
    assert not [name for name in borrowed.BORROWED if overload(name) not in decomposition_table]


def test_training_imports_no_compiler():
    """Without torch.optim, which imports Dynamo itself on any device."""
    run_on_primitives("""
        import sys
        import devicehub

        device = devicehub.use("primitives", fallback="error")
        import torch
        from models import zoo

        layer = torch.nn.TransformerEncoderLayer(8, 2, 16).to(device)
        image = torch.nn.Conv2d(1, 1, 1).to(device)(torch.randn(1, 3, 8, device=device))
        layer(image).sum().backward()
        for name in ("lstm", "gru", "unet"):
            model, inputs = zoo.build(name)
            with torch.autocast(device.type, torch.bfloat16):
                output = model.to(device)(**{key: x.to(device) for key, x in inputs.items()})
            output.loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        assert not {"sympy", "torch._dynamo"} & sys.modules.keys()
    """)


@pytest.mark.parametrize("name", zoo.NAMES)
def test_models_train_and_generate_without_them(device, name, monkeypatch):
    look_up = mock.Mock(wraps=borrowed._look_up)
    monkeypatch.setattr(borrowed, "_look_up", look_up)
    model, inputs = zoo.build(name)
    model, inputs = model.to(device), {key: x.to(device) for key, x in inputs.items()}
    with torch.autocast(device.type, torch.bfloat16):
        loss = model(**inputs).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    torch.optim.AdamW(model.parameters()).step()
    torch.optim.SGD(model.parameters(), momentum=0.9).step()
    if name in zoo.GENERATING:
        del inputs["labels"]
        model.eval().generate(**inputs, max_new_tokens=2, do_sample=True, top_k=5, top_p=0.9)
    assert not look_up.call_args_list
    torch.special.entr(loss.float())
    assert look_up.called, "the test would not have seen one"


def test_the_first_one_may_run_in_a_backward_pass():
    run_on_primitives("""
        import devicehub

        device = devicehub.use("primitives", fallback="error")
        import torch

        def gradient(where):
            x = torch.linspace(-2, 2, 5).to(where).requires_grad_()
            return torch.autograd.grad(torch.nn.functional.mish(x).sum(), x)[0].cpu()

        torch.testing.assert_close(gradient(device), gradient("cpu"))
    """)


def test_one_that_torch_lacks_is_the_only_one_lost():
    run_on_primitives("""
        import devicehub

        device = devicehub.use("primitives", fallback="allow")
        import torch

        del torch._decomp.decomposition_table[torch.ops.aten.frac.default]
        x = torch.tensor([0.0, 1.5], device=device)
        with devicehub.routes() as routes:
            assert x.frac().tolist() == [0, 0.5]
            assert x.sinc()[0] == 1
        assert list(routes.fallback) == ["aten::frac"]
        assert routes.decomposed["aten::sinc"] == 1
    """)
