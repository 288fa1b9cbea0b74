"""Tensor parallelism on DTensor: each rank holds half of the heads and of each wide layer.

With --sharded-heads, attention itself gets DTensors, and so needs sharding rules.
"""

import sys

import task
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

device = task.join()
mesh = init_device_mesh("npu", (dist.get_world_size(),))
model = task.new_model("dense").to(device)
plan = {
    "self_attn.[qkv]_proj": ColwiseParallel(use_local_output="--sharded-heads" not in sys.argv),
    "self_attn.o_proj": RowwiseParallel(),
    "mlp.gate_proj": ColwiseParallel(),
    "mlp.up_proj": ColwiseParallel(),
    "mlp.down_proj": RowwiseParallel(),
}
for layer in model.model.layers:
    parallelize_module(layer, mesh, plan)
# The rotary tables and some of the weights stay plain tensors.
with implicit_replication():
    task.train(model, device)
dist.destroy_process_group()
