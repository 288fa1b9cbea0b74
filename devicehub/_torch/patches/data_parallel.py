"""The copies between cards behind ``nn.DataParallel``, which torch has only for CUDA."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from devicehub._torch.device_module.cards import card_device


def _broadcast(tensor: Tensor, cards: Sequence[int]) -> list[Tensor]:
    return [tensor.to(card_device(card)) for card in cards]


def _broadcast_out(tensor: Tensor, out: Sequence[Tensor]) -> list[Tensor]:
    return [each.copy_(tensor) for each in out]


def _broadcast_coalesced(
    tensors: Sequence[Tensor], cards: Sequence[int], buffer_size: int
) -> list[list[Tensor]]:
    if any(tensor.device != card_device(cards[0]) for tensor in tensors):
        raise RuntimeError(f"All tensors must be on the first device, {card_device(cards[0])}.")
    return [[tensor.to(card_device(card)) for tensor in tensors] for card in cards]


def _on(streams: Sequence[torch.Stream | None] | None, position: int) -> Any:
    return (streams and streams[position]) or contextlib.nullcontext()


def _scatter(
    tensor: Tensor, cards: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any
) -> list[Tensor]:
    if sizes is not None and len(sizes) != len(cards):
        raise RuntimeError(f"There are {len(sizes)} chunk sizes for {len(cards)} devices.")
    chunks = tensor.chunk(len(cards), dim) if sizes is None else tensor.split(list(sizes), dim)
    results = []
    for position, chunk in enumerate(chunks):
        with _on(streams, position):
            results.append(chunk.to(card_device(cards[position]), non_blocking=True))
    return results


def _scatter_out(tensor: Tensor, out: Sequence[Tensor], dim: int, streams: Any) -> list[Tensor]:
    for position, chunk in enumerate(tensor.split([each.shape[dim] for each in out], dim)):
        with _on(streams, position):
            out[position].copy_(chunk, non_blocking=True)
    return list(out)


def _gather(tensors: Sequence[Tensor], dim: int, card: int | None) -> Tensor:
    device = torch.device("cpu") if card == -1 else card_device(card)
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def _gather_out(tensors: Sequence[Tensor], out: Tensor, dim: int) -> Tensor:
    return out.copy_(torch.cat([tensor.to(out.device) for tensor in tensors], dim))


def _unless_cuda(ours: Callable[..., Any], cudas: Callable[..., Any]) -> Callable[..., Any]:
    def choose(*args: Any) -> Any:
        leaves = torch.utils._pytree.tree_leaves(args)
        return (cudas if any(getattr(leaf, "is_cuda", False) for leaf in leaves) else ours)(*args)

    return choose


def install(device_type: str) -> None:
    copies: list[Callable[..., Any]] = [_broadcast, _broadcast_out, _broadcast_coalesced]
    copies += [_scatter, _scatter_out, _gather, _gather_out]
    for ours in copies:
        cudas = getattr(torch._C, ours.__name__, None)
        setattr(torch._C, ours.__name__, _unless_cuda(ours, cudas) if cudas else ours)
