"""Programs for the operators that torch's samples do not reach."""

import functools
import itertools
import operator

import torch
import torch.nn.functional as F
from torch.nn.utils import rnn
from witness.program import Program, values

PROGRAMS = []


def add(name, function, *arguments, **options):
    """A function of its arguments alone."""
    PROGRAMS.append(Program(name, lambda _, *given: function(*given), arguments, **options))


def on_device(*arguments, **options):
    """Decorates a function that takes the device first."""
    return lambda function: PROGRAMS.append(
        Program(function.__name__, function, arguments, **options)
    )


X, Y, Z = (values(3, 4, seed=seed).abs() % 0.8 + 0.1 for seed in range(3))
WHOLE = torch.arange(12).view(3, 4)
IMAGE = values(2, 4, 6, 6)

for name in ("eq", "ne", "lt", "le", "gt", "ge", "fmod", "remainder", "sub", "floor_divide"):
    for method in (name, name + "_"):
        add(f"scalar.{method}", operator.methodcaller(method, 0.5), X)
for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift"):
    for method in (name, name + "_"):
        add(f"scalar.{method}", operator.methodcaller(method, 3), WHOLE)
for name in ("xlogy", "xlogy_", "clamp_max", "clamp_max_"):
    add(f"scalar.{name}", operator.methodcaller(name, 0.5), X)
for name in ("div", "div_"):
    add(f"scalar.{name}", operator.methodcaller(name, 0.3, rounding_mode="floor"), X)
add("scalar.first", lambda x: (torch.xlogy(2, x), torch.remainder(2, x), 2 << x.int()), X)
add("scalar.shift", lambda x: (x << 2, x >> 1), WHOLE)
add("scalar.isin", lambda x: (torch.isin(x, 3), torch.isin(3, x)), WHOLE)
for function in (F.relu, F.hardswish, F.hardtanh, F.selu):
    add(f"in_place.{function.__name__}", lambda x, f=function: f(x, inplace=True), IMAGE)

add("add_relu", lambda x, y: (torch._add_relu(x, -y), torch._add_relu_(x, -y)), X, Y)
add("aminmax", lambda x: (torch._aminmax(x), torch._aminmax(x, 1)), X)
add("affine_grid", lambda theta: F.affine_grid(theta, (2, 1, 3, 4), False), values(2, 2, 3))
add("fill_diagonal_", lambda x: x.fill_diagonal_(7), X)
add("one_hot", lambda x: F.one_hot(x, 13), WHOLE)
add("gelu", F.gelu, IMAGE * 2, backward=True)
add("gelu.tanh", lambda x: F.gelu(x, approximate="tanh"), IMAGE * 2, backward=True)
for size in (1, 3):
    add(f"max_pool.{size}", lambda x, size=size: F.max_pool2d(x, size, 2), IMAGE, backward=True)
add("max_pool3d", lambda x: F.max_pool3d(x[None], 2), IMAGE, backward=True)
add(
    "quantize",
    lambda x, *scaling: torch.quantize_per_channel(x, *scaling, 1, torch.qint8).int_repr(),
    X.detach(),
    Y[0].detach() / 99,
    WHOLE[0],
)
add("repeat_interleave", lambda x, n: x.repeat_interleave(n), X[0], WHOLE[0])
add("repeat_interleave.indices", torch.repeat_interleave, WHOLE[0])
add("embedding.max_norm", lambda w, i: F.embedding(i, w, max_norm=0.5), X, WHOLE % 3)
add("inverse", torch.inverse, values(4, 4) + 3 * torch.eye(4))
add("slogdet", torch.slogdet, values(4, 4))
add("cdist", lambda x, y: torch.cdist(x, y, 3), values(3, 4), values(5, 4), backward=True)
add("conv_tbc", torch.conv_tbc, values(5, 2, 3), values(2, 3, 4), values(4), backward=True)
add("bicubic", lambda x: F.interpolate(x, 4, mode="bicubic", antialias=True), IMAGE, backward=True)
add("lerp.scalar", lambda x, y: (x.lerp(y, 0.3), x.lerp_(y, 0.6)), X, Y)
add("fill_.tensor", lambda x, y: x.fill_(y[0, 0]), X, Y)
add("repeat_interleave.flat", lambda x: x.repeat_interleave(2), X)
add("repeat_interleave.rows", lambda x, n: x.repeat_interleave(n, 1), X, WHOLE[0])
add("logits_loss", F.binary_cross_entropy_with_logits, X, Y.detach(), Z.detach(), backward=True)
add("nearest_exact", lambda x: F.interpolate(x[0], 9, mode="nearest-exact"), IMAGE, backward=True)
for mode in ("reflect", "replicate"):
    add(f"pad3d.{mode}", F.pad, IMAGE[None], (1, 2, 0, 1, 2, 1), mode, backward=True)
