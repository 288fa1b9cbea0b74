"""Importing this readies torch_npu's torch.compile. devicehub's is ready once npu is active."""

from devicehub_npu import names

__getattr__ = names.getattr_for(__name__)
