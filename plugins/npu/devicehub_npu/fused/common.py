"""What the definitions share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """CANN computes half precision in float32, and rounds once."""
    if not tensor.is_floating_point():
        raise RuntimeError(f"The fused operators take floating-point tensors, not {tensor.dtype}.")
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def refuse_options(operator: str, **options: Any) -> None:
    """Raise for any of these arguments that was given."""
    for name, value in options.items():
        if value is not None and (isinstance(value, Tensor) or value):
            raise NotImplementedError(f"devicehub's {operator} does not have the option {name}.")


def check(operator: str, holds: Any, problem: str) -> None:
    if not holds:
        raise RuntimeError(f"{operator}: {problem}.")
