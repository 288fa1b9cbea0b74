"""Storage formats. A format's number means something only to the plugin."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import torch

from devicehub import _bridge
from devicehub._torch import private


class Packing(NamedTuple):
    """The storage stands for a contiguous tensor of ``shape``, laid out as ``storage_shape``."""

    format: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    storage_shape: tuple[int, ...]


def packing(tensor: torch.Tensor) -> Packing | None:
    """How the tensor's storage is laid out, or None if it was never given a format."""
    fields = _bridge.packing(tensor)
    return Packing(*fields) if fields else None


def cast(tensor: torch.Tensor, format: int | None) -> torch.Tensor:
    """A contiguous copy in the given format; None is the base format."""
    if _is_being_recorded():
        return tensor.clone(memory_format=torch.contiguous_format)
    return _Cast.apply(tensor, format)


def cast_(tensor: torch.Tensor, format: int | None) -> torch.Tensor:
    """Convert the tensor's storage. Its views stay views, and no value changes."""
    if _is_being_recorded():
        return tensor
    if refusal := _bridge.convert_storage(tensor, format):
        _warn_unpacked(refusal)
    return tensor


def _is_being_recorded() -> bool:
    """A cast is no operator, so a graph would hold its result as a constant."""
    modes = private.TorchDispatchModeKey
    return any(private.get_dispatch_mode(mode) for mode in (modes.PROXY, modes.FAKE))


def _warn_unpacked(refusal: str) -> None:
    warnings.warn(f"The tensor stays in its base format: {refusal}.", stacklevel=3)


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, format: int | None) -> torch.Tensor:
        result, refusal = _bridge.cast_format(tensor, format)
        if refusal:
            _warn_unpacked(refusal)
        return result

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None
