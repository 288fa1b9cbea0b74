"""The kernels that do more than pass arguments on. The shared suite covers the regular ones."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from npu.kernel_checks import check, leaf, results_on

import devicehub

pytestmark = pytest.mark.devices("npu")

aten = torch.ops.aten
ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"


@pytest.fixture(autouse=True)
def seeded():
    torch.default_generator.manual_seed(0)


@pytest.mark.parametrize("mask_shape", [None, (5, 7), (2, 1, 1, 7), (1, 4, 5, 7), (2, 4, 5, 7)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_and_its_logsumexp(device, mask_shape, causal):
    mask = mask_shape and torch.randn(mask_shape)
    if mask_shape:
        mask[mask < -0.5] = -torch.inf
        mask.view(-1, 7)[0] = -torch.inf
    op = aten._scaled_dot_product_flash_attention_for_cpu
    check(
        f"{ATTENTION} {ATTENTION}_backward",
        lambda *qkv: op(*qkv[:3], is_causal=causal, attn_mask=qkv[3], scale=0.3),
        *(leaf(2, 4, 5, 8), leaf(2, 2, 7, 8), leaf(2, 2, 7, 8), mask),
    )


@pytest.mark.parametrize("masked", [False, True])
def test_attention_makes_a_logsumexp_only_for_a_gradient(device, masked):
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)

    inputs = leaf(2, 4, 5, 8), leaf(2, 2, 7, 8), leaf(2, 2, 7, 8)
    mask = torch.rand(5, 7) > 0.4 if masked else None
    check(ATTENTION, attend, *inputs, mask)
    check("devicehub::attention", attend, *(x.detach() for x in inputs), mask)
    check("devicehub::attention", torch.no_grad()(attend), *inputs, mask)
    check("devicehub::attention", torch.inference_mode()(attend), *inputs, mask)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("result", [0, 1], ids=["from the hidden state", "from the cell"])
def test_an_lstm_cell_is_one_kernel_each_way_or_else_decomposed(device, bias, dtype, result):
    def cell(x, hidden, state, *weights):
        return torch.lstm_cell(x, (hidden, state), *weights)[result]

    devicehub.use(fallback="allow" if dtype == torch.float64 else "error")
    shapes = [(2, 3), (2, 4), (2, 4), (16, 3), (16, 4), *[(16,)] * (2 * bias)]
    kernels = "aten::_thnn_fused_lstm_cell aten::_thnn_fused_lstm_cell_backward_impl"
    check(kernels * (dtype == torch.float32), cell, *(leaf(*s, dtype=dtype) for s in shapes))


def test_long_causal_attention_uses_the_compressed_mask(device):
    query, key = torch.randn(1, 1, 2049, 4), torch.randn(1, 1, 2050, 4)
    expected = F.scaled_dot_product_attention(query, key, key, is_causal=True)
    query, key = query.to(device), key.to(device)
    with devicehub.routes() as routes:
        actual = F.scaled_dot_product_attention(query, key, key, is_causal=True)
    assert routes.native["devicehub::attention"] == 1
    torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(6, 3), (4, 3, 5, 2)])
def test_batch_norm_saves_the_inverse_deviation(device, training, shape):
    check(
        "aten::native_batch_norm aten::native_batch_norm_backward",
        lambda *tensors: aten.native_batch_norm(*tensors, training, 0.1, 1e-2),
        *(leaf(*shape), leaf(3), leaf(3), torch.randn(3), torch.rand(3)),
    )


@pytest.mark.parametrize("parameters", [torch.bfloat16, torch.float32])
def test_norms_in_mixed_precision(device, parameters):
    x = leaf(2, 4, 4, dtype=torch.bfloat16)
    weight, bias = leaf(4, dtype=parameters), leaf(4, dtype=parameters)
    for name, function in {
        "layer": lambda x, w, b: aten.native_layer_norm(x, [4], w, b, 1e-5),
        "group": lambda x, w, b: aten.native_group_norm(x, w, b, 2, 4, 4, 2, 1e-5),
        "batch": lambda x, w, b: aten.native_batch_norm(x, w, b, None, None, True, 0.1, 1e-5),
    }.items():
        natives = f"aten::native_{name}_norm aten::native_{name}_norm_backward"
        check(natives, function, x, weight, bias, rtol=2**-6, atol=2**-5)


def test_rms_norm(device):
    natives = "aten::_fused_rms_norm aten::_fused_rms_norm_backward"
    check(natives, lambda x, w: F.rms_norm(x, (3, 4), w, 0.1), leaf(2, 3, 4), leaf(3, 4))
    check(natives, lambda x: F.rms_norm(x * 1e-3, (4,)), leaf(2, 3, 4))
    # CANN has none of these, and torch has the gradient only for CUDA.
    for dtype, rows in [(torch.float64, 2), (torch.complex64, 2), (torch.float32, 0)]:
        arguments = leaf(rows, 4, dtype=dtype), leaf(4, dtype=dtype)
        check("", lambda x, w: F.rms_norm(x, (4,), w), *arguments)


@pytest.mark.parametrize("shape", [(3, 7, 6), (2, 3, 7, 6)])
def test_max_pooling_gives_torchs_indices(device, shape):
    check(
        "aten::max_pool2d_with_indices aten::max_pool2d_with_indices_backward",
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        leaf(*shape),
    )


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_that_crops(device, mode):
    op = f"aten::{'reflection' if mode == 'reflect' else 'replication'}_pad2d"
    check(f"{op} {op}_backward", lambda x: F.pad(x, (3, -2, -1, 2), mode), leaf(2, 2, 4, 5))


@pytest.mark.parametrize("reduction", [0, 1, 2])
@pytest.mark.parametrize("shape", [(5,), (3, 5), (0, 5)])
def test_nll_loss_and_its_total_weight(device, reduction, shape):
    check(
        "aten::nll_loss_forward",
        lambda x, target, weight: aten.nll_loss_forward(x, target, weight, reduction, 1),
        *(leaf(*shape), torch.randint(5, shape[:-1]), torch.rand(5)),
    )


@pytest.mark.parametrize("correction", [0, 1, 1.3, -2, 9])
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_any_correction_of_the_variance(device, correction):
    for name in ("var", "std", "var_mean", "std_mean"):
        function = getattr(torch, name)
        check(
            f"aten::{name}.correction",
            lambda x, function=function: function(x, 1, correction=correction),
            torch.randn(3, 5),
        )


def test_a_dtype_that_an_operator_lacks_is_computed_in_a_wider_one(device):
    check("aten::acos", torch.acos, torch.rand(9).bfloat16())
    check("aten::neg", torch.neg, torch.tensor([0, 1, 255], dtype=torch.uint8))
    check("aten::max.dim", lambda x: x.max(0), torch.randperm(12).to(torch.int16).view(4, 3))


@pytest.mark.parametrize("order", [1.0, 3.0, torch.inf])
def test_distances_in_half_precision(device, order):
    points = [torch.randn(3, 5).half(), torch.randn(4, 5).half()]
    expected = results_on(
        "cpu", lambda a, b: torch.cdist(a.float(), b.float(), order).half(), points
    )
    actual = results_on(device, lambda a, b: torch.cdist(a, b, order), points)
    torch.testing.assert_close(actual, expected, check_device=False, rtol=2e-3, atol=2e-3)


def test_a_zero_beta_hides_nan(device):
    check(
        "aten::addmm",
        lambda *tensors: torch.addmm(*tensors, beta=0, alpha=2),
        *(torch.full((3,), torch.nan), torch.randn(2, 4), torch.randn(4, 3)),
    )


def test_sizes_that_depend_on_data(device):
    values = torch.tensor([[3.0, 0, 3], [0, 0, 1], [3, 0, 3]])
    check("aten::nonzero", torch.nonzero, values)
    check("aten::masked_select", lambda x: x.masked_select(x[0] > 0), values)
    check("aten::equal", lambda x: (x.equal(x.clone()), x.equal(x.T), x.equal(x[0])), values)
    for flags in itertools.product([False, True], repeat=2):
        check("aten::_unique2", lambda x, flags=flags: x.unique(True, *flags), values)
        check("aten::unique_dim", lambda x, flags=flags: x.unique(True, *flags, dim=0), values)
        check("aten::unique_consecutive", lambda x, f=flags: x.unique_consecutive(*f), values)


def test_one_plan_finds_different_sizes(device):
    for count in (1, 4, 0, 2):
        found = (torch.arange(4, device=device) < count).nonzero()
        assert found.tolist() == [[index] for index in range(count)]


def test_dropout_returns_a_bool_mask_that_explains_its_output(device):
    x = torch.rand(50, 61, device=device, requires_grad=True)
    masks = []
    for _ in range(3):
        output, mask = torch.native_dropout(x, 0.25, True)
        assert mask.dtype == torch.bool
        assert mask.float().mean().item() == pytest.approx(0.75, abs=0.05)
        torch.testing.assert_close(output, x * mask / 0.75)
        torch.testing.assert_close(torch.autograd.grad(output.sum(), x)[0], mask / 0.75)
        masks.append(mask)
    assert not masks[1].equal(masks[2])


def test_lists_longer_than_one_launch(device):
    lists = [[torch.rand(index % 3 + 1) + 1 for index in range(53)] for _ in range(3)]
    numbers = [index + 1.5 for index in range(53)]
    check("aten::_foreach_sqrt", torch._foreach_sqrt, lists[0])
    check("aten::_foreach_norm.Scalar", torch._foreach_norm, lists[0])
    check("aten::_foreach_add_.List", lambda a, b: torch._foreach_add_(a, b, alpha=2), *lists[:2])
    check("aten::_foreach_div.ScalarList", lambda a: torch._foreach_div(a, numbers), lists[0])
    check("aten::_foreach_addcdiv_.Scalar", lambda *t: torch._foreach_addcdiv_(*t, 0.5), *lists)
    check("aten::addcdiv_", lambda *t: torch._foreach_addcdiv_(*t, numbers), *lists)


def test_a_list_operator_does_not_round_its_number_to_float16(device):
    check(
        "", lambda x: torch._foreach_mul([x], 1e-8), torch.tensor([6e4]).half(), atol=0, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("optimizer", "options", "native"),
    [
        ("Adam", {"foreach": True}, "_foreach_addcdiv_.ScalarList"),
        ("Adam", {"fused": True, "weight_decay": 0.1, "maximize": True}, "_fused_adam_"),
        ("AdamW", {"fused": True, "amsgrad": True}, "_fused_adamw_"),
        ("SGD", {"fused": True, "momentum": 0.9, "weight_decay": 0.1}, "_fused_sgd_"),
        ("SGD", {"fused": True}, "_fused_sgd_"),
    ],
)
def test_optimizers(device, optimizer, options, native):
    def train(parameters, gradients):
        steps = getattr(torch.optim, optimizer)(parameters, lr=0.1, **options)
        for scale in (1, -2, 0.5):
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient * scale
            steps.step()

    parameters = [torch.randn(3, 4), torch.randn(()), torch.randn(5)]
    check(f"aten::{native}", train, parameters, copy.deepcopy(parameters))


def test_loss_scaling(device):
    def unscale(gradients, found, scale, tracker):
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, scale.reciprocal())
        torch._amp_update_scale_(scale, tracker, found, 2.0, 0.5, 1)

    for last in (1.0, torch.inf):
        check(
            "aten::_amp_foreach_non_finite_check_and_unscale_ aten::_amp_update_scale_",
            unscale,
            [torch.randn(3), torch.tensor([last])],
            *(torch.zeros(()), torch.tensor(8.0), torch.zeros((), dtype=torch.int32)),
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.index_put_((x[0, :2].long(),), x[:, :1].clone()), "shape mismatch"),
        (lambda x: x.half().fill_(1e9), "overflow"),
        (lambda x: x.half().masked_fill_(x > 0, -1e9), "overflow"),
        (lambda x: x.uniform_(2, 1), "from"),
        (lambda x: x.normal_(0, -1), "std"),
        (lambda x: x.to(torch.int8).random_(0, 300), "out of bounds"),
        (lambda x: F.conv1d(x[None], x[:, :2, None]), "channels"),
    ],
)
def test_invalid_calls_raise_torchs_error_at_once(device, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.zeros(3, 3, device=device))
