"""The legacy tensor types, such as ``FloatTensor``."""

from __future__ import annotations

from typing import Any

import torch

from devicehub._torch.device_module.cards import card_device

KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


class TensorType(type):
    dtype: torch.dtype

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor) and instance.type() == cls.__name__

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        return torch.empty(0, dtype=cls.dtype, device=card_device(device)).new(*args)

    def __repr__(cls) -> str:
        return f"<class '{cls.__name__}'>"


def create(device_type: str) -> dict[str, TensorType]:
    """``Tensor.type`` recognises a class by its name, which is therefore the full one."""
    return {
        name: TensorType(
            f"torch.{device_type}.{name}",
            (),
            {"dtype": getattr(torch, name).dtype, "layout": torch.strided, "is_sparse": False},
        )
        for name in (f"{kind}Tensor" for kind in KINDS)
    }
