"""``torch.amp`` with the device type filled in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from devicehub._torch.device_module.cards import device_type

# The others are under ``amp`` alone, as with CUDA.
__all__ = [
    "get_autocast_dtype",
    "is_autocast_enabled",
    "set_autocast_dtype",
    "set_autocast_enabled",
]


class autocast(torch.amp.autocast):
    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__(device_type(), dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(device_type(), *args, **kwargs)


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, cast_inputs: torch.dtype | None = None
) -> Any:
    return torch.amp.custom_fwd(fwd, device_type=device_type(), cast_inputs=cast_inputs)


def custom_bwd(bwd: Callable[..., Any]) -> Any:
    return torch.amp.custom_bwd(bwd, device_type=device_type())


def is_autocast_enabled() -> bool:
    return torch.is_autocast_enabled(device_type())


def set_autocast_enabled(enabled: bool) -> None:
    torch.set_autocast_enabled(device_type(), enabled)


def get_autocast_dtype() -> torch.dtype:
    return torch.get_autocast_dtype(device_type())


def set_autocast_dtype(dtype: torch.dtype) -> None:
    torch.set_autocast_dtype(device_type(), dtype)
