"""Attention in each way of writing it and its mask, with rows that may see no key."""

import math

import pytest
import torch
from fusion.checking import calls, compare, each_dtype, free, fused, several
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

pytestmark = [pytest.mark.devices("npu"), pytest.mark.usefixtures("device")]

FLASH = {"_attend", "_attend_backward"}
#: True where a key is left out. In the second, one query sees no key.
LATER = torch.ones(6, 6, dtype=torch.bool).triu(1)
BLIND = LATER.index_fill(0, torch.tensor(2), True)
sdpa = F.scaled_dot_product_attention


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def repeated(x, times=2):
    batch, heads, length, size = x.shape
    wide = x[:, :, None, :, :].expand(batch, heads, times, length, size)
    return wide.reshape(batch, heads * times, length, size)


def scores(q, k):
    return q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])


def bias(mask, fill):
    return torch.zeros(mask.shape, device=mask.device).masked_fill(mask, fill)


def grouped_heads(dtype=torch.float32, length=6):
    return free(2, 4, length, 8, dtype=dtype), *several(2, 2, 2, length, 8, dtype=dtype)


def as_in_transformers(q, k, v, mask):
    mask = torch.where(~mask, q.new_zeros(()), torch.finfo(q.dtype).min)
    weights = torch.matmul(q, repeated(k).transpose(2, 3)) * 0.3 + mask
    weights = F.softmax(weights, dim=-1, dtype=torch.float32).to(q.dtype)
    return torch.matmul(weights, repeated(v)).transpose(1, 2).contiguous()


@each_dtype
def test_written_out_with_repeated_heads(dtype):
    found = calls(as_in_transformers, *grouped_heads(dtype), LATER)
    assert found.keys() >= FLASH
    assert not found.keys() & {"bmm", "_softmax", "sum.dim_IntList"}


@each_dtype
def test_built_in_with_repeated_heads(dtype):
    def attention(q, k, v, mask):
        return sdpa(q, repeated(k), v.repeat_interleave(2, 1), ~mask, scale=0.2)

    found = calls(attention, *grouped_heads(dtype), BLIND)
    assert found.keys() >= FLASH
    assert "sum.dim_IntList" not in found


def test_heads_that_repeat_in_another_order_stay_repeated():
    def attention(q, k, v):
        return sdpa(q, k.repeat(1, 2, 1, 1), repeated(v), is_causal=True)

    assert fused(attention, *grouped_heads()) == FLASH


def test_a_bias_of_the_lowest_number_as_transformers_builds_it():
    def attention(q, k, v, mask):
        zero = torch.zeros((), device=q.device)
        return (scores(q, k) + torch.where(mask, torch.finfo().min, zero)).softmax(-1) @ v

    found = calls(attention, *several(3, 2, 2, 6, 8), BLIND)
    assert found.keys() >= FLASH
    assert "mul.Tensor" not in found  # any other bias has the queries scaled first


@each(
    {
        "filled": lambda s, mask: s.masked_fill(mask, -1e9),
        "filled in place": lambda s, mask: s.masked_fill_(mask, torch.finfo().min),
        "plus the lowest": lambda s, mask: s + bias(mask, torch.finfo().min),
        "plus the lowest twice": lambda s, mask: (
            s + (bias(mask, torch.finfo().min) + bias(mask & mask.T, torch.finfo().min))
        ),
        "plus infinity": lambda s, mask: s + bias(mask, -math.inf),
        "plus a little": lambda s, mask: s.add_(bias(mask, -2)),
        "a row for all": lambda s, mask: s + bias(mask[3], -1e4),
        "a tensor scales": lambda s, mask: s * mask.float().mean(),
    }
)
def test_masks_with_a_row_that_sees_no_key(case):
    def attention(q, k, v, mask):
        return case(scores(q, k), mask).softmax(-1) @ v

    assert fused(attention, *several(3, 2, 2, 6, 8), BLIND) == FLASH


