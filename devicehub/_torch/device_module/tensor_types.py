"""The legacy types of tensors and storages, such as ``FloatTensor`` and ``FloatStorage``."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from devicehub._torch.device_module.cards import card_device

KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
STORAGE_KINDS = (*KINDS, "ComplexDouble", "ComplexFloat")


class TensorType(type):
    dtype: torch.dtype

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor) and instance.type() == cls.__name__

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        return torch.empty(0, dtype=cls.dtype, device=card_device(device)).new(*args)

    def __repr__(cls) -> str:
        return f"<class '{cls.__name__}'>"


def create(device_type: str) -> dict[str, type]:
    module = f"torch.{device_type}"
    tensors = {f"{kind}Tensor": _tensor_type(module, f"{kind}Tensor") for kind in KINDS}
    storages = (_storage_type(module, f"{kind}Storage") for kind in STORAGE_KINDS)
    return tensors | {each.__name__: each for each in storages}


def _tensor_type(module: str, name: str) -> type:
    """``Tensor.type`` recognises a class by its name, which is therefore the full one."""
    members = {"dtype": getattr(torch, name).dtype, "layout": torch.strided, "is_sparse": False}
    return TensorType(f"{module}.{name}", (), members)


def _storage_type(module: str, name: str) -> type:
    """torch takes the device from the class's module."""

    def from_buffer(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"from_buffer: Not available for {module}.{name}, only for the CPU.")

    cpus = getattr(torch, name)
    members = {**vars(cpus), "__module__": module, "from_buffer": staticmethod(from_buffer)}
    return type(cpus)(name, cpus.__bases__, members)
