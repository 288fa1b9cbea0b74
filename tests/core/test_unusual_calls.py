"""Overloads and arguments that none of torch's samples has."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import devicehub


def as_on_cpu(device, program, **tolerance):
    actual, expected = ((torch.manual_seed(0), program(where))[1] for where in (device, "cpu"))
    assert_close(actual, expected, check_device=False, equal_nan=True, **tolerance)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("known", [[5, 1], [2], []])
def test_isin_of_a_number(device, known, invert):
    as_on_cpu(device, lambda d: torch.isin(5, torch.tensor(known, device=d), invert=invert))


@pytest.mark.parametrize(
    "fill",
    [
        lambda out: torch.arange(4, out=out),
        lambda out: torch.linspace(0, 1, 4, out=out),
        lambda out: torch.logspace(0, 1, 4, out=out),
    ],
)
def test_a_range_fills_a_view_of_another_shape(device, fill):
    def program(d):
        x = torch.full((2, 3), -1.0, device=d)
        return fill(x[:, 1:]), x

    as_on_cpu(device, program)


@pytest.mark.parametrize(
    "update",
    [
        lambda x: torch._foreach_add_([x, x, x], 1.0),
        lambda x: torch._foreach_mul_([x[0], x[1]], [x[1], x[0]]),
        lambda x: torch._foreach_add_([x[1], x[2]], [x[0], x[1]], alpha=2),
        lambda x: torch._foreach_neg_([x[:2], x[1:]]),
        lambda x: torch._foreach_mul_([x[0], x[1]], x[2, 0]),
    ],
)
def test_items_of_a_list_see_what_earlier_ones_wrote(device, update):
    def program(d):
        x = torch.arange(2.0, 14, device=d).view(3, 4)
        update(x)
        return x

    as_on_cpu(device, program)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_attention_keeps_a_float32_mask_whole(device, dtype):
    padded = torch.zeros(256, 256).index_fill_(0, torch.arange(2), torch.finfo(torch.float32).min)
    later = torch.ones(256, 256, dtype=torch.bool).triu(1)
    slope = (
        (torch.arange(256.0) * 17.3)
        .expand(256, 256)
        .remainder(3)
        .add(5000)
        .masked_fill(later, -torch.inf)
    )

    def program(d):
        inputs = torch.randn(3, 1, 2, 256, 16).to(d, dtype).requires_grad_()
        result = F.scaled_dot_product_attention(*inputs, slope.to(d))
        with torch.no_grad():
            unattended = F.scaled_dot_product_attention(*inputs, padded.to(d))
        return result, unattended, torch.autograd.grad(result.square().mean(-1).sum(), inputs)

    as_on_cpu(device, program, atol=0.05, rtol=0.02)


@pytest.mark.devices("npu", "primitives")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_exponential_is_never_zero(device, dtype):
    """One uniform number in 2^24 is zero."""
    torch.manual_seed(0)
    x = torch.empty(2**24, dtype=dtype, device=device)
    assert all(x.exponential_().amin() > 0 for _ in range(4))


@pytest.mark.parametrize(("dtype", "most"), [(torch.float16, 2049), (torch.int8, 128)], ids=str)
def test_a_permutation_needs_numbers_that_its_dtype_holds(device, dtype, most):
    assert torch.randperm(most, dtype=dtype, device=device).cpu().float().unique().numel() == most
    if dtype.is_floating_point:
        with pytest.raises(RuntimeError, match="n cannot be greater than 2049"):
            torch.randperm(5000, dtype=dtype, device=device)


@pytest.mark.filterwarnings("ignore:to - 1 is out of bounds")
def test_rounding_keeps_a_random_integer_in_its_range(device):
    devicehub.use(fallback="allow")
    assert torch.randint(1024, (100_000,), dtype=torch.bfloat16, device=device).max() < 1024


def test_probabilities_may_stay_on_the_cpu(device):
    assert torch.empty(2, device=device).bernoulli_(torch.tensor([1.0, 0])).tolist() == [1, 0]


@pytest.mark.devices("npu")
def test_fused_attention_keeps_a_float32_bias_whole(device):
    from torch_npu import npu_fusion_attention

    def program(d):
        x, bias = torch.randn(1, 2, 16, 16).to(d, torch.bfloat16), torch.randn(1, 2, 16, 16) + 5000
        return npu_fusion_attention(x, x, x, 2, "BNSD", pse=bias.to(d))[0]

    as_on_cpu(device, program, atol=0.05, rtol=0)


def test_the_largest_uint64(device):
    as_on_cpu(device, lambda d: torch.full((2,), 2**64 - 1, dtype=torch.uint64, device=d))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint64], ids=str)
@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: x * n,
        lambda x, n: x == n,
        lambda x, n: x.fill_(n),
        lambda x, n: x.clamp(max=n),
        lambda x, n: x.masked_fill(x == x, n),
        lambda x, n: torch.where(x == x, n, x),
        lambda x, n: torch._foreach_add([x], n),
    ],
)
def test_numbers_past_int64(device, dtype, use):
    devicehub.use(fallback="allow")

    def program(d):
        return use(torch.tensor([1, 3], dtype=dtype).to(d), 2**63 + 5)

    try:
        program("cpu")
    except NotImplementedError:
        pass  # the CPU has no kernel for the dtype, and so no answer
    except (RuntimeError, OverflowError, ValueError) as refusal:
        with pytest.raises(type(refusal)):
            program(device)
    else:
        as_on_cpu(device, program)


@pytest.mark.parametrize(
    "invalid",
    [
        lambda x, i: torch.cat([x, x[:0]], out=x),
        lambda x, i: torch.index_select(x, 0, i, out=x),
        lambda x, i: torch.gather(x, 0, i, out=x),
        lambda x, i: x.index_add_(0, i, x),
        lambda x, i: x.scatter_(0, i, x),
        lambda x, i: x.index_put_((i,), x),
        lambda x, i: x[:0].scatter_add(0, i, x),
        lambda x, i: x[:0].index_add(0, i, x),
    ],
)
def test_overlaps_and_indices_into_nothing_are_refused_as_on_the_cpu(device, invalid):
    for where in ("cpu", device):
        with pytest.raises(
            (RuntimeError, IndexError), match=r"single memory location|out of (bounds|range)"
        ):
            invalid(torch.ones(3, device=where), torch.tensor([2, 0, 1], device=where))


def test_an_integer_histogram(device):
    x = torch.tensor([0, 1, 1, 3, 7], dtype=torch.int32, device=device)
    assert_close(torch.histc(x, 4, 0, 3).cpu(), torch.tensor([1, 2, 0, 1], dtype=torch.int32))
    assert torch.histc(x.long(), 2).tolist() == [4, 1]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("norm", [None, torch.nn.LayerNorm(16)])
def test_an_encoder_zeroes_its_padding_in_inference(device, norm):
    def program(d):
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 2, norm).eval().to(d)
        padding = torch.arange(6) >= torch.tensor([[3], [5], [1]])
        with torch.no_grad():
            return model(torch.randn(3, 6, 16).to(d), src_key_padding_mask=padding.to(d))

    as_on_cpu(device, program)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("card", [0, 1])
def test_jagged_attention(device, card):
    devicehub.use(fallback="allow")

    def program(d):
        parts = [torch.randn(2, 4), torch.randn(3, 4)]
        x = torch.nested.nested_tensor(parts, layout=torch.jagged, device=d, requires_grad=True)
        q = x.unflatten(-1, (2, 2)).transpose(1, 2)
        result = F.scaled_dot_product_attention(q, q, q).values()
        return result, torch.autograd.grad(result.square().sum(), x)[0].values()

    as_on_cpu(torch.device(device.type, card), program)


def test_a_sparse_tensor_on_a_card_that_is_not_current(device):
    dense = torch.eye(3, device=torch.device(device.type, 1))
    devicehub.use(fallback="allow")
    assert_close(dense.to_sparse().to_dense(), dense)


def test_elu_is_zero_at_zero_whatever_its_factors(device):
    x = torch.tensor([0.0, 1.0, -1.0])
    assert torch.ops.aten.elu(x.to(device), torch.inf).tolist() == [0, 1, -torch.inf]
