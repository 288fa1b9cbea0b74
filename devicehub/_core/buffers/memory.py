"""The allocator that the rest of the core sees: a cell for each storage, and copies of bytes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from devicehub._core.buffers.cells import Cell, Place, lock
from devicehub._core.buffers.programs import Program, Runtime
from devicehub._core.buffers.views import contiguous
from devicehub.plugin import Allocator, Card, Declined

#: Up to this many bytes, moving a whole buffer costs less than compiling a program to cut it.
_SMALL = 1 << 16


@functools.lru_cache(256)
def _mover(runtime: Runtime, dtype: torch.dtype, size: int) -> Program:
    views = [contiguous(dtype, (size // dtype.itemsize,))]
    return Program(runtime, lambda _, operands, __: operands, views, views)


class Memory(Allocator):
    def __init__(self, runtime: Runtime, cards: Sequence[Card]) -> None:
        self.runtime, self.cards = runtime, cards

    def allocate(self, card: int, size: int) -> Cell:
        if size > self.cards[card].total_memory:
            raise MemoryError
        return Cell(card, size)

    def upload(self, cell: Cell, offset: int, data: memoryview, stream: Any) -> None:
        with lock:
            if len(data) == cell.size:
                cell.hold(None, None)
                cell.staged = bytearray(data)
            elif cell.buffer is None or cell.size <= _SMALL:
                self._staged(cell)[offset : offset + len(data)] = data
            else:
                part = Cell(cell.card, len(data))
                part.staged = bytearray(data)
                self._move((cell, offset), (part, 0), len(data))

    def download(self, cell: Cell, offset: int, data: memoryview, stream: Any) -> None:
        size = len(data)
        with lock:
            if cell.buffer is not None and cell.size > 2 * size + _SMALL:
                part = Cell(cell.card, size)
                self._move((part, 0), (cell, offset), size)
                cell, offset = part, 0
            data[:] = self._bytes(cell)[offset : offset + size]

    def copy(
        self, to: Cell, to_offset: int, source: Cell, source_offset: int, size: int, stream: Any
    ) -> None:
        with lock:
            if source.staged is not None:
                data = memoryview(source.staged)[source_offset : source_offset + size]
                self.upload(to, to_offset, data, stream)
            elif size == to.size == source.size:
                to.share(source)
            elif source.buffer is not None:
                self._move((to, to_offset), (source, source_offset), size)

    def _bytes(self, cell: Cell) -> memoryview:
        if cell.buffer is None:
            return memoryview(cell.staged or bytes(cell.size))
        return memoryview(self.runtime.buffers.download(cell.buffer)).cast("B")

    def _staged(self, cell: Cell) -> bytearray:
        staged = cell.staged
        if staged is None:
            staged = bytearray(self._bytes(cell))
            cell.hold(None, None)
            cell.staged = staged
        return staged

    def _move(self, to: Place, source: Place, size: int) -> None:
        dtype = source[0].dtype or to[0].dtype
        fits = dtype and not (to[1] | source[1] | size) % dtype.itemsize
        # Bytes from the host may be no bools.
        if not dtype or not fits or (dtype == torch.bool and source[0].dtype is None):
            dtype = torch.uint8
        try:
            _mover(self.runtime, dtype, size).run(to[0].card, [source, to])
        except Declined:
            data = bytes(self._bytes(source[0])[source[1] : source[1] + size])
            self._staged(to[0])[to[1] : to[1] + size] = data
