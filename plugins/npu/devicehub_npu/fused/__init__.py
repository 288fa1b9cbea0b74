"""torch_npu's fused operators in plain PyTorch. Their kernels are ``csrc/kernels/fused_*.cpp``.

Where torch_npu's operator has more arguments than CANN's, a composite checks them and calls an
inner operator, whose name starts with an underscore.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from devicehub_npu.fused import updates

_MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(__path__, f"{__name__}.")
    if module.name != f"{__name__}.genuine"
]
OPERATORS = [operator for module in _MODULES for operator in getattr(module, "OPERATORS", ())]


def _overloads(name: str) -> Any:
    """The operator, but with a composite ``out`` as its definition, which skips one dispatch."""
    found = getattr(torch.ops.npu, name)
    for operator in OPERATORS:
        if operator.composite and operator.schema.startswith(f"npu::{name}.out("):

            def call(*args: Any, **kwargs: Any) -> Any:
                return found(*args, **kwargs)

            call.__name__ = call.__qualname__ = name
            vars(call).update(default=found.default, out=operator.definition)
            return call
    return found


def function(name: str) -> Callable[..., Any] | None:
    """What ``torch_npu.<name>`` is: the definition of a composite, or else the operator."""
    if name in ("npu_apply_adam_w", "npu_bert_apply_adam"):
        return getattr(updates, name)
    for operator in OPERATORS if name.startswith(("npu_", "_npu_")) else ():
        if operator.schema.startswith((f"npu::{name}(", f"npu::{name}.", f"atb::{name}(")):
            return operator.definition if operator.composite else _overloads(name)
    return None
