"""What a storage holds on a device with typed buffers."""

from __future__ import annotations

import threading
from typing import Any

import torch

from devicehub.plugin import Buffers

#: Held while cells are used. Two threads may write different parts of one storage, and each write
#: replaces the whole buffer.
lock = threading.RLock()


class Cell:
    """A storage's current contents: nothing yet, bytes on the host, or the plugin's buffer."""

    __slots__ = ("buffer", "card", "dtype", "shared", "size", "staged")

    def __init__(self, card: int, size: int) -> None:
        self.card, self.size = card, size
        self.hold(None, None)

    def hold(self, buffer: Any, dtype: torch.dtype | None) -> None:
        self.buffer, self.dtype = buffer, dtype
        #: Bytes have no dtype, so they wait here until an operator gives them one.
        self.staged: bytearray | None = None
        #: Another cell may have the same buffer, which then must not be donated.
        self.shared = False

    def share(self, other: Cell) -> None:
        self.hold(other.buffer, other.dtype)
        self.shared = other.shared = True

    def settle(self, buffers: Buffers, dtype: torch.dtype) -> None:
        """Upload the staged bytes, as ``dtype`` if every one of them is kept so."""
        assert self.staged is not None
        if self.size % dtype.itemsize or (
            dtype == torch.bool and self.staged.translate(None, b"\0\1")
        ):
            dtype = torch.uint8
        self.hold(buffers.upload(self.card, memoryview(self.staged), dtype), dtype)


#: A cell, and a byte offset into it.
Place = tuple[Cell, int]
