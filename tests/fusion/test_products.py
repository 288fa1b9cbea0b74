"""Products, casts and copies, and what the caller can still see of them."""

import pytest
import torch
from fusion.checking import calls, each_dtype, free, fused, several
from torch.nn import functional as F

pytestmark = [pytest.mark.devices("npu"), pytest.mark.usefixtures("device")]


def projections(x, weights, biases):
    return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def layers(dtype=torch.float32, widths=(16, 32, 32)):
    weights = [free(width, 16, dtype=dtype, seed=seed) for seed, width in enumerate(widths)]
    biases = [free(width, dtype=dtype, seed=seed) for seed, width in enumerate(widths)]
    return free(2, 3, 16, dtype=dtype), weights, biases


@each_dtype
def test_products_of_one_input_share_a_launch_and_a_bias_joins_its_product(dtype):
    def block(x, weights, biases):
        first, *others = projections(x, weights[1:], biases[1:])
        return first @ weights[0] + biases[0], others

    found = calls(block, *layers(dtype, (16, 16, 32, 32)))
    assert found["_products"] == 1
    assert "add.Tensor" not in found


def test_a_product_that_is_reused_or_scaled_takes_no_bias():
    def block(x, weight, bias):
        y = x @ weight
        return y + bias, y, (y @ weight).add(bias, alpha=2), (x.T @ weight) + bias[:, None]

    assert "addmm" not in calls(block, *(x.detach() for x in (*several(2, 4, 4), free(4))))


def test_a_weight_that_depends_on_another_product_waits_for_it():
    assert "_products" not in fused(
        lambda x, w: x @ (x @ w), *(x.detach() for x in several(2, 4, 4))
    )


def test_a_weight_of_one_column_stays_apart():
    assert not fused(projections, *layers(widths=(1, 4)))


def test_weights_that_are_packed_in_blocks():
    import torch_npu

    x, weights, biases = torch.utils._pytree.tree_map(
        lambda x: x.detach().npu(), layers(torch.half)
    )
    expected = projections(x, weights, biases)
    torch.compiler.reset()
    compiled = torch.compile(projections, fullgraph=True)
    for count in 3, 1:
        packed = [torch_npu.npu_format_cast(each, 29) for each in weights[:count]]
        torch.testing.assert_close(compiled(x, packed + weights[count:], biases), expected)


def test_autocast_casts_an_input_once_and_the_weights_together():
    def block(x, weights, biases):
        with torch.autocast(x.device.type, torch.bfloat16):
            return projections(x, weights, biases)

    assert fused(block, *layers(), bits=7) == {"_casts", "_products"}


def test_repeated_work_and_casts_that_cancel_go():
    def function(x):
        return x.float().half().clone().sin() + (x * 1).sin()

    found = calls(function, free(4, 4, dtype=torch.half).detach())
    assert found["sin"] == 1
    assert "mul.Tensor" not in found


def test_a_cast_that_rounds_stays():
    x = free(64).detach().npu()
    torch.compiler.reset()
    assert torch.equal(torch.compile(lambda x: x.half().float() - x)(x), x.half().float() - x)


def test_results_share_no_memory_that_they_would_not_in_eager():
    def function(x):
        views = x.cos().view(-1), x.cos().T, x.clone()[0]
        return x.clone(), x * 1, x.sin(), x.sin(), x.sin().clone(), *views

    x = free(4, 4).detach().npu()
    torch.compiler.reset()
    tensors = x, *torch.compile(function, fullgraph=True)(x)
    assert len({each.untyped_storage().data_ptr() for each in tensors}) == len(tensors)


def test_copies_of_inputs_that_are_then_written_stay():
    def swap(x, y):
        old = x.clone()
        x.copy_(y)
        y.copy_(old)
        return old * 2

    calls(swap, *(x.detach() for x in several(2, 4)))


def test_random_numbers_are_drawn_each_time():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: torch.rand_like(x) - torch.rand_like(x))
    assert compiled(torch.ones(8).npu()).any()
