"""What the list of primitive kernels promises."""

import runpy

import pytest
import torch
from decompositions.comparing import check, with_gradients
from processes import ROOT

import devicehub
from devicehub import decompositions

pytestmark = pytest.mark.devices("primitives")


def test_the_list_is_short():
    assert len(set(decompositions.PRIMITIVES)) == len(decompositions.PRIMITIVES) <= 40


def test_every_decomposition_names_an_operator():
    decompositions.find("aten::relu", "dense")
    assert not decompositions.DENSE.keys() - set(torch._C._dispatch_get_all_op_names())


@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_the_demo_trains_with_no_fallback(device, name):
    train = runpy.run_path(str(ROOT / "examples" / "demo.py"))["train"]
    with devicehub.routes() as routes:
        losses = train(name, device)
    assert not routes.fallback
    assert losses[-1] < 0.8 * losses[0]
    # Training magnifies rounding, so only the first steps compare closely.
    assert losses[:5] == pytest.approx(train(name, "cpu")[:5], rel=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: x[i, i - 2],
        lambda x, i: x[i - 4, i],
        lambda x, i: x[i - 3, i - 9],
        lambda x, i: x.index_put((i - 4, i), x[0, 0]),
        lambda x, i: x.index_select(1, i),
        lambda x, i: x.index_fill(1, i, 0),
        lambda x, i: x.take(i * 4),
        lambda x, i: x[:1].scatter_reduce(1, i[None], x, "amax"),
        lambda x, i: torch.nn.functional.nll_loss(x[:1], i),
    ],
)
def test_an_index_out_of_range_is_never_another_element(device, call):
    with pytest.raises((RuntimeError, IndexError), match=r"out of (bounds|range)"):
        call(torch.ones(4, 4, device=device), torch.tensor([4], device=device))


def test_large_temporaries_come_in_chunks(device, monkeypatch):
    monkeypatch.setattr("devicehub.decompositions.machinery.common.WORKSPACE", 50)
    torch.manual_seed(0)
    image, weight = (torch.randn(3, 4, n, n, requires_grad=True) for n in (6, 3))
    functional = torch.nn.functional
    check(device, with_gradients(functional.conv2d), image, weight, padding=1)
    check(device, with_gradients(functional.conv_transpose2d), image[:, :3], weight, stride=2)
    check(device, with_gradients(functional.max_pool2d), image, 3, 1)
    check(device, with_gradients(torch.cdist), image, image.detach().flip(0) + 1, 3)
    check(device, torch.matmul, *torch.randint(-9, 9, (2, 3, 7, 7)))
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    query, key, value = (torch.randn(2, n, 9, 8, requires_grad=True) for n in (4, 2, 2))
    mask = torch.randn(9, 9).index_fill(0, torch.tensor(1), -torch.inf)
    attend = with_gradients(lambda *args, **kwargs: flash(*args, **kwargs)[0])
    check(device, attend, query, key, value, is_causal=True)
    check(device, attend, query, key, value, attn_mask=mask, scale=0.5)
