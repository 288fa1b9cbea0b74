"""The functions that open a handle from ``torch.multiprocessing.reductions.reduce_tensor``."""

import torch
from devicehub_npu import names

rebuild_npu_tensor = torch.get_device_module("npu").memory.rebuild_tensor
rebuild_npu_event = torch.get_device_module("npu").Event.from_ipc_handle

__all__ = ["rebuild_npu_event", "rebuild_npu_tensor"]
__getattr__ = names.getattr_for(__name__)
