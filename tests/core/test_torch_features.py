"""Parts of torch that know their devices by name."""

import copy

import pytest
import torch
from processes import run_code
from torch.testing import assert_close


def test_data_parallel_trains_on_two_cards(device):
    model, x = torch.nn.Linear(4, 3).to(device), torch.randn(6, 4)
    twin = copy.deepcopy(model)
    seen = []
    model.register_forward_hook(lambda module, args, result: seen.append(result.device.index))
    for given in (x, x.to(device)):
        result, expected = torch.nn.DataParallel(model)(given), twin(x.to(device))
        assert_close(result, expected)
        result.square().sum().backward(), expected.square().sum().backward()
    assert sorted(seen) == [0, 0, 1, 1]
    assert_close(model.weight.grad, twin.weight.grad)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("autocast", [False, True])
def test_flex_attention(device, autocast):
    from torch.nn.attention.flex_attention import flex_attention

    inputs = torch.randn(3, 1, 2, 8, 16, requires_grad=True)
    bias = (torch.arange(8)[:, None] - torch.arange(8)) / 4
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, bias)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        result = flex_attention(*inputs.to(device), lambda score, b, h, q, k: score + (q - k) / 4)
    assert result.dtype == (torch.bfloat16 if autocast else torch.float32)
    results = (result.float().cpu(), expected)
    both = [(each, *torch.autograd.grad(each.square().sum(), inputs)) for each in results]
    assert_close(*both, **({"atol": 0.1, "rtol": 0.05} if autocast else {}))


def test_a_condition_under_autocast(device):
    x = torch.ones(2, device=device)
    with torch.autocast(device.type):
        assert torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,)).tolist() == [2, 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda d: torch.empty(4, dtype=torch.int8, device=d),
        lambda d: torch.empty_strided((2, 3), (1, 2), device=d),
        lambda d: torch.empty(2, dtype=torch.complex64, device=d),
        lambda d: torch.empty(2, dtype=torch.uint64, device=d),
        lambda d: torch.empty(2, dtype=torch.float8_e4m3fn, device=d).view(torch.uint8),
        lambda d: torch.ones(2).to(d).resize_(5),
    ],
)
@pytest.mark.devices("cpu_ref", "npu", "opaque")
def test_deterministic_mode_fills_new_memory(device, make):
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(make(device).cpu(), make("cpu"), equal_nan=True)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_with_only_one_of_cudas_kernels_enabled(device, backend):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    attend, x = torch.nn.functional.scaled_dot_product_attention, torch.randn(3, 1, 2, 4, 8)
    expected = attend(*x)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        assert_close(attend(*x.to(device)).cpu(), expected)
        assert not attend(*x.to(device), dropout_p=1.0).any()


def test_a_seed_from_before_activation_holds():
    code = """
        import devicehub, torch

        torch.manual_seed(7)
        first = torch.rand(3, device=devicehub.use("npu"))
        torch.manual_seed(7)
        assert first.equal(torch.rand_like(first))
    """
    run_code(code)


def test_saved_tensors_are_pinned_on_request(device):
    x = torch.arange(3.0).to(device).requires_grad_()
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        y = x.sin()
    assert y.grad_fn._raw_saved_self.data[1].is_pinned()
    y.sum().backward()
    torch.testing.assert_close(x.grad.cpu(), torch.arange(3.0).cos())


def test_opcheck_finds_a_gradient_that_is_registered_below_autograd(device):
    x = torch.ones(2, device=device, requires_grad=True)
    torch.library.opcheck(torch.ops.aten.sin.default, (x,), test_utils="test_autograd_registration")
    torch.library.define("tests::misplaced", "(Tensor x) -> Tensor")
    torch.library.impl("tests::misplaced", "default", torch.sin)
    with pytest.raises(Exception, match="does not have an autograd kernel"):
        torch.library.opcheck(
            torch.ops.tests.misplaced, (x,), test_utils="test_autograd_registration"
        )
