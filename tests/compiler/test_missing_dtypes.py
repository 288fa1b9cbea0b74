"""Devices with no int64, float64 or bfloat16, which fail if a kernel or a graph is shown one."""

import pytest
import torch
import torch.nn.functional as F
from on_device import gradients, moved
from torch.testing import assert_close

import devicehub

pytestmark = pytest.mark.devices("narrowed", "narrowed_buffers")


def test_bfloat16_is_not_supported_and_autocast_does_without(device):
    x = torch.ones(2, 2, device=device)
    assert not torch.get_device_module(device).is_bf16_supported()
    with (
        pytest.warns(UserWarning, match="not supported"),
        torch.autocast(device.type, torch.bfloat16),
    ):
        assert (x @ x).dtype == torch.float32
    with torch.autocast(device.type):
        assert (x @ x).dtype == torch.float16


WITH_INDICES = {
    "embedding": lambda x, i: F.embedding(i, x, padding_idx=2),
    "tril": lambda x, i: x.tril(-1),
    "nll_loss": lambda x, i: F.nll_loss(x, i.where(i > 0, -100)),
    "cross_entropy": lambda x, i: F.cross_entropy(x, i, label_smoothing=0.1),
    "argmax": lambda x, i: (x.argmax(), x.argmin(1), *x.max(0)),
    "sorting": lambda x, i: (*x.sort(), *x.topk(2), i.sort().values),
    "indexing": lambda x, i: (x[i], x[i - 4, i], x[:, i[:2]], i[i], x.index_select(1, i)),
    "index_put": lambda x, i: x.index_put((i, i), x[0, :4], accumulate=True),
    "masks": lambda x, i: (x[x > 0], (x > 0).sum(1), (x > 0).nonzero()),
    "positions": lambda x, i: ((i > 0).long().cumsum(0) - 1, torch.arange(5, device=x.device)[i]),
    "arithmetic": lambda x, i: (i * -3 // 2, i % 3, -i, i / 2, i == 3, torch.cat([i, i]).int()),
    "one_hot": lambda x, i: F.one_hot(i, 5),
    "max_pool": lambda x, i: F.max_pool2d(x[None], 2),
    "attention": lambda x, i: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
}


def results(function, *inputs):
    outputs = function(*inputs)
    return moved((outputs, gradients(outputs, inputs)), "cpu", backward=False)


@pytest.mark.parametrize("name", WITH_INDICES)
def test_indices_need_no_fallback(device, name):
    inputs = torch.randn(4, 5, requires_grad=True), torch.tensor([3, 0, 2, 3])
    function = WITH_INDICES[name]
    assert_close(results(function, *moved(inputs, device)), results(function, *inputs))


def test_a_compiled_function_leaves_only_its_indices_to_kernels(device, graphed):
    def function(x, i):
        return F.cross_entropy(F.embedding(i, x).tanh() @ x.T, i)

    inputs = torch.randn(4, 5, requires_grad=True), torch.tensor([3, 0, 2, 3])
    with devicehub.routes() as routes:
        actual = results(torch.compile(function), *moved(inputs, device))
    assert_close(actual, results(function, *inputs))
    assert routes.native["devicehub::compiled"] and "aten::bmm" not in routes.native


EDGES = [0, -1, 46341, 2**30, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**32 + 1, -(2**63)]
WIDE = [
    *["a + b", "a - b", "a * b", "a // (b | 1)", "a % 7", "a << 3", "a >> 2", "a & b", "a ^ b"],
    *["-a", "a.abs()", "a ** 2", "a == b", "a < b", "a.maximum(b)", "a.sum()", "a.cumsum(0)"],
    *["a.prod()", "a.sort().values", "a.argmax()", "a.float()", "a.bool()", "a.int()", "~a"],
    *["a.float().clamp(-1e18, 1e18).long()", "a.flip(0)", "a.where(b > 0, b)", "a @ b"],
    *["a.add(b, alpha=2**20)", "a.clone().mul_(b)", "a.int().sum()", "a.clamp(max=2**33)"],
    *["a + 2**32", "a == 2**32", "a.new_full((2,), 2**40)", "a.int() + b", "a.half() * b"],
    "torch.arange(2**31 - 2, 2**31 + 2, device=a.device)",
    "a.scatter_add(0, torch.zeros_like(a), b)",
]


@pytest.mark.parametrize("source", WIDE)
def test_a_value_that_does_not_fit_is_never_wrong(device, source):
    devicehub.use(fallback="allow")
    function = eval(f"lambda a, b: {source}")
    for edge in EDGES:
        inputs = torch.tensor([edge, 1, edge]), torch.tensor([edge, 3, -2])
        actual = function(*moved(inputs, device)).cpu()
        assert_close(actual, function(*inputs), rtol=0, atol=0, equal_nan=True, msg=f"at {edge}")


def test_a_large_index_is_not_taken_for_its_low_bits(device):
    devicehub.use(fallback="allow")
    with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
        F.embedding(*moved((torch.tensor([2**32 + 1]), torch.ones(3, 2)), device))


@pytest.mark.parametrize(
    ("value", "reason"),
    [(2**40, "lacks int64, and int32 may be too small"), (0.5, "the device lacks float64")],
)
def test_the_fallback_says_what_the_device_lacks(device, value, reason):
    x = torch.tensor([value], dtype=torch.float64 if value < 1 else None).to(device)
    with pytest.raises(RuntimeError, match=reason):
        x + x


def test_a_compiled_function_checks_the_values_of_every_call(device, graphed):
    devicehub.use(fallback="allow")
    square = torch.compile(lambda x: x * x)
    for value in (2, 3, 4, 5, 2**20, 6):
        assert square(torch.tensor([value], device=device)).item() == value**2


def test_numbers_that_change_need_no_wide_dtype(device, graphed):
    def function(x, step, rate, scale):
        return (x + step).sin() * rate / scale

    compiled, x = torch.compile(function, dynamic=True), torch.randn(9)
    for step in (2, 3):
        numbers = step, 0.1 * step, torch.tensor(step + 0.5, dtype=torch.float64)
        assert_close(compiled(x.to(device), *numbers).cpu(), function(x, *numbers))


def test_the_fallback_names_the_kernel_that_declined_inside_a_decomposition(device):
    x = torch.ones(2, dtype=torch.float64).to(device)
    with pytest.raises(RuntimeError, match=r"needs aten::\S+ \(its kernel declined: .* float64\)"):
        x.relu()


def test_windows_that_overlap_and_a_loop_over_rows_need_no_wide_positions(device):
    def function(x):
        for row in range(len(x)):
            x[row].add_(row)
        return x.unfold(1, 3, 2) * 2

    x = torch.randn(9, 7)
    assert_close(function(x.to(device)).cpu(), function(x))
