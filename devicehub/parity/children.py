"""Fresh interpreters that import what this one does."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Sequence

# `python -c` looks in the working directory first, which may be a clone with nothing built in it.
_START = """\
import sys; sys.path[:] = filter(None, sys.path)
import importlib, json
sys.path[:], module, name, arguments = json.loads(sys.argv.pop())
sys.exit(getattr(importlib.import_module(module), name)(*arguments))"""


def python_calling(
    function: Callable[..., int | None], *arguments: str | int, path: Sequence[str] | None = None
) -> list[str]:
    """A command that exits with the function's result. ``path`` stands in for ``sys.path``."""
    folders = list(map(os.fspath, sys.path if path is None else path))
    call = [folders, function.__module__, function.__name__, arguments]
    return [sys.executable, "-c", _START, json.dumps(call)]
