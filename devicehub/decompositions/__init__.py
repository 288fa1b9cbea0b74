"""Operators written in other operators, for calls that the plugin has no kernel for.

A decomposition runs on trial: it is abandoned, and the call goes to the CPU whole, at the first
operator in it that would fall back. So it must write to its arguments last. It gets the schema's
arguments, returns ``NotImplemented`` for a call that it does not cover, and leaves result dtypes,
strides and aliasing to the core.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

import torch

from devicehub.decompositions.recurrent import install_recurrent_cells
from devicehub.decompositions.table import DENSE, SPARSE
from devicehub.plugin import Decomposition

__all__ = ["find", "install_recurrent_cells", "set_plugins_own"]

_plugins_own: list[Decomposition] = []


def set_plugins_own(decompositions: Iterable[Decomposition]) -> None:
    _plugins_own[:] = decompositions


def find(op: str, sparse: bool) -> Callable[..., Any] | None:
    """The plugin's decompositions of ``op`` and then the core's, as one function."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    if sparse:
        candidates = SPARSE[op]
    else:
        candidates = [own.function for own in _plugins_own if own.op == op] + DENSE[op]

    def decompose(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            for candidate in candidates:
                result = candidate(*args, **kwargs)
                if result is not NotImplemented:
                    return result
        return NotImplemented

    return decompose if candidates else None
