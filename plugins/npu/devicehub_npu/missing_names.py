"""The error for a name of torch_npu's that the stand-in lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn


def getattr_for(module: str) -> Callable[[str], NoReturn]:
    """A ``__getattr__`` for the module."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(
            f"devicehub's stand-in for torch_npu does not have {module}.{name}; "
            "docs/torch_npu.md lists what it has."
        )

    return refuse
