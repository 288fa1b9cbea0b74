"""The patterns beside the other things that a compiled program may do."""

import pytest
import torch
from fusion.checking import calls, compare, free, fused, several
from npu.traces import names, trace_of
from torch import nn
from torch.nn import functional as F

import devicehub

on_npu = pytest.mark.devices("npu")


class Block(nn.Module):
    """Its numbers are attributes, which ``dynamic=True`` passes to the graph as tensors."""

    def __init__(self):
        super().__init__()
        self.epsilon, self.scale = 0.25, 0.5

    def forward(self, x, weight):
        x = x * (x.square().mean(-1, keepdim=True) + self.epsilon).rsqrt()
        x = (x @ x.mT * self.scale).softmax(-1) @ x
        return F.silu(F.linear(x, weight)) * F.linear(x, weight.flip(0))


@on_npu
def test_numbers_that_change_between_calls(device):
    block = Block()
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for block.epsilon, block.scale in (0.25, 0.5), (1.5, -0.25):
        assert "npu_rms_norm" in compare(compiled, block, free(2, 5, 8), free(6, 8))


@on_npu
def test_autocast(device):
    def function(x, weight):
        with torch.autocast(x.device.type, torch.bfloat16):
            return Block()(x, weight)

    found = fused(function, free(2, 5, 8), free(6, 8), bits=7)
    assert found >= {"npu_rms_norm", "_attend", "npu_swiglu"}


@on_npu
def test_a_decoding_step_that_writes_its_cache(device):
    def step(x, cache, weight, mask, target):
        cache[:, :, 2:3] = Block()(x, weight)[:, None, :1]
        attended = F.scaled_dot_product_attention(x[:, None], cache, cache, mask)
        return F.cross_entropy(attended[:, 0, 0], target)

    args = [each.detach() for each in (free(2, 3, 8), free(2, 1, 4, 8), free(8, 8))]
    args += torch.arange(4)[None] < 3, torch.tensor([1, 7])
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True)
    for _ in range(3):
        assert compare(compiled, step, *args).keys() >= {
            "npu_rms_norm",
            "_attend",
            "_cross_entropy",
        }


@on_npu
def test_replayed_as_a_graph(device):
    block = Block()
    torch.compiler.reset()
    compiled = torch.compile(block, mode="reduce-overhead")
    for seed in range(3):
        compare(compiled, block, free(2, 5, 8, seed=seed), free(6, 8))


@on_npu
def test_gradients_for_each_sample(device):
    gradient = torch.func.grad(lambda weight, x: Block()(x, weight).sum())
    weight, x = free(6, 8).detach(), free(3, 2, 5, 8).detach()
    calls(lambda *args: torch.vmap(gradient, (None, 0))(*args), weight, x)


@on_npu
def test_derivatives_in_forward_mode(device):
    def function(x, tangent, weight):
        with torch.autograd.forward_ad.dual_level():
            dual = Block()(torch.autograd.forward_ad.make_dual(x, tangent), weight)
            return torch.autograd.forward_ad.unpack_dual(dual).tangent

    calls(function, *(x.detach() for x in (*several(2, 2, 5, 8), free(6, 8))))


@on_npu
def test_a_later_call_that_cann_refuses_runs_the_definition(device):
    def function(x, cos, sin):
        return x * cos + torch.cat((-x[..., 1:], x[..., :1]), -1) * sin

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True)
    for batch, native in (2, True), (3, True), (1200, False):
        args = free(batch, 1, 2, 2), *(x.detach() for x in several(2, 2, 2))
        assert ("npu_rotary_mul" in compare(compiled, function, *args)) == native


@on_npu
def test_tensors_on_the_cpu_and_empty_ones_are_left_alone(device):
    def function(x, weight):
        return Block()(x.cpu(), weight.cpu()), Block()(x[:0], weight)

    devicehub.use(fallback="allow")
    assert not fused(function, free(2, 5, 8), free(6, 8))


def test_the_oldest_cann_casts_weights_one_by_one():
    code = """
    from fusion.checking import free, fused
    from fusion import test_combinations, test_products
    test_combinations.test_autocast(None)
    test_products.test_autocast_casts_an_input_once_and_the_weights_together()
    def block(x, y, weight):
        return torch.nn.functional.layer_norm(x + y, [8], weight, weight)
    assert "npu_add_layer_norm" in fused(block, free(2, 8), free(2, 8, seed=1), free(8))
    """
    called = names(trace_of(code, cann="8.5"))
    assert "aclnnGroupedMatmulV5" in called
    assert "aclnnForeachCopy" not in called
