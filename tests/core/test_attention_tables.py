"""What torch's tables know of attention. tests/distributed has the part that needs ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention as attend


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
