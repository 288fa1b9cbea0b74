"""Pools that keep some tensors' memory apart from the rest."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from devicehub import _bridge
from devicehub._torch.device_module.cards import DeviceLike, card_index, current_device
from devicehub._torch.device_module.snapshots import memory_snapshot


def _release(cards: list[int], number: int) -> None:
    for card in cards:
        _bridge.release_pool(card, number)
        _bridge.empty_pool(card, number)


class MemPool:
    """Its memory serves only ``use_mem_pool`` and graphs, and stays reserved until it is deleted.

    With ``use_on_oom`` it also serves a request that would otherwise fail, and with ``no_split``
    each of its segments holds one tensor.
    """

    def __init__(
        self, allocator: None = None, use_on_oom: bool = False, no_split: bool = False
    ) -> None:
        if allocator is not None:
            raise NotImplementedError("A pool takes no allocator: the plugin provides all memory.")
        self.id = 0, _bridge.new_graph_pool()
        self._options = no_split, use_on_oom
        self._cards: list[int] = []
        self.hold_on(current_device())
        weakref.finalize(self, _release, self._cards, self.id[1]).atexit = False

    def hold_on(self, card: int) -> None:
        if card not in self._cards:
            _bridge.retain_pool(card, self.id[1])
            _bridge.configure_pool(card, self.id[1], *self._options)
            self._cards.append(card)

    def use_count(self) -> int:
        """This object, and each graph and ``use_mem_pool`` that has the pool."""
        return 1 + sum(_bridge.pool_holders(card, self.id[1]) - 1 for card in self._cards)

    def snapshot(self, include_traces: bool = True) -> list[dict[str, Any]]:
        return memory_snapshot(self.id, include_traces)


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: DeviceLike = None) -> Iterator[None]:
    """This thread's tensors on the card come from the pool, but for those of a graph's capture."""
    if _bridge.thread_is_capturing():
        raise RuntimeError("A capture has one pool: give it this one, as pool=pool.id.")
    card, number = card_index(device), pool.id[1]
    pool.hold_on(card)
    _bridge.retain_pool(card, number)
    before = _bridge.exchange_pool(card, number)
    try:
        yield
    finally:
        _bridge.exchange_pool(card, before)
        _bridge.release_pool(card, number)
