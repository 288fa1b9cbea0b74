"""Names the first wrong operator, and writes a script that reproduces it.

Importing this does not import torch, so that ``devicehub.use()`` can still come first.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from devicehub.parity.report import Report
from devicehub.parity.report.findings import Divergence, ParityError

if TYPE_CHECKING:
    from devicehub.parity.comparing import compare
    from devicehub.parity.replaying import replay
    from devicehub.parity.watching import watch

__all__ = ["Divergence", "ParityError", "Report", "compare", "replay", "watch"]

_HOMES = {"compare": "comparing", "replay": "replaying", "watch": "watching"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
