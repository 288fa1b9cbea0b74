"""torch_npu's fused operators in plain PyTorch. Their kernels are ``csrc/kernels/fused_*.cpp``.

Where torch_npu's operator has more arguments than CANN's, a composite checks them and calls an
inner operator, whose name starts with an underscore.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from devicehub_npu.fused import attention, experts, layers, updates

OPERATORS = [*layers.OPERATORS, *attention.OPERATORS, *experts.OPERATORS, *updates.OPERATORS]


def function(name: str) -> Callable[..., Any] | None:
    """What ``torch_npu.<name>`` is: the definition of a composite, or else the operator."""
    if name == "npu_apply_adam_w":
        return updates.npu_apply_adam_w
    for operator in OPERATORS:
        if operator.schema.startswith(f"npu::{name}(") and not name.startswith("_"):
            return operator.definition if operator.composite else getattr(torch.ops.npu, name)
    return None
