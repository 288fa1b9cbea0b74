"""The active plugin's compiler."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from devicehub._torch.compiling import programs
from devicehub.plugin import Compiler, Kernel

#: Both are set at activation.
compiler = Compiler()
find_decomposition: Callable[[str, str], Callable[..., Any] | None]


def adopt(given: Compiler, find: Callable[[str, str], Callable[..., Any] | None]) -> list[Kernel]:
    """Returns the kernel that runs what the plugin compiles, if it compiles."""
    global compiler, find_decomposition
    compiler = dataclasses.replace(given, operators=frozenset(given.operators))
    find_decomposition = find
    if not compiler.compile:
        return []
    programs.define()
    return [programs.kernel()]
