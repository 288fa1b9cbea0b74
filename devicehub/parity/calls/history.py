"""Finds a tensor that has changed between the call that wrote it and one that reads it."""

from __future__ import annotations

import gc
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from devicehub.parity.report.findings import Site
from devicehub.verdict.tensors import is_plain

#: A storage has a checksum for each of this many parts.
PARTS = 64
#: How many calls back a suspect is looked for, and how many are named.
RECENT, MOST_SUSPECTS = 4096, 3


@dataclass(frozen=True)
class Write:
    index: int
    op: str
    site: Site
    start: int
    stop: int

    def __str__(self) -> str:
        return f"{self.op} (call {self.index}, {self.site})"


@dataclass(frozen=True)
class Change:
    """``share`` of a tensor's parts differ from what ``write`` left. The nearest suspect leads."""

    write: Write
    share: float
    suspects: list[Write]


def checksums(data: torch.Tensor) -> Any:
    """Of the widest words that fit."""
    raw = data.view(torch.uint8).numpy()
    words = raw.view(f"u{min(len(raw) & -len(raw), 8)}")
    return numpy.add.reduceat(words, numpy.arange(0, len(words), len(words) // PARTS + 1))


def _whole(tensor: Any, copy: Any) -> bool:
    """Whether a contiguous copy on the CPU holds all of the tensor's storage."""
    plain = isinstance(tensor, torch.Tensor) and is_plain(tensor) and is_plain(copy)
    return plain and 0 < copy.nbytes == tensor.untyped_storage().nbytes()


def may_be_written_unseen(change: Change, on_plugin: bool) -> bool:
    """Other threads are not watched. A graph's replay makes no calls, nor does an extension."""
    if change.share > 0.5 and (threading.active_count() > 1 or not on_plugin):
        return True
    if not on_plugin and "triton" in sys.modules:
        return True
    graphs = (kind for kind in map(type, gc.get_objects()) if kind.__name__.endswith("Graph"))
    return any(hasattr(kind, "replay") for kind in graphs)


class History:
    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Write, Any] | None]
        self._known = weakref.WeakKeyDictionary()
        self._recent: deque[Write] = deque(maxlen=RECENT)

    def note(self, tensor: Any, copy: Any, index: int, op: str, site: Site) -> None:
        """A call has written the tensor, and left ``copy`` in the memory that was downloaded."""
        if not (isinstance(tensor, torch.Tensor) and is_plain(tensor) and tensor.numel()):
            return
        storage = tensor.untyped_storage()
        start = tensor.data_ptr()
        self._recent.append(write := Write(index, op, site, start, start + tensor.nbytes))
        if self._known.pop(storage, True) is None:
            self._known[storage] = None
        elif _whole(tensor, copy):
            self._known[storage] = write, checksums(copy)

    def is_known(self, tensor: torch.Tensor) -> bool:
        return is_plain(tensor) and bool(self._known.get(tensor.untyped_storage()))

    def change(self, tensor: torch.Tensor, copy: torch.Tensor) -> Change | None:
        """How a call's input differs from what was last written there."""
        known = self._known.get(tensor.untyped_storage()) if _whole(tensor, copy) else None
        if known is None:
            return None
        if (now := checksums(copy)).tobytes() == known[1].tobytes() or now.shape != known[1].shape:
            return None
        write, before = self._known.pop(tensor.untyped_storage()) or known
        later = [each for each in self._recent if each.index > write.index]

        def distance(other: Write) -> int:
            # An overrun comes from just below, and reused memory from the very same place. A kernel
            # may also have kept a pointer to its own earlier result.
            gap = max(write.start - other.stop, 4 * (other.start - write.stop), 0)
            return min(gap, 1) if other.op == write.op else gap

        later.sort(key=distance)
        calls = list({each.index: each for each in later}.values())
        return Change(write, float((now != before).mean()), calls[:MOST_SUSPECTS])

    def forget(self, values: Iterable[Any], for_good: bool = False) -> None:
        """``for_good`` is for a collective's tensors, which it may write at any later time."""
        for value in values:
            if isinstance(value, torch.Tensor) and is_plain(value):
                storage = value.untyped_storage()
                if self._known.pop(storage, True) is None or for_good:
                    self._known[storage] = None

    def clear(self) -> None:
        for storage in [storage for storage, known in self._known.items() if known]:
            del self._known[storage]
