"""Of torch_npu's contributions, only ``transfer_to_npu``."""

from devicehub_npu import missing_names

__getattr__ = missing_names.getattr_for(__name__)
