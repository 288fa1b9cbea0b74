"""Normalization, rotary embedding, gated units and cross entropy, and what only looks like them."""

import math

import pytest
import torch
from fusion.checking import calls, compare, each_dtype, free, fused, several
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

pytestmark = [pytest.mark.devices("npu"), pytest.mark.usefixtures("device")]

NORM = {"npu_rms_norm", "npu_rms_norm_backward"}
ROTARY = {"npu_rotary_mul", "npu_rotary_mul_backward"}
SWIGLU = {"npu_swiglu", "npu_swiglu_backward"}
GEGLU = {"npu_geglu", "npu_geglu_grad"}
LOSS = {"_cross_entropy", "_cross_entropy_backward"}


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def scale(x, epsilon=0.25):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)


def norm(x, weight):
    wide = x.float()
    return weight * (wide * scale(wide)).to(x.dtype)


@each_dtype
def test_rms_norm_with_and_without_the_residual(dtype):
    def block(x, y, weight):
        total = x + norm(y, weight)
        return norm(total, weight), total

    args = *several(2, 2, 3, 16, dtype=dtype), free(16, dtype=dtype)
    assert fused(block, *args) == {*NORM, "npu_add_rms_norm"}


@each(
    {
        "divided": lambda x, w: x / (0.5 + (x * x).mean(dim=[2], keepdim=True)).sqrt() * w,
        "no weight": lambda x, w: x * scale(x),
        "one plus the weight": lambda x, w: x * scale(x) * (1 + w),
        "a weight for each row": lambda x, w: x * scale(x) * w[:, None],
        "torch's": lambda x, w: F.rms_norm(x, [8], w, 0.1),
        "transposed": lambda x, w: norm(x.transpose(0, 1), w),
        "its result is reused": lambda x, w: ((unit := x * scale(x)) * w, unit),
        "its result is written": lambda x, w: norm(x, w).add_(1),
        "checkpointed": lambda x, w: checkpoint(norm, x, w, use_reentrant=False),
    }
)
def test_other_forms_of_rms_norm(case):
    assert fused(case, free(2, 8, 8), free(8)) == NORM


def written_in_between(x, _):
    x = x * 2
    factor = scale(x.detach())
    return x.add_(1) * factor


def factor_without_gradient(x, _):
    with torch.no_grad():
        factor = scale(x)
    return x * factor


@each(
    {
        "another axis": lambda x, _: x * (x.pow(2).mean(1, keepdim=True) + 0.1).rsqrt(),
        "no keepdim": lambda x, _: x[0] * (x[0].pow(2).mean(-1) + 0.1).rsqrt(),
        "another exponent": lambda x, _: x * (x.pow(4).mean(-1, keepdim=True) + 0.1).rsqrt(),
        "epsilon outside": lambda x, _: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1),
        "negative epsilon": lambda x, _: x * scale(x, -0.01),
        "scaled epsilon": lambda x, _: x * x.pow(2).mean(-1, True).add(0.1, alpha=3).rsqrt(),
        "another input": lambda x, _: x.flip(0) * scale(x),
        "the factor is reused": lambda x, _: (x * (factor := scale(x)), factor),
        "float64": lambda x, _: (wide := x.double()) * scale(wide),
        "written in between": written_in_between,
        "the factor has no gradient": factor_without_gradient,
    }
)
def test_what_is_no_rms_norm(case):
    assert not fused(case, free(2, 8, 8), free(8))


def test_an_input_that_is_written_through_a_view_is_read_in_time():
    def function(x):
        factor = scale(x)
        x[0].mul_(3)
        return x * factor

    assert not fused(function, free(2, 8).detach())


@each_dtype
def test_layer_norm_with_the_residual(dtype):
    def block(x, y, weight, bias):
        return F.layer_norm(x + y, [16], weight, bias, 0.25)

    args = *several(2, 2, 3, 16, dtype=dtype), *several(2, 16, dtype=dtype)
    assert fused(block, *args) == {"npu_add_layer_norm"}


def test_a_sum_that_broadcasts_or_scales_stays_apart():
    def block(x, y, w):
        return norm(x + y[0], w), F.layer_norm(x.add(y, alpha=2), [8], w, w)

    assert fused(block, *several(2, 2, 3, 8), free(8)) == NORM


def turned(x):
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def rotary(x, cos, sin):
    return x * cos + turned(x) * sin


