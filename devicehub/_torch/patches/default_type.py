"""``torch.set_default_tensor_type``, which knows only the tensor types that torch itself made."""

from __future__ import annotations

import functools
import pkgutil
from typing import Any

import torch

from devicehub._torch.device_module import cards
from devicehub._torch.device_module.tensor_types import TensorType

_is_default = False


def install(device_type: str) -> None:
    torchs = torch.set_default_tensor_type

    @functools.wraps(torchs)
    def set_default_tensor_type(kind: Any, /) -> None:
        global _is_default
        kind = pkgutil.resolve_name(kind) if isinstance(kind, str) else kind
        is_ours = isinstance(kind, TensorType)
        torchs(getattr(torch, kind.__name__.rpartition(".")[2]) if is_ours else kind)
        if is_ours:
            names = vars(torch)
            names["Storage"] = getattr(names[device_type], names["Storage"].__name__)
            _redirect_constructor()
        if is_ours or _is_default:
            torch.set_default_device(device_type if is_ours else None)
        _is_default = is_ours

    torch.set_default_tensor_type = set_default_tensor_type


@functools.cache
def _redirect_constructor() -> None:
    """``torch.Tensor(...)`` follows the default type, and ignores the default device."""
    torchs = torch.Tensor.__new__

    def new(cls: type[torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        if not _is_default or (args and isinstance(args[0], torch.Tensor)):
            return torchs(cls, *args, **kwargs)
        return torchs(cls, torch.empty(0, device=cards.device_type()).new(*args, **kwargs))

    torch.Tensor.__new__ = staticmethod(new)  # type: ignore[method-assign, assignment]
