"""Of torch_npu's contributions, only ``transfer_to_npu``."""

from devicehub_npu import names

__getattr__ = names.getattr_for(__name__)
