"""Of torch_npu's extension module, the part that programs are meant to use."""

from typing import Any

import torch
from devicehub_npu import names
from devicehub_npu.device_module import options
from devicehub_npu.device_module.graph_handlers import weak_alias as _weak_ref_tensor
from devicehub_npu.device_module.task_groups import TaskGroupHandle as _NPUTaskGroupHandle
from devicehub_npu.formats import BASE_FORMATS, Format

from . import _distributed_c10d

_npu = torch.get_device_module("npu")
_npu_attach_out_of_memory_observer = _npu.memory.attach_out_of_memory_observer
_npu_hostEmptyCache = _npu.memory.host_empty_cache
_construct_storage_from_data_pointer = torch._C._construct_storage_from_data_pointer

__all__ = ["_NPUTaskGroupHandle", "_distributed_c10d", "_weak_ref_tensor"]
__getattr__ = names.getattr_for(__name__)


def _npu_getCurrentRawStream(device: int) -> int:
    return _npu.current_stream(device).native_handle


# The plugin has no task queue to wait for.
_npu_getCurrentRawStreamNoWait = _npu_getCurrentRawStream


def _npu_getOption(name: str) -> bytes | None:
    if name not in options.SWITCHES:
        return None
    return b"enable" if getattr(*options.SWITCHES[name]) else b"disable"


def _construct_NPU_Tensor_From_Storage_And_Metadata(
    metadata: dict[str, Any], storage: torch.UntypedStorage
) -> torch.Tensor:
    if metadata.get("npu_format", Format.ND) not in BASE_FORMATS:
        raise NotImplementedError("A bare storage cannot be declared packed: cast the tensor.")
    tensor = torch.empty(0, dtype=metadata["dtype"], device=storage.device)
    return tensor.set_(storage, metadata["storage_offset"], metadata["size"], metadata["stride"])