add("cumsum.bool", lambda x: (x > 0.5).cumsum(1), X)
add("isfinite.integers", torch.isfinite, WHOLE.short())


@on_device()
def ranges(device):
    return torch.range(1, 7, 1.5, device=device), torch.randperm(9, device=device).sort().values


@on_device()
def distributions(device):
    """Rounded moments of many draws: the same on any device, unless the distribution is wrong."""
    draws = [
        torch.empty(200_000, device=device).uniform_(-1, 3),
        torch.empty(200_000, device=device).normal_(2, 3),
        torch.normal(torch.ones(200_000, device=device), 2),
        torch.empty(200_000, device=device).exponential_(2),
        torch.empty(200_000, device=device).bernoulli_(0.2),
        torch.empty(200_000, device=device).random_(2, 4),
        F.dropout(torch.ones(200_000, device=device), 0.2),
    ]
    return [torch.stack([draw.mean(), draw.std()]).round(decimals=1) for draw in draws]


@on_device(values(1000))
def dropout_gradient_has_the_same_mask(device, x):
    y = F.dropout(x.requires_grad_(), 0.4)
    return torch.autograd.grad(y.sum(), x)[0] * x - y


# Lists of tensors.
LISTS = [[tensor.detach(), tensor.detach()[0] / 2] for tensor in (X, Y, Z)]
UNARY = (
    "abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac log log10 log1p log2 neg norm "
    "reciprocal round sigmoid sign sin sinh sqrt tan tanh trunc zero_"
)
for name in UNARY.split():
    add(
        f"foreach.{name}", lambda x, n=name: (getattr(torch, f"_foreach_{n}")(x) or (), x), LISTS[0]
    )
OTHERS = {"list": LISTS[1], "scalar": 0.5, "scalars": [0.4, 0.6]}
for name, kind in itertools.product(
    ("add", "sub", "mul", "div", "pow", "maximum", "minimum"), OTHERS
):
    add(f"foreach.{name}.{kind}", getattr(torch, f"_foreach_{name}"), LISTS[0], OTHERS[kind])
for name, kind in itertools.product(("addcmul", "addcdiv"), ("scalar", "scalars")):
    add(f"foreach.{name}.{kind}", getattr(torch, f"_foreach_{name}"), *LISTS, OTHERS[kind])
for kind, weight in (("list", LISTS[2]), ("scalar", 0.3)):
    add(f"foreach.lerp.{kind}", torch._foreach_lerp, *LISTS[:2], weight)
add("foreach.pow.base", torch._foreach_pow, 2.0, LISTS[0])
add("foreach.copy_", lambda x, y: (torch._foreach_copy_(x, y), x)[1], *LISTS[:2])


def optimise(kind, options, weight, gradient):
    optimiser = kind([weight], lr=0.1, weight_decay=0.1, **options)
    for step in range(3):
        weight.grad = gradient * (1.5 - step)
        optimiser.step()
    return weight


for kind, options in [
    (torch.optim.AdamW, {"fused": True}),
    (torch.optim.AdamW, {"fused": True, "amsgrad": True, "maximize": True}),
    (torch.optim.Adam, {"foreach": True}),
    (torch.optim.SGD, {"fused": True, "momentum": 0.9, "nesterov": True}),
]:
    add(f"optim.{kind.__name__}.{'.'.join(options)}", optimise, kind, options, X, Y)


@on_device([X, Y / 0], torch.zeros(1), torch.tensor([4.0]), torch.ones(1, dtype=torch.int32))
def loss_scaling(device, gradients, found, scale, tracker):
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, 1 / scale)
    torch._amp_update_scale_(scale, tracker, found, 2, 0.5, 3)
    return gradients[0], found, scale, tracker


def lstm(bidirectional, x, hidden, cell, *weights):
    return torch.lstm(x, (hidden, cell), weights, True, 1, 0.0, True, bidirectional, True)


LSTM = [values(2, 5, 3), values(1, 2, 4), values(1, 2, 4, seed=1), values(16, 3), values(16, 4)]
add("lstm", lstm, False, *LSTM, values(16), values(16, seed=1), backward=True)


