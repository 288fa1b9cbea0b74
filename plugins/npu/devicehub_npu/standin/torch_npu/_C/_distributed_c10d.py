"""The process group of the ``hccl`` backend."""

from devicehub_npu import names
from devicehub_npu.process_group import ProcessGroupHCCL

__all__ = ["ProcessGroupHCCL"]
__getattr__ = names.getattr_for(__name__)
