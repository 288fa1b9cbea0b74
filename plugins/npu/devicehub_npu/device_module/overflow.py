"""Overflow in half precision. An A2 gives infinities and NaN, where older chips set a flag."""

from __future__ import annotations

import math
from typing import Any

import torch

__all__ = ["is_support_inf_nan", "npu_check_overflow"]


def is_support_inf_nan() -> bool:
    return True


def npu_check_overflow(grad: torch.Tensor | float) -> bool:
    return not (grad.isfinite().all() if isinstance(grad, torch.Tensor) else math.isfinite(grad))


class GradScaler(torch.amp.GradScaler):
    """With ``dynamic=False`` the scale stays as it is. A step that overflows is still skipped."""

    def __init__(self, *args: Any, dynamic: bool = True, **kwargs: Any) -> None:
        super().__init__("npu", *args, **kwargs)
        self.dynamic = dynamic

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        super().update(self.get_scale() if new_scale is None and not self.dynamic else new_scale)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state and {**state, "dynamic": self.dynamic}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.dynamic = state_dict.get("dynamic", self.dynamic)
