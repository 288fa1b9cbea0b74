"""Handles, by which another process gets an alias of a storage or tensor."""

from __future__ import annotations

import torch

from devicehub import _bridge
from devicehub._torch.device_module import cards


def share_storage(storage: torch.UntypedStorage) -> bytes | None:
    return _bridge.share_storage(storage) if storage.nbytes() else None


def open_storage(card: cards.DeviceLike, handle: bytes | None) -> torch.UntypedStorage:
    if handle is None:
        return torch.UntypedStorage(0, device=cards.card_device(card))
    return _bridge.open_storage(cards.card_index(card), handle)


def rebuild_tensor(
    tensor_cls: type[torch.Tensor],
    tensor_size: torch.Size,
    tensor_stride: tuple[int, ...],
    tensor_offset: int,
    storage_cls: type,
    dtype: torch.dtype,
    storage_device: cards.DeviceLike,
    storage_handle: bytes | None,
    storage_size_bytes: int,
    storage_offset_bytes: int,
    requires_grad: bool,
    ref_counter_handle: None = None,
    ref_counter_offset: int = 0,
    event_handle: None = None,
    event_sync_required: bool = False,
) -> torch.Tensor:
    """The arguments are those of CUDA's handles, since programs replace the card by its position.

    ``storage_handle`` holds all that concerns the memory.
    """
    storage = open_storage(storage_device, storage_handle)
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    tensor.set_(storage, tensor_offset, tensor_size, tensor_stride)
    if tensor_cls is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)
