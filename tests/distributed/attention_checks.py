"""Attention on DTensors and under context parallelism, against plain attention on the CPU."""

import functools

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import context_parallel, implicit_replication
from torch.nn import functional

BATCH, HEADS, SEQUENCE, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()


@functools.cache
def mesh_of(kind, size, *shape):
    return DeviceMesh(kind, torch.arange(size).view(shape))


def attend(*inputs, **options):
    return functional.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)


def sample(batch=4, heads=8, key_heads=4, mask=None, **options):
    """The query, key, value and gradient; the mask; and the result with the three gradients."""
    torch.manual_seed(0)
    tensors = [torch.randn(batch, n, 16, 8) for n in (heads, key_heads, key_heads, heads)]
    inputs = [x.clone().requires_grad_() for x in tensors[:3]]
    masks = [torch.randn(mask)] if mask else []
    result = attend(*inputs, *masks, **options)
    return tensors, masks, [result, *torch.autograd.grad(result, inputs, tensors[3])]


def assert_attends(me, placements, kept=True, function=attend, is_causal=False, **sizes):
    """``kept``: the sharding stays, and no data moves."""
    mesh = mesh_of(me.device.type, me.size, *[2] * (len(placements) - 1), -1)
    tensors, masks, expected = sample(is_causal=is_causal, scale=0.3, **sizes)
    *inputs, grad = (distribute_tensor(x, mesh, placements, src_data_rank=None) for x in tensors)
    masks = [distribute_tensor(x, mesh, src_data_rank=None) for x in masks]
    inputs = [x.requires_grad_() for x in inputs]

    def run():
        result = function(*inputs, *masks, is_causal=is_causal, scale=0.3)
        return [result, *torch.autograd.grad(result, inputs, grad)]

    actual = run()
    torch.testing.assert_close([x.full_tensor().cpu() for x in actual], expected)
    if kept:
        assert {x.placements for x in actual} == {tuple(placements)}
    if function is attend:
        with CommDebugMode() as moved:
            run()
        assert (moved.get_total_counts() == 0) == kept


def check_attention_by_heads_and_by_batch(me):
    for placements in [[HEADS], [BATCH], [BATCH, HEADS], [HEADS, HEADS], [WHOLE, HEADS]]:
        assert_attends(me, placements, is_causal=True)
    for mask in [(16, 16), (4, 1, 16, 16), (1, 8, 16, 16), (4, 8, 1, 16)]:
        assert_attends(me, [BATCH, HEADS], mask=mask)


def check_attention_that_has_to_gather(me):
    assert_attends(me, [SEQUENCE], kept=False, is_causal=True)
    assert_attends(me, [BATCH], kept=False, batch=5)
    # Six key heads on four ranks would pair some queries with the wrong keys.
    assert_attends(me, [HEADS], kept=False, heads=12, key_heads=6)
    assert_attends(me, [HEADS, HEADS], kept=False, key_heads=2, mask=(1, 8, 16, 16))


def check_attention_in_inference_with_a_plain_mask(me):
    tensors, masks, expected = sample(mask=(1, 8, 16, 16))
    mesh = mesh_of(me.device.type, me.size, -1)
    inputs = [distribute_tensor(x, mesh, [HEADS], src_data_rank=None) for x in tensors[:3]]
    with pytest.raises(RuntimeError, match="mixed"):
        attend(*inputs, masks[0].to(me.device))
    with torch.no_grad(), implicit_replication():
        result = attend(*inputs, masks[0].to(me.device))
    torch.testing.assert_close(result.full_tensor().cpu(), expected[0])


def check_context_parallelism(me):
    tensors, _, expected = sample(is_causal=True, scale=0.3)
    tensors, expected = ([x.detach().to(me.device) for x in each] for each in (tensors, expected))
    mesh, buffers = mesh_of(me.device.type, me.size, -1), [*tensors, *expected]
    with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 8):
        inputs = [x.clone().requires_grad_() for x in tensors[:3]]
        assert inputs[0].shape[2] == 16 // me.size
        result = attend(*inputs, is_causal=True, scale=0.3)
        actual = [result, *torch.autograd.grad(result, inputs, tensors[3])]
        torch.testing.assert_close([x.cpu() for x in actual], [x.cpu() for x in expected])
        with pytest.raises(NotImplementedError, match="no mask"):
            attend(*inputs, torch.zeros(1, 1, 16 // me.size, 16, device=me.device))
    assert_attends(me, [SEQUENCE], kept=False, is_causal=True)
