"""The process group of the ``hccl`` backend."""

from devicehub_npu import missing_names
from devicehub_npu.process_group import ProcessGroupHCCL

__all__ = ["ProcessGroupHCCL"]
__getattr__ = missing_names.getattr_for(__name__)
