"""Faults that no single element shows: a bias, a wrong epsilon, and the law of random draws."""

import pytest
import torch
import torch.nn.functional as F
from parity.planting import Planted, aten, run_script

from devicehub.parity import watch
from devicehub.verdict.draws import Draws


def in_float64(change):
    def kernel(op, *args, **kwargs):
        wide = [each.double() if torch.is_tensor(each) else each for each in args]
        return change(op(*wide, **kwargs), args[0].dtype)

    return kernel


def truncated(exact, dtype):
    nearest = exact.to(dtype)
    return nearest.where(nearest.abs() <= exact.abs(), nearest.nextafter(torch.zeros_like(nearest)))


def first_scaled(op, *args):
    result, *rest = op(*args)
    return result * 1.2, *rest


SCALED = in_float64(lambda exact, dtype: (exact * 1.001).to(dtype))
#: The operator, its wrong kernel, the dtype, and a program of x.
BIASES = {
    "scale": (aten.mm.default, SCALED, torch.bfloat16, lambda x: x @ x),
    "convolution": (
        aten.convolution.default,
        SCALED,
        torch.bfloat16,
        lambda x: F.conv1d(x[None], x[:8, :, None]),
    ),
    "scalar": (aten.dot.default, SCALED, torch.bfloat16, lambda x: [r.dot(r) for r in x]),
    "truncation": (aten.mm.default, in_float64(truncated), torch.float16, lambda x: x @ x),
    "last place": (aten.exp.default, in_float64(truncated), torch.float32, torch.exp),
    "approximation": (
        aten.gelu.default,
        lambda op, x: op(x, approximate="tanh"),
        torch.bfloat16,
        lambda x: F.gelu(2 * x),
    ),
    "steep": (
        aten.exp.default,
        lambda op, x: op(x) * 1.1,
        torch.bfloat16,
        lambda x: (x / 2 + 8).exp(),
    ),
    "temperature": (
        aten._softmax.default,
        lambda op, x, *rest: op(x / 1.2, *rest),
        torch.bfloat16,
        lambda x: (x - 100).softmax(1),
    ),
    "large mean": (
        aten.native_layer_norm.default,
        first_scaled,
        torch.bfloat16,
        lambda x: F.layer_norm(x + 50, [64]),
    ),
    "epsilon": (
        aten.native_layer_norm.default,
        lambda op, *args: op(*args[:-1], 1e-6),
        torch.bfloat16,
        lambda x: F.layer_norm(8 * x, [64]),
    ),
}


@pytest.mark.parametrize("name", BIASES)
def test_an_error_within_the_allowance_is_found(name):
    op, kernel, dtype, program = BIASES[name]
    torch.manual_seed(0)
    with Planted(op, kernel), watch("cpu") as report:
        program(torch.randn(64, 64).to(dtype))
    (found,) = report.divergences
    assert found.op == op.name()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_repeated_values_repeat_their_rounding_and_are_no_bias(dtype):
    def twice_rounded(op, x):
        return x * x.sigmoid()

    with Planted(aten.silu.default, twice_rounded), watch("cpu") as report:
        for value in torch.linspace(-3, 3, 25):
            F.silu(torch.full((5000,), value, dtype=dtype))
    assert report.ok and any(point.error for point in report.points), str(report)


def test_the_script_of_a_bias_fails_only_with_it(monkeypatch):
    with Planted(aten.mm.default, SCALED), watch("cpu") as report:
        torch.randn(64, 64).bfloat16() @ torch.randn(64, 64).bfloat16()
    found = report.first_divergence
    assert found.kind == "bias" and "too large in magnitude, by 0.00" in found.message
    run_script(found.script, monkeypatch)
    with pytest.raises(AssertionError, match="mean error"):
        run_script(found.script, monkeypatch, Planted(aten.mm.default, SCALED))


STREAM = torch.rand(1 << 21, generator=torch.Generator().manual_seed(0))
#: From a call's number and size, what it draws; and what the fault is called.
GENERATORS = {
    "rate": (lambda call, n: STREAM[call * n :][:n] ** 1.02, "mean of its draws is too low"),
    "scale": (
        lambda call, n: STREAM[call * n :][:n] * 0.99 + 0.005,
        "scale of its draws is too low",
    ),
    "period": (lambda call, n: STREAM[call * n :][:1024].repeat(n // 1024), "with themselves"),
    "overlap": (lambda call, n: STREAM[call * n // 4 :][:n], "an earlier call, at a shift of 1024"),
    "wrapping": (lambda call, n: STREAM[call % 40 * n :][:n], "same values as an earlier call"),
    "sound": (lambda call, n: STREAM[call * n :][:n], None),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_draws_are_judged_over_a_whole_run(name):
    draw, fault = GENERATORS[name]
    draws = Draws()
    faults = (
        draws.add("aten::rand", {}, [draw(call, 4096)], (b"%d" % call, b"%d" % (call + 1)))
        for call in range(500)
    )
    found = next(filter(None, faults), None)
    assert found is None if fault is None else fault in found


@pytest.mark.parametrize("start", [300, 1000, 69_000])
def test_a_short_call_that_repeats_a_part_of_a_long_one_is_found(start):
    draws = Draws()
    assert draws.add("aten::rand", {}, [STREAM[:70_001]], (b"0", b"1")) is None
    fault = draws.add("aten::rand", {}, [STREAM[start:][:700]], (b"1", b"2"))
    assert fault.endswith(f"at a shift of {start}")


def test_a_dropout_rate_that_is_a_little_off_is_found_in_a_run():
    def keeps_too_much(op, x, p, train):
        _, kept = op(x, p * 0.95, train)
        return x * kept / (1 - p), kept

    for planted, ok in ((lambda op, *args: op(*args), True), (keeps_too_much, False)):
        with Planted(aten.native_dropout.default, planted), watch("cpu") as report:
            for _ in range(100):
                torch.native_dropout(torch.ones(8192), 0.1, True)
        assert report.ok == ok
    assert "rate of its draws is too low" in report.first_divergence.message


def test_draws_that_ignore_the_generator_or_have_light_tails_are_found_in_one_call():
    own = torch.Generator().manual_seed(0)

    def private_state(op, x, *args):
        return op(x, *args, generator=own)

    def twelve_uniforms(op, x, *args):
        return x.copy_(torch.rand(12, *x.shape).sum(0) - 6)

    for kernel, fault in ((private_state, "restored"), (twelve_uniforms, "tails")):
        with Planted(aten.normal_.default, kernel), watch("cpu") as report:
            torch.empty(1 << 14).normal_()
        assert fault in report.first_divergence.message