@on_device(*LSTM, values(16), values(16, seed=1), backward=True)
def lstm_cell(device, x, hidden, cell, of_input, of_hidden, *biases):
    if device == "cpu":
        return torch.lstm_cell(x[:, 0], (hidden[0], cell[0]), of_input, of_hidden, *biases)
    sums = F.linear(x[:, 0], of_input), F.linear(hidden[0], of_hidden)
    return torch.ops.aten._thnn_fused_lstm_cell(*sums, cell[0], *biases)[:2]


def recurrent(layer, packed, x, *parameters):
    """Short sequences come last in the batch, and have their results padded with zeros."""
    names = [name for name, _ in layer.named_parameters()]
    given = rnn.pack_padded_sequence(x, [5, 3, 2]) if packed else x
    out, state = torch.func.functional_call(
        layer, dict(zip(names, parameters, strict=True)), (given,)
    )
    if packed and layer.bidirectional:  # torch_npu loses the gradient of the reverse run's state
        state = [each.detach() for each in state]
    return rnn.pad_packed_sequence(out)[0] if packed else out, state


DEEP = {"num_layers": 2, "bidirectional": True}
for name, layer, packed in [
    ("LSTM.deep", torch.nn.LSTM(2, 4, batch_first=True, **DEEP), False),
    ("LSTM.unbiased", torch.nn.LSTM(2, 4, bias=False), False),
    # torch_npu calls aclnnLSTM only with four parameters, which these two also have.
    ("LSTM.unbiased.layers", torch.nn.LSTM(2, 4, 2, bias=False), False),
    ("LSTM.unbiased.both_ways", torch.nn.LSTM(2, 4, bias=False, bidirectional=True), False),
    ("LSTM.eval", torch.nn.LSTM(2, 4).eval(), False),
    ("LSTM.packed", torch.nn.LSTM(2, 4), True),
    ("LSTM.packed.eval", torch.nn.LSTM(2, 4).eval(), True),
    ("LSTM.packed.layers", torch.nn.LSTM(2, 4, 2), True),
    ("LSTM.packed.deep", torch.nn.LSTM(2, 4, **DEEP), True),
    ("GRU.deep", torch.nn.GRU(2, 4, batch_first=True, **DEEP), False),
    ("GRU.unbiased", torch.nn.GRU(2, 4, bias=False), False),
    ("RNN.deep", torch.nn.RNN(2, 4, **DEEP), False),
]:
    weights = [values(*each.shape, seed=seed) / 2 for seed, each in enumerate(layer.parameters())]
    add(
        name,
        functools.partial(recurrent, layer, packed),
        values(5, 3, 2),
        *weights,
        backward=layer.training,
    )
GRU = values(2, 3), values(2, 4), values(12, 3), values(12, 4), values(12), values(12, seed=1)
add("gru_cell", torch.gru_cell, *GRU, backward=True)


def spectrum(x, window):
    return torch.view_as_real(torch.stft(x, 8, 3, 6, window, normalized=True, return_complex=True))


add("spectrum", spectrum, values(2, 20), values(6).detach(), backward=True)


def batch_norm_in_steps(x, weight, bias, gradient):
    """The steps of SyncBatchNorm over two halves of a batch, against one batch norm."""
    mean, variance = torch.zeros_like(weight), torch.ones_like(weight)
    if x.is_cpu:
        leaves = [leaf.detach().requires_grad_() for leaf in (x, weight, bias)]
        y = F.batch_norm(leaves[0], mean, variance, *leaves[1:], True)
        return y.detach(), mean, variance, *torch.autograd.grad(y, leaves, gradient)
    halves = zip(*(torch.batch_norm_stats(half, 1e-5) for half in x.chunk(2)), strict=True)
    counts = x.new_full((2,), x[:, 0].numel() / 2)
    saved = torch.batch_norm_gather_stats_with_counts(
        x, *map(torch.stack, halves), mean, variance, 0.1, 1e-5, counts
    )
    *sums, of_weight, of_bias = torch.batch_norm_backward_reduce(
        gradient, x, *saved, weight, True, True, True
    )
    of_x = torch.batch_norm_backward_elemt(gradient, x, *saved, weight, *sums, counts.int())
    y = torch.batch_norm_elemt(x, weight, bias, *saved, 1e-5)
    return y, mean, variance, of_x, of_weight, of_bias


STEPS = IMAGE, values(4), values(4, seed=1), values(2, 4, 6, 6, seed=1)
add("synchronised_batch_norm", batch_norm_in_steps, *STEPS)
