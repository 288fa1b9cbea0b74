"""``torch_npu.npu`` is ``torch.npu``, submodules included."""

import sys

for name, module in list(sys.modules.items()):
    if name.split(".")[:2] == ["torch", "npu"]:
        sys.modules[name.replace("torch", "torch_npu", 1)] = module
