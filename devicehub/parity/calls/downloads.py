"""Copies to the CPU. They are most of what checking costs, and fresh pages most of a large one."""

from __future__ import annotations

import threading
import weakref

import numpy
import torch

from devicehub.verdict.tensors import identical, is_plain

LARGE = 1 << 20
ALIGNMENT = 64


class _Blocks:
    """Host memory that is used again once no tensor refers to it."""

    def __init__(self) -> None:
        self._free: list[numpy.ndarray] = []
        self._lock = threading.Lock()

    def take(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        size = count * dtype.itemsize
        with self._lock:
            free = self._free
            fitting = [i for i, block in enumerate(free) if block.size >= size + ALIGNMENT]
            if fitting:
                block = free.pop(min(fitting, key=lambda i: free[i].size))
            else:
                free.clear()  # So no more is ever held than was in use at once.
                block = numpy.empty(size + ALIGNMENT, numpy.uint8)
        aligned = block[-block.ctypes.data % ALIGNMENT :][:size]
        weakref.finalize(aligned, free.append, block)
        return torch.from_numpy(aligned).view(dtype)

    def release(self) -> None:
        with self._lock:
            self._free = []


blocks = _Blocks()


def _is_large(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and tensor.numel() * tensor.element_size() >= LARGE


def download(tensor: torch.Tensor) -> torch.Tensor:
    """A flat copy of a contiguous tensor, or a plain copy of one without strides."""
    if _is_large(tensor):
        flat = blocks.take(tensor.numel(), tensor.dtype)
        flat.view(tensor.shape).copy_(tensor)
        return flat
    copy = tensor.detach().to("cpu", copy=True)
    return copy.as_strided((copy.numel(),), (1,)) if is_plain(copy) else copy


def download_if_changed(tensor: torch.Tensor, earlier: torch.Tensor) -> torch.Tensor:
    """``earlier`` itself if it still holds. Looks piece by piece, which stays in the cache."""
    if not _is_large(tensor):
        return download(tensor)
    count = LARGE // tensor.element_size()
    piece = torch.empty(count, dtype=tensor.dtype, device="cpu")
    for now, then in zip(tensor.view(-1).split(count), earlier.split(count), strict=True):
        if not identical(piece[: now.numel()].copy_(now), then):
            return download(tensor)
    return earlier