def interleaved(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def angles(*shape, dtype=torch.float32):
    return [x.detach() for x in several(2, *shape, dtype=dtype)]


@each_dtype
def test_rotary_embedding(dtype):
    def both(x, cos, sin):
        return rotary(x.transpose(1, 2), cos, sin), interleaved(x.transpose(1, 2), cos, sin)

    found = calls(both, free(2, 5, 3, 8, dtype=dtype), *angles(5, 8, dtype=dtype))
    assert [found[name] for name in ROTARY] == [2, 2]


def test_rotary_embedding_with_learned_angles():
    assert fused(rotary, free(2, 3, 5, 8), *several(2, 2, 1, 5, 8)) == ROTARY


@each(
    {
        "the other way": lambda x, c, s: x * c + torch.cat((x[..., 4:], -x[..., :4]), -1) * s,
        "not swapped": lambda x, c, s: x * c + torch.cat((-x[..., :4], x[..., 4:]), -1) * s,
        "uneven parts": lambda x, c, s: x * c + torch.cat((-x[..., 3:], x[..., :3]), -1) * s,
        "another input": lambda x, c, s: x * c + turned(x * 2) * s,
        "a factor for each row": lambda x, c, s: rotary(x, c[:, :1], s[:, :1]),
        "a broadcast that CANN lacks": lambda x, c, s: rotary(
            x, c.expand(3, 5, 8), s.repeat(3, 1, 1)
        ),
    }
)
def test_what_is_no_rotary_embedding(case):
    assert not fused(case, free(2, 3, 5, 8), *angles(5, 8))


@each_dtype
def test_gated_units(dtype):
    def units(x, first, second):
        left, right = x.chunk(2, -1)
        return F.silu(F.linear(x, first)) * F.linear(x, second), left * F.gelu(right)

    args = free(2, 3, 8, dtype=dtype), *several(2, 6, 8, dtype=dtype)
    assert fused(units, *args) == {*SWIGLU, *GEGLU, "_products"}


def written_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


@each(
    {
        "silu first": (lambda x: F.silu(x[..., :4]) * x[..., 4:], SWIGLU),
        "written gelu first": (lambda x: written_gelu(x[..., :4].clone()) * x[..., 4:], set()),
        "tanh first": (lambda x: F.gelu(x[..., :4], approximate="tanh") * x[..., 4:], GEGLU),
        "silu second": (lambda x: F.silu(x[..., 4:]) * x[..., :4], set()),
        "one half twice": (lambda x: F.silu(x[..., :4]) * x[..., :4], set()),
        "neighbours": (lambda x: F.silu(x[..., ::2]) * x[..., 1::2], set()),
        "another axis": (lambda x: F.silu(x.chunk(2, 0)[0]) * x.chunk(2, 0)[1], set()),
        "the gate is reused": (lambda x: ((g := F.silu(x[..., :4])) * x[..., 4:], g), set()),
    }
)
def test_gates_of_two_halves(case):
    function, expected = case
    assert fused(function, free(8, 8)) == expected


@pytest.mark.parametrize(("cubic", "is_gelu"), [(0.044715, True), (0.0447, False)])
def test_gelu_that_is_written_out(cubic, is_gelu):
    assert ("gelu" in calls(lambda x: written_gelu(x, cubic), free(4, 8))) == is_gelu


TARGET = torch.tensor([3, 0, -100, 6, 3])


@each_dtype
def test_cross_entropy(dtype):
    assert fused(F.cross_entropy, free(5, 7, dtype=dtype), TARGET) == LOSS


@each(
    {
        "sum": (lambda x, t: F.cross_entropy(x, t, reduction="sum"), LOSS),
        "none": (lambda x, t: F.cross_entropy(x, t, reduction="none"), LOSS),
        "another index": (lambda x, t: F.cross_entropy(x, t.clamp(min=0), ignore_index=3), LOSS),
        "all ignored": (lambda x, t: F.cross_entropy(x, t * 0, ignore_index=0), LOSS),
        "smoothed": (lambda x, t: F.cross_entropy(x, t, label_smoothing=0.1), set()),
        "weighted": (lambda x, t: F.cross_entropy(x, t, x[0].detach().abs()), set()),
        "probabilities": (lambda x, t: F.cross_entropy(x, x.detach().softmax(1).flip(0)), set()),
        "three dimensions": (lambda x, t: F.cross_entropy(x.T[None], t[None]), set()),
    }
)
def test_forms_of_cross_entropy(case):
    function, expected = case
    assert fused(function, free(5, 7), TARGET) == expected


def test_one_graph_serves_every_length():
    def block(x, weight, cos, sin, target):
        x = rotary(norm(x, weight), cos, sin)
        return F.cross_entropy((F.silu(x[..., :4]) * x[..., 4:]).flatten(0, 1), target)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for length, stance in (5, "default"), (11, "fail_on_recompile"):
        args = free(3, length, 8), free(8), *angles(length, 8), torch.arange(3 * length) % 4
        with torch.compiler.set_stance(stance):
            assert compare(compiled, block, *args).keys() >= NORM | ROTARY | LOSS
