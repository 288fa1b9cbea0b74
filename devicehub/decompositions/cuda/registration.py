"""Registers the calls that would otherwise never reach the core's search for a decomposition."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from devicehub import _bridge
from devicehub._torch import private
from devicehub.decompositions.cuda import dtypes, recurrent

_CELLS = {"_thnn_fused_lstm_cell": recurrent.lstm_cell, "_thnn_fused_gru_cell": recurrent.gru_cell}
_TRANSFORMS = [
    f"fft_{kind}fft{rank}" for kind in ("", "i", "r", "ir", "h", "ih") for rank in ("", "2", "n")
]

_library = torch.library.Library("aten", "IMPL")


def _register_above_autograd(name: str, function: Callable[..., Any]) -> None:
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl(name, function, key)


def install() -> None:
    for op, listed in dtypes.DTYPES.items():
        _bridge.add_cuda_dtypes(op, listed)
    # torch refuses these half precision by the device's name, before it calls the device.
    for name in _TRANSFORMS:
        _register_above_autograd(name, functools.partial(dtypes.fourier_transform, name))
    # Where the plugin has no kernel, a cell gets its gradient from the operators in it.
    for name, cell in _CELLS.items():
        if not private.dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "PrivateUse1"):
            _register_above_autograd(name, cell)
