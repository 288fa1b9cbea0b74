"""Ascend's own switches in ``torch.npu``."""

from __future__ import annotations

from devicehub.plugin import forget_plans
from devicehub_npu import library

HF32_MANTISSA_BITS = 10
MATMULS = ("mm", "bmm", "addmm", "baddbmm", "addbmm", "addmv", "mv")
CONVOLUTIONS = ("convolution", "convolution_backward")


class Config:
    __slots__ = ("allow_internal_format",)

    def __init__(self) -> None:
        #: False makes ``npu_format_cast`` keep tensors in their base format.
        self.allow_internal_format = True


class Hf32Switch:
    """Lets the matrix unit round float32 inputs to HF32."""

    __slots__ = ("_allowed",)

    def __init__(self, *, allowed: bool) -> None:
        self._allowed = allowed

    @property
    def allow_hf32(self) -> bool:
        return self._allowed

    @allow_hf32.setter
    def allow_hf32(self, allowed: bool) -> None:
        self._allowed = bool(allowed)
        library.allow_hf32(matmul=matmul.allow_hf32, convolution=conv.allow_hf32)
        forget_plans()


config = Config()
matmul = Hf32Switch(allowed=False)
conv = Hf32Switch(allowed=True)


def mantissa_bits() -> dict[str, int]:
    rounded = MATMULS * matmul.allow_hf32 + CONVOLUTIONS * conv.allow_hf32
    return {f"aten::{name}": HF32_MANTISSA_BITS for name in rounded}


def current_precision(switch: str) -> int | None:
    """Read from ``torch.npu``, which may be the genuine torch_npu's."""
    import torch

    allowed = getattr(torch.get_device_module("npu"), switch).allow_hf32
    return HF32_MANTISSA_BITS if allowed else None
