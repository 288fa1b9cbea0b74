"""A call's arguments copied to one device, in buffers that can be inspected afterwards."""

from __future__ import annotations

import math
from typing import Any

import torch

from devicehub import _bridge
from devicehub.suite.samples.sample import Sample
from devicehub.verdict import identical
from devicehub.verdict.reference import Window, is_plain

CPU = torch.device("cpu")


class Placement:
    def __init__(self, call: Sample, device: torch.device) -> None:
        self.call = call
        self.device = (
            torch.device(device.type, call.card) if call.card and device != CPU else device
        )
        #: Whether any buffer took the call's format.
        self.packed = False
        self.buffers = [self._copy(window, elements) for window, elements in call.memory]
        twins: dict[int, torch.Tensor] = {}
        for (window, _), buffer in zip(call.memory, self.buffers, strict=True):
            twins |= window.views(buffer)
        self.leaves = [
            twins[id(leaf)] if position in call.operands else self._other(position, leaf)
            for position, leaf in enumerate(call.leaves)
        ]

    def _copy(self, window: Window, elements: torch.Tensor) -> torch.Tensor:
        buffer = elements.to(self.device, copy=True)
        if self.call.format is None or self.device == CPU or not buffer.numel():
            return buffer
        row = window.tensors[0].shape[1:]
        if window.tensors[0].dim() and buffer.numel() % math.prod(row) == 0:
            buffer = buffer.view(-1, *row)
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
        return self.call.run(self.leaves)

    def writes(self) -> tuple[set[int], bool]:
        """The positions of operands whose buffers changed, and whether a guard element did."""
        written: set[int] = set()
        overrun = False
        for (window, elements), buffer in zip(self.call.memory, self.buffers, strict=True):
            before, after = elements.reshape(-1), buffer.cpu().reshape(-1)
            if identical(before, after):
                continue
            inside = set(map(id, window.tensors))
            positions = {i for i, tensor in self.call.operands.items() if id(tensor) in inside}
            written |= positions
            if all(self.leaves[i].numel() == self.call.leaves[i].numel() for i in positions):
                outside = torch.ones(before.shape, dtype=torch.bool)
                for view in window.views(outside).values():
                    outside.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(0)
                # As bytes, since torch cannot index every dtype.
                was, now = (x.view(torch.uint8).view(len(x), -1)[outside] for x in (before, after))
                overrun |= not torch.equal(was, now)
        return written, overrun

    def aliases(self, results: list[torch.Tensor]) -> list[bool]:
        """For each result, whether it shares memory with an operand."""
        storages = {self.leaves[i].untyped_storage()._cdata for i in self.call.operands}
        return [
            is_plain(result) and result.numel() > 0 and result.untyped_storage()._cdata in storages
            for result in results
        ]
