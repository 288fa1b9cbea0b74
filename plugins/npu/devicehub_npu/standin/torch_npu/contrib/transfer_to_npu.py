"""Importing this makes "cuda" mean npu, and "nccl" mean hccl, for the rest of the process."""

import torch
from devicehub_npu.device_module.mstx import mstx
from devicehub_npu.process_group import ProcessGroupHCCL

import devicehub

devicehub.alias_cuda("hccl")
for name in ("mark", "range_push", "range_pop", "range_start", "range_end"):
    setattr(torch.cuda.nvtx, name, getattr(mstx, name))
for module in (torch.distributed, torch.distributed.distributed_c10d):
    vars(module)["ProcessGroupNCCL"] = ProcessGroupHCCL
