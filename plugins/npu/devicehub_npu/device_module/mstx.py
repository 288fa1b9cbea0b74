"""``torch.npu.mstx``: named ranges, which appear in torch.profiler's trace."""

from __future__ import annotations

import itertools
import threading
from typing import Any

from torch.autograd.profiler import record_function


class _Thread(threading.local):
    def __init__(self) -> None:
        self.pushed: list[int] = []


_thread = _Thread()
_numbers = itertools.count(1)
_open: dict[int, record_function] = {}


class mstx:
    """Ranges are the host's, so their streams and domains are accepted without effect."""

    @staticmethod
    def mstx_range(message: str, stream: Any = None, domain: str = "default") -> record_function:
        """A decorator, and a context."""
        return record_function(message)

    @staticmethod
    def mark(message: str, stream: Any = None, domain: str = "default") -> None:
        mstx.range_end(mstx.range_start(message))

    @staticmethod
    def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
        number = next(_numbers)
        _open[number] = record_function(message).__enter__()
        return number

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if range_id not in _open:
            raise ValueError(f"No range with the number {range_id} is open.")
        _open.pop(range_id).__exit__(None, None, None)

    @staticmethod
    def range_push(message: str, stream: Any = None, domain: str = "default") -> int:
        """Returns the range's depth, from 0."""
        _thread.pushed.append(mstx.range_start(message))
        return len(_thread.pushed) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """Returns the range's depth, or -1 if none is open."""
        if not _thread.pushed:
            return -1
        mstx.range_end(_thread.pushed.pop())
        return len(_thread.pushed)
