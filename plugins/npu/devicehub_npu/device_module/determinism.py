"""torch_npu's ways to switch torch's deterministic mode."""

from __future__ import annotations

from typing import Any

import torch

__all__ = [
    "disable_deterministic_with_backward",
    "enable_deterministic_with_backward",
    "set_deterministic_level",
]


class _Switch(torch.autograd.Function):
    """The backward pass meets the end of a region first, so there each switch is reversed."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, on: bool) -> torch.Tensor:
        context.on = on
        torch.use_deterministic_algorithms(on)
        return tensor

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        torch.use_deterministic_algorithms(not context.on)
        return gradients[0], None


def enable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    """Begins a deterministic region of the model, in both passes."""
    return _Switch.apply(tensor, True)


def disable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    """Ends a deterministic region of the model, in both passes."""
    return _Switch.apply(tensor, False)


def set_deterministic_level(level: int) -> None:
    if level not in (0, 1):
        raise ValueError(
            f"The level must be 0 (off) or 1 (the same results in every run), not {level!r}. "
            "CANN's stronger levels, which also hold between batch sizes, are not supported."
        )
    torch.use_deterministic_algorithms(bool(level))
