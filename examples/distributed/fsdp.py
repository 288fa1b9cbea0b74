"""FSDP2: each rank holds a shard of every layer. It prints the same losses as `python task.py`.

Usage: devicehub run -d npu -- torchrun --nproc-per-node 2 examples/distributed/fsdp.py
"""

import os

import task
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

device = torch.device(torch.accelerator.current_accelerator().type, int(os.environ["LOCAL_RANK"]))
torch.accelerator.set_device_index(device)
dist.init_process_group(device_id=device)

mesh = DeviceMesh(device.type, list(range(dist.get_world_size())))
model = task.new_model()
for layer in model:
    fully_shard(layer, mesh=mesh)
fully_shard(model, mesh=mesh)

for loss in task.train(model, device, dist.get_rank(), dist.get_world_size()):
    dist.all_reduce(loss, dist.ReduceOp.AVG)
    if dist.get_rank() == 0:
        task.report(loss)
dist.destroy_process_group()
