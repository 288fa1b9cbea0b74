"""A call's arguments copied to one device, in buffers that can be inspected afterwards."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any

import torch

from devicehub import _bridge
from devicehub._torch.compiled_calls import CompilingEachCall
from devicehub.suite.samples.sample import Sample
from devicehub.verdict.snapshot import Memory, View, stray_writes
from devicehub.verdict.tensors import CPU, identical, is_inexact, is_plain


class Placement:
    def __init__(self, call: Sample, device: torch.device) -> None:
        self.call = call
        self.device = (
            torch.device(device.type, call.card) if call.card and device != CPU else device
        )
        #: Whether any buffer took the call's format.
        self.packed = False
        memories, views = call.snapshot
        self.buffers = [self._copy(position, memory) for position, memory in enumerate(memories)]
        twins = {id(call.leaves[position]): v.of(self.buffers) for position, v in views.items()}
        self.leaves = [
            twins[id(leaf)] if position in views else self._other(position, leaf)
            for position, leaf in enumerate(call.leaves)
        ]

    def _views_in(self, memory: int) -> dict[int, View]:
        return {i: view for i, view in self.call.snapshot[1].items() if view.memory == memory}

    def _copy(self, position: int, memory: Memory) -> torch.Tensor:
        buffer = memory.data.to(self.device, copy=True)
        if self.call.format is None or self.device == CPU or not buffer.numel():
            return buffer
        shape = next(iter(self._views_in(position).values())).shape
        if shape and buffer.numel() % math.prod(shape[1:]) == 0:
            buffer = buffer.view(-1, *shape[1:])
        buffer, refusal = _bridge.cast_format(buffer, self.call.format)
        self.packed |= not refusal
        return buffer

    def _other(self, position: int, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and not leaf.is_meta:
            return leaf.detach().to(CPU if position in self.call.host else self.device, copy=True)
        if isinstance(leaf, str | torch.device) and str(leaf) == "cpu":
            return self.device
        return leaf

    def run(self) -> Any:
        if not self.call.compiled or self.device == CPU:
            return self.call.run(self.leaves)
        with self.compiling:
            return self.call.run(self.leaves)

    @functools.cached_property
    def compiling(self) -> CompilingEachCall:
        return CompilingEachCall(self.device)

    def run_on_nearby_values(self) -> None:
        """Then put the real values back. A kernel must keep nothing of its operands."""
        pairs = list(zip(self.buffers, self.call.snapshot[0], strict=True))
        for buffer, memory in pairs:
            buffer.copy_(memory.data * (1 - 2.0**-7) if is_inexact(buffer) else memory.data)
        with contextlib.suppress(Exception):
            # Through views of their own, since the call may resize its operands.
            views = self.call.snapshot[1]
            self.call.run(
                views[i].of(self.buffers) if i in views else leaf
                for i, leaf in enumerate(self.leaves)
            )
        for buffer, memory in pairs:
            buffer.copy_(memory.data)

    def writes(self) -> tuple[set[int], bool]:
        """The positions of operands whose buffers changed, and whether a guard element did."""
        written: set[int] = set()
        overrun = False
        for position, memory in enumerate(self.call.snapshot[0]):
            before, after = memory.data.reshape(-1), self.buffers[position].cpu().reshape(-1)
            if not identical(before, after):
                views = self._views_in(position)
                written |= views.keys()
                if all(self.leaves[i].numel() == self.call.leaves[i].numel() for i in views):
                    overrun |= bool(stray_writes(before, after, views.values()))
        return written, overrun

    def aliases(self, results: list[torch.Tensor]) -> list[bool]:
        """For each result, whether it shares memory with an operand."""
        storages = {self.leaves[i].untyped_storage() for i in self.call.operands}
        return [
            is_plain(result) and result.numel() > 0 and result.untyped_storage() in storages
            for result in results
        ]
