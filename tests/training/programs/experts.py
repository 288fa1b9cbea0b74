"""Qwen3-MoE under FSDP2."""

import task
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

device = task.join()
mesh = init_device_mesh("npu", (dist.get_world_size(),))
model = task.new_model("experts")
for module in [*model.model.layers, model]:
    fully_shard(module, mesh=mesh)
task.train(model, device, dist.get_rank(), dist.get_world_size())
dist.destroy_process_group()
