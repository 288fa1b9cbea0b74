"""Of torch_npu's extension module, the part that programs are meant to use."""

from devicehub_npu import names

from . import _distributed_c10d

__all__ = ["_distributed_c10d"]
__getattr__ = names.getattr_for(__name__)