@each(
    {
        "no row": LATER,
        "in all heads": BLIND,
        "in one sequence": torch.stack([LATER, BLIND])[:, None],
        "in one head": torch.stack([LATER, LATER, BLIND, LATER]),
    }
)
def test_a_row_filled_with_infinity_is_nan_and_spoils_only_the_gradient_of_its_values(case):
    def attention(q, k, v, mask):
        return scores(q, repeated(k)).masked_fill(mask, -math.inf).softmax(-1) @ repeated(v)

    assert fused(attention, *grouped_heads(), case) == FLASH


def test_a_row_filled_with_infinity_without_heads():
    def attention(q, k, v, mask):
        return scores(q, k).masked_fill(mask, -math.inf).softmax(-1) @ v

    assert fused(attention, *several(3, 2, 6, 8), torch.stack([LATER, BLIND])) == FLASH


@each(
    {
        "another axis": lambda q, k, v, _: scores(q, k).softmax(-2) @ v,
        "keys not transposed": lambda q, k, v, _: (q @ k).softmax(-1) @ v,
        "negative scale": lambda q, k, v, _: (scores(q, k) * -1).softmax(-1) @ v,
        "a small fill": lambda q, k, v, m: scores(q, k).masked_fill(m, -3).softmax(-1) @ v,
        "scaled after the mask": lambda q, k, v, m: ((q @ k.mT + m.float()) / 2).softmax(-1) @ v,
        "a learned bias": lambda q, k, v, _: (scores(q, k) + v[0]).softmax(-1) @ v,
        "capped scores": lambda q, k, v, _: scores(q, k).tanh().softmax(-1) @ v,
        "the weights are returned": lambda q, k, v, _: ((w := scores(q, k).softmax(-1)) @ v, w),
        "keys for the whole batch": lambda q, k, v, _: scores(q, k[:1]).softmax(-1) @ v[:1],
        "wider values": lambda q, k, v, _: scores(q, k).softmax(-1) @ v.repeat(1, 1, 1, 2),
        "float64": lambda q, k, v, _: scores(q.double(), k.double()).softmax(-1) @ v.double(),
    }
)
def test_what_flash_attention_does_not_compute(case):
    assert not fused(case, *several(3, 2, 2, 6, 6), BLIND)


def test_keys_that_are_written_before_the_last_product_are_read_in_time():
    def attention(q, k, v):
        weights = scores(q, k).softmax(-1)
        k.mul_(2)
        return weights @ v

    assert not fused(attention, *(x.detach() for x in several(3, 2, 6, 8)))


def test_a_mask_is_shared_only_while_it_holds():
    def attention(q, k, v, mask):
        first = (q @ k.mT * 0.5).softmax(-1) @ v
        second = sdpa(first, k, v, mask, scale=0.5)
        mask.logical_not_()
        return sdpa(sdpa(second, k, v, mask, scale=0.5), k, v, scale=0.5)

    assert calls(attention, *several(3, 2, 2, 6, 8), LATER)["_attend"] == 3


def test_one_graph_serves_every_length():
    def attention(q, k, v):
        return sdpa(q, repeated(k), repeated(v), is_causal=True)

    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True)
    for length, stance in (5, "default"), (6, "default"), (9, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert compare(compiled, attention, *grouped_heads(length=length)).keys() >= FLASH


@pytest.mark.parametrize("recomputed", [False, True])
def test_dropout_keeps_its_share_and_the_gradient_has_the_same_mask(recomputed):
    def attention(q, k, v):
        return F.dropout(scores(q, k).softmax(-1), 0.25) @ v

    def function(*args):
        return checkpoint(attention, *args, use_reentrant=False) if recomputed else attention(*args)

    q, k = (x.detach().npu() for x in several(2, 4, 4, 32, 32))
    v = torch.eye(32).repeat(4, 4, 1, 1).npu().requires_grad_()
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True)
    weights = compiled(q, k, v)
    kept = weights != 0
    assert abs(kept.float().mean().item() - 0.75) < 0.025  # seven standard deviations
    torch.testing.assert_close(weights, scores(q, k).softmax(-1) * kept / 0.75)
    (gradient,) = torch.autograd.grad(weights, v, v.detach())
    torch.testing.assert_close(gradient, weights.mT)
    assert not torch.equal(compiled(q, k, v), weights)
