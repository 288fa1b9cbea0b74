import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.testing import assert_close

import devicehub

#: Each gets a float16 and a float32 matrix.
CALLS = {
    "mm": lambda half, full: full @ full,
    "linear": lambda half, full: F.linear(half, full, full.sum(0)),
    "conv1d": lambda half, full: F.conv1d(full, full.unsqueeze(-1)),
    "einsum": lambda half, full: torch.einsum("ij,jk", half, full),
    "multi_dot": lambda half, full: torch.linalg.multi_dot([half, full, full]),
    "double": lambda half, full: full.double() @ full.double(),
    "integers": lambda half, full: half.long().sum(),
    "exp": lambda half, full: half.exp(),
    "pow": lambda half, full: half**2,
    "layer_norm": lambda half, full: F.layer_norm(half, [4]),
    "mse_loss": lambda half, full: F.mse_loss(half, half),
    "softmax": lambda half, full: half.softmax(0),
    "softmax_with_dtype": lambda half, full: half.softmax(0, dtype=torch.float16),
    "sum": lambda half, full: half.sum(),
    "cumsum": lambda half, full: half.cumsum(0),
    "norm": lambda half, full: torch.ops.aten.norm.Scalar(half, 2),
    "addcmul": lambda half, full: half.addcmul(half, full),
    "atan2": lambda half, full: half.atan2(half),
    "dot": lambda half, full: half.sum(0, dtype=half.dtype).dot(full.sum(0)),
    "relu": lambda half, full: half.relu(),
    "in_place": lambda half, full: full.clone().addmm_(full, full),
}


def dtypes_under_autocast(device_type):
    """torch.autocast would switch itself off for CUDA, which is not here."""
    half, full = (torch.ones(4, 4, dtype=t, device=device_type) for t in (torch.half, torch.float))
    torch.set_autocast_enabled(device_type, True)
    try:
        return {name: call(half, full).dtype for name, call in CALLS.items()}
    finally:
        torch.set_autocast_enabled(device_type, False)


def test_results_have_the_dtypes_that_cuda_gives(device):
    devicehub.use(device.type, fallback="allow")
    with FakeTensorMode():
        expected = dtypes_under_autocast("cuda")
    assert (expected["mm"], expected["exp"]) == (torch.float16, torch.float32)
    assert dtypes_under_autocast(device.type) == expected


def test_the_same_operators_have_rules_as_on_cuda(device):
    def with_rules(key):
        names = (name for name in torch._C._dispatch_get_all_op_names() if name[:6] == "aten::")
        return {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)}

    expected = {name for name in with_rules("AutocastCUDA") if "cudnn" not in name}
    assert sorted(with_rules("AutocastPrivateUse1") ^ expected) == []


def test_binary_cross_entropy_is_refused(device):
    half = torch.full([2], 0.5, device=device)
    with torch.autocast(device.type), pytest.raises(RuntimeError, match="with_logits"):
        F.binary_cross_entropy(half, half)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gradients_reach_the_float32_weights(device, dtype):
    module = torch.get_device_module(device)
    layer = torch.nn.Linear(4, 2).to(device)
    with module.amp.autocast(dtype=dtype):
        assert module.is_autocast_enabled() and module.get_autocast_dtype() == dtype
        out = layer(torch.ones(3, 4, device=device)) + layer(torch.ones(3, 4, device=device))
        assert torch.ones(2, 2).mm(torch.ones(2, 2)).dtype == torch.float32
    out.sum().backward()
    assert out.dtype == dtype and not module.is_autocast_enabled()
    assert_close(layer.weight.grad.cpu(), torch.full((2, 4), 6.0))


def test_custom_functions_choose_their_precision(device):
    amp, seen = torch.get_device_module(device).amp, []

    class Square(torch.autograd.Function):
        @staticmethod
        @amp.custom_fwd(cast_inputs=torch.float32)
        def forward(context, x):
            return x @ x

        @staticmethod
        @amp.custom_bwd
        def backward(context, gradient):
            seen.append((gradient @ gradient).dtype)
            return gradient

    with amp.autocast():
        out = Square.apply(torch.ones(2, 2, dtype=torch.half, device=device, requires_grad=True))
        out.sum().backward()
    assert [out.dtype, *seen] == [torch.float32] * 2


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_grad_scaler_skips_grows_and_backs_off_as_on_the_cpu(device, options):
    def train(place, scaler):
        weight = torch.ones(3, device=place, requires_grad=True)
        optimizer, history = torch.optim.AdamW([weight], lr=0.1, **options), []
        for factor in (1, float("inf"), 2, 3, float("nan"), 1):
            optimizer.zero_grad()
            scaler.scale((weight.square() * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            history.append((weight.detach().cpu().clone(), scaler.get_scale()))
        return history

    history = train(device, torch.get_device_module(device).amp.GradScaler(8, growth_interval=2))
    assert [scale for _, scale in history] == [8, 4, 4, 8, 4, 4]
    assert_close(history, train("cpu", torch.amp.GradScaler("cpu", 8, growth_interval=2)))
