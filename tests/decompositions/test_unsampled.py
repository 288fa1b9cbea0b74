"""Decompositions, and regions of them, that torch's operator samples do not reach."""

import copy

import pytest
import torch
from decompositions.comparing import check, with_gradients
from torch import nn, special
from torch.nn import functional

import devicehub

pytestmark = pytest.mark.devices("primitives", "npu")
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def seeded():
    torch.default_generator.manual_seed(0)


@pytest.mark.parametrize("length", [1, 64, 67, 400, 2 * 131, 64 * 65 * 2])
def test_fourier_transforms_of_any_length(device, length):
    check(device, torch.fft.fft, torch.randn(2, length, dtype=torch.complex64))
    check(device, lambda x: torch.fft.irfft(torch.fft.rfft(x), length), torch.randn(length))


def test_special_functions_over_their_range(device):
    positive = torch.logspace(-6, 1.9, 400)
    for name in ("i0", "i0e", "i1", "i1e", "erfcx", "log_ndtr", "gammaln", "digamma"):
        check(device, getattr(special, name), torch.cat([positive, -positive]))
    for name in ("modified_bessel_k", "scaled_modified_bessel_k", "bessel_j", "bessel_y"):
        for order in "01":
            check(device, getattr(special, name + order), positive)
    small = torch.logspace(-37, 0, 400)
    check(device, special.ndtri, torch.cat([small, 1 - small]))
    check(device, special.erfinv, torch.cat([small, small - 1]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_integers_at_their_limits(device, dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, limits.min + 1, 0, 1, 2, 7, limits.max], dtype=dtype)
    counts = torch.tensor([0, 1, 6, limits.bits - 1, limits.bits, 100], dtype=dtype)
    for operator in (torch.bitwise_or, torch.bitwise_xor, torch.minimum, torch.sub, torch.ge):
        check(device, operator, x[:, None], x)
    for operator in (aten.__lshift__, aten.__rshift__, torch.pow):
        check(device, operator, x[:, None], counts)
    for operator in (torch.bitwise_not, torch.neg, torch.abs, torch.min, torch.argmin):
        check(device, operator, x)
    check(device, torch.remainder, x[:, None], counts[1:])
    check(device, torch.div, x[:, None], counts[1:], rounding_mode="trunc")


def test_nan_to_num_of_complex_numbers(device):
    parts = torch.tensor([torch.nan, torch.inf, -torch.inf, 1.5])
    check(device, torch.nan_to_num, torch.complex(parts[:, None], parts), 2.0, neginf=-7.0)


def test_a_product_of_half_precision_complex_numbers(device):
    z = torch.tensor([0.5 + 1j, 0.25 - 2j, 1.5j]).chalf()
    assert z.to(device).prod().cpu().cfloat() == z.cfloat().prod()


def test_masks_as_indices(device):
    x, rows = torch.randn(3, 4, 5, requires_grad=True), torch.tensor([True, False, True])
    check(device, with_gradients(lambda x: x[x > 0]), x)
    check(device, with_gradients(lambda x: x[:, x[0] > 0]), x)
    check(device, with_gradients(lambda x, rows: x[rows, :, [4, -1]]), x, rows)
    check(device, lambda x, rows: x.mT.index_put_((rows,), x[1].T.clone(), True), x.detach(), rows)
    check(device, lambda x: x.index_put_((x[..., 0] > 0,), x[0, 0].clone()), x.detach())


def test_counting(device):
    x = torch.randint(9, (50,))
    check(device, torch.bincount, x, torch.randn(50), minlength=12)
    check(device, torch._unique, x, return_inverse=True)
    check(device, torch.isin, x, x[:20] * 2)
    check(device, torch.isin, x.float(), torch.cat([x[:20] * 2.0, torch.full((30,), torch.nan)]))


@pytest.mark.parametrize("rank", [2, 3])
def test_fractional_max_pooling(device, rank):
    pool = getattr(functional, f"fractional_max_pool{rank}d")
    x, samples = torch.randn(2, 3, *(9, 8, 7)[:rank], requires_grad=True), torch.rand(2, 3, rank)
    options = {"output_size": 4, "return_indices": True, "_random_samples": samples}
    check(device, with_gradients(pool), x, 2, **options)


def test_weight_norm(device):
    direction, length = torch.randn(4, 3, 2, requires_grad=True), torch.randn(4, 1, 1)
    check(device, with_gradients(torch._weight_norm), direction, length.requires_grad_(), 0)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_inference_path_of_transformer_layers(device, norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(3, 5, 8), torch.arange(5) > torch.tensor([[4], [2], [3]])
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)

    @torch.no_grad()
    def run(x, causal, padding):
        own = copy.deepcopy(layer).to(x)
        attended = own.self_attn(x, x, x, key_padding_mask=padding)
        return attended, own(x), own(x, causal), own(x, None, padding), own(x, causal, padding)

    with devicehub.routes() as routes:
        check(device, run, x, causal, padding)
    assert routes.decomposed["aten::_transformer_encoder_layer_fwd"] == 4
    assert routes.decomposed["aten::_native_multi_head_attention"] == 1


def test_an_encoder_takes_a_padded_batch_for_inference(device):
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    ).eval()

    @torch.no_grad()
    def run(x, padding):
        return copy.deepcopy(encoder).to(x)(x, src_key_padding_mask=padding)[~padding]

    check(device, run, torch.randn(2, 4, 8), torch.arange(4) > torch.tensor([[3], [1]]))


@pytest.mark.parametrize("tensor_rate", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True}),
        (torch.optim.AdamW, {"maximize": True}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    ],
)
def test_fused_optimizers_under_a_gradient_scaler(device, kind, options, tensor_rate):
    def train(start, gradients):
        parameter = nn.Parameter(start.clone())
        rate = torch.tensor(0.1, device=start.device) if tensor_rate else 0.1
        optimizer = kind([parameter], lr=rate, fused=True, **options)
        scaler = torch.amp.GradScaler(start.device.type, init_scale=8, growth_interval=2)
        for gradient in gradients:
            optimizer.zero_grad()
            scaler.scale((parameter * gradient).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return parameter.detach(), scaler.get_scale()

    gradients = torch.randn(6, 7)
    gradients[2, 3] = torch.inf
    check(device, train, torch.randn(7), gradients)


def test_fused_adagrad(device):
    def step(parameter, gradient, total, count):
        options = {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "eps": 1e-8, "maximize": False}
        torch._fused_adagrad_([parameter], [gradient], [total], [count], **options)
        return parameter, total

    check(device, step, *(torch.rand(5) for _ in range(3)), torch.tensor(3.0))
