"""DistributedDataParallel. It prints the same losses as `python task.py`.

Usage: devicehub run -d npu -- torchrun --nproc-per-node 2 examples/distributed/ddp.py
"""

import os

import task
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

device = torch.device(torch.accelerator.current_accelerator().type, int(os.environ["LOCAL_RANK"]))
torch.accelerator.set_device_index(device)
dist.init_process_group(device_id=device)

model = DistributedDataParallel(task.new_model().to(device), device_ids=[device])

for loss in task.train(model, device, dist.get_rank(), dist.get_world_size()):
    dist.all_reduce(loss, dist.ReduceOp.AVG)
    if dist.get_rank() == 0:
        task.report(loss)
dist.destroy_process_group()
