"""``torch_npu.npu`` is ``torch.npu``."""

import sys

import torch

sys.modules[__name__] = torch.get_device_module("npu")
