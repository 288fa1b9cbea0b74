"""Where the core's decompositions are listed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

DENSE: defaultdict[str, list[Callable[..., Any]]] = defaultdict(list)
SPARSE: defaultdict[str, list[Callable[..., Any]]] = defaultdict(list)


def decomposes(*ops: str, sparse: bool = False) -> Callable[[Function], Function]:
    """Register a function for overloads such as ``"relu"`` or ``"add.Tensor"``.

    The functional overload also serves the in-place and ``out=`` ones.
    """

    def register(function: Function) -> Function:
        for op in ops:
            (SPARSE if sparse else DENSE)[f"aten::{op}"].append(function)
        return function

    return register
