"""Of torch_npu's extension module, the part that programs are meant to use."""

import torch
from devicehub_npu import names
from devicehub_npu.device_module.graph_handlers import weak_alias as _weak_ref_tensor
from devicehub_npu.device_module.task_groups import TaskGroupHandle as _NPUTaskGroupHandle

from . import _distributed_c10d

_memory = torch.get_device_module("npu").memory
_npu_attach_out_of_memory_observer = _memory.attach_out_of_memory_observer
_npu_hostEmptyCache = _memory.host_empty_cache

__all__ = ["_NPUTaskGroupHandle", "_distributed_c10d", "_weak_ref_tensor"]
__getattr__ = names.getattr_for(__name__)
