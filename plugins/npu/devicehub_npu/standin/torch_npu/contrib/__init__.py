"""Of torch_npu's contributions, only ``transfer_to_npu``."""

from devicehub_npu import missing

__getattr__ = missing.names_of(__name__)
