"""What ``torch.npu`` has beyond the module that the core gives every device."""

from __future__ import annotations

import os
from types import ModuleType

import torch

from devicehub.plugin import block_launches
from devicehub_npu import library, missing_names, mstx, settings


def add_to(module: ModuleType) -> None:
    vars(module).update(
        __getattr__=missing_names.getattr_for(module.__name__),
        config=settings.config,
        conv=settings.conv,
        is_jit_compile_false=settings.is_jit_compile_false,
        matmul=settings.matmul,
        mstx=mstx.mstx,
        set_compile_mode=settings.set_compile_mode,
    )
    vars(torch.version)["cann"] = library.cann_version()
    vars(torch.distributed)["is_hccl_available"] = torch.distributed.is_available
    block_launches(os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1")
