"""Lets a program that names its device run on the CPU, while libraries see no device at all.

This patches torch, so it is only for the worker process that makes the baseline.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import sys
from collections.abc import Iterator
from importlib import metadata
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import devicehub
from devicehub import registry


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


#: What programs commonly ask of ``torch.<device>``. Anything else fails, and so does the baseline.
DEVICE_MODULE = {
    **dict.fromkeys(["is_available", "is_initialized", "_is_in_bad_fork"], lambda: False),
    **dict.fromkeys(
        ["device_count", "current_device", "memory_allocated", "max_memory_allocated"],
        lambda *args: 0,
    ),
    **dict.fromkeys(
        ["set_device", "synchronize", "manual_seed", "manual_seed_all", "empty_cache"], _nothing
    ),
}


def _module(name: str) -> ModuleType:
    module = ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    return module


def _vendor_packages(device: str) -> set[str]:
    backends = metadata.entry_points(group="torch.backends")
    names = {entry.module.partition(".")[0] for entry in backends} - {"devicehub"}
    with contextlib.suppress(devicehub.ActivationError):  # The device need not be a plugin's.
        if folder := registry.load(device).devicehub_packages():
            names |= {path.stem for path in folder.iterdir() if path.stem.isidentifier()}
    return names - {"__pycache__"}


def _define_vendor_operators(device: str) -> None:
    if device in registry.installed() and (
        operators := registry.load(device).devicehub_operators()
    ):
        from devicehub._torch import vendor_operators

        vendor_operators.define(operators)


def _operator(device: str, name: str) -> Any:
    """The vendor's package has only its operators, which run by their definitions."""
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(getattr(torch.ops, device), name)


class _Redirect(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.absent: set[str] = set()

    def remove(self, device: str) -> torch.device:
        if device and device != "cpu" and device not in self.absent:
            self.absent.add(device)
            if not hasattr(torch, device):
                sys.modules[f"torch.{device}"] = _module(f"torch.{device}")
                setattr(torch, device, sys.modules[f"torch.{device}"])
            vars(getattr(torch, device)).update(DEVICE_MODULE)
            for kind in (torch.Tensor, torch.nn.Module):
                setattr(kind, device, lambda self, *args, **kwargs: self)
            for name in _vendor_packages(device):
                sys.modules[name] = _module(name)
                vars(sys.modules[name])["__getattr__"] = functools.partial(_operator, device)
            _define_vendor_operators(device)
        return torch.device("cpu")

    def place(self, value: Any) -> Any:
        named = isinstance(value, str | torch.device)
        return "cpu" if named and str(value).partition(":")[0] in self.absent else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: self.place(value) for name, value in (kwargs or {}).items()}
        if func is torch.device and args and self.place(args[0]) is not args[0]:
            return torch.device("cpu")
        return func(*map(self.place, args), **kwargs)


@contextlib.contextmanager
def cpu_in_place_of(device: str) -> Iterator[None]:
    redirect = _Redirect()
    redirect.remove(device)
    devicehub.use = lambda name=None, **options: redirect.remove(name or device)
    start_autocast = torch.autocast.__init__

    def autocast(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type in redirect.absent:
            device_type, dtype = "cpu", dtype or torch.float16
        start_autocast(self, device_type, dtype, *args, **kwargs)

    torch.autocast.__init__ = autocast  # type: ignore[method-assign]
    with redirect:
        yield
