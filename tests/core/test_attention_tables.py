"""What torch's tables know of attention. tests/distributed has the part that needs ranks."""

import pytest
import torch
import torch.distributed as dist
from on_device import gradients, moved
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.testing import assert_close

import devicehub


@pytest.mark.parametrize("key_heads", [4, 2])
def test_flops_are_counted_as_for_cudas_fused_attention(device, key_heads):
    from torch.utils.flop_counter import FlopCounterMode

    query = torch.ones(2, 4, 8, 16, device=device, requires_grad=True)
    key = torch.ones(2, key_heads, 32, 16, device=device)
    product = 2 * (2 * 4 * 8 * 32 * 16)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        attend(query, key, key, enable_gqa=True)
    assert counter.get_total_flops() == 2 * product
    with FlopCounterMode(display=False) as counter:
        attend(query, key, key, enable_gqa=True).sum().backward()
    # The backward pass computes the scores again.
    assert counter.get_total_flops() == (2 + 5) * product


@pytest.mark.devices("primitives")
def test_a_dtensor_attends_on_a_plugin_with_no_kernel_for_it(device):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    x = torch.randn(2, 2, 4, 8)
    dist.init_process_group("staged", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sharded = DTensor.from_local(x.to(device), DeviceMesh(device.type, [0]), [Shard(1)])
        result = attend(sharded, sharded, sharded, is_causal=True).to_local()
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(result.cpu(), attend(x, x, x, is_causal=True))


def test_a_memory_budget_saves_less_and_recomputes_attention_last(device):
    def function(x):
        return (attend(x, x, x).sin() * x.repeat(8, 1, 1, 1).exp().sin()).sum()

    def run(budget):
        torch.compiler.reset()
        x, saved = torch.ones(1, 2, 16, 8, device=device, requires_grad=True), []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x) or x, lambda x: x
        )
        with torch._functorch.config.patch(activation_memory_budget=budget), hooks:
            loss = torch.compile(function)(x)
        with devicehub.routes() as routes:
            loss.backward()
        again = "aten::_scaled_dot_product_flash_attention_for_cpu" in routes.native
        return sum(each.numel() for each in saved), again, x.grad.cpu()

    whole, most, least = map(run, (1.0, 0.9, 0.0))
    assert whole[0] > most[0] > least[0]
    assert (whole[1], most[1], least[1]) == (False, False, True)
    assert_close(least[2], whole[2])


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (1, 2)])
def test_sequences_of_several_lengths(device, window):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    queries, keys = [3, 0, 2, 5], [3, 1, 6, 5]
    torch.manual_seed(0)
    inputs = [torch.randn(n, h, 8, requires_grad=True) for n, h in [(10, 4), (15, 2), (15, 2)]]
    parts = []
    for sequence in zip(*map(torch.split, inputs, (queries, keys, keys)), strict=True):
        rows, columns = (len(x) for x in sequence[:2])
        left, right = (each % 99 for each in window)
        mask = torch.ones(rows, columns).tril(columns - rows + right).triu(columns - rows - left)
        heads_first = (x.transpose(0, 1) for x in sequence)
        parts.append(attend(*heads_first, mask.bool(), scale=0.3, enable_gqa=True).transpose(0, 1))
    expected, theirs = torch.cat(parts), moved(inputs, device)
    starts = [torch.tensor([0, *x]).cumsum(0).int().to(device) for x in (queries, keys)]
    options = {"window_size": window, "scale": 0.3, "enable_gqa": True}
    actual = varlen.varlen_attn(*theirs, *starts, 5, 6, **options)
    assert_close(
        moved([actual, gradients(actual, theirs)], "cpu"), [expected, gradients(expected, inputs)]
    )

    # The same keys and values in a cache, whose pages of three lie in reverse order.
    padded = (nn.utils.rnn.pad_sequence(x.detach().split(keys), True, 9.0) for x in inputs[1:])
    pages = [x.view(8, 3, 2, 8).flip(0).to(device) for x in padded]
    table = torch.arange(8, dtype=torch.int32).flip(0).view(4, 2)
    options |= {"block_table": table.to(device), "seqused_k": starts[1].diff()}
    out = torch.empty_like(actual)
    with torch.no_grad():
        varlen.varlen_attn_out(out, theirs[0], *pages, starts[0], None, 5, 6, **options)
    assert_close(out.cpu(), expected)
