"""Tensors for other processes. Where the plugin can share memory, they arrive as aliases. Elsewhere
a queue or a pipe carries a copy, and whatever promises an alias is refused.
"""

from __future__ import annotations

import atexit
import functools
import warnings
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from devicehub import _bridge
from devicehub._torch import imports
from devicehub._torch.device_module import handles

#: Storages on which the program has called ``share_memory_``. That is harmless until one is sent.
_meant_to_be_shared: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def _refuse(what: str, device: torch.device, reason: Exception) -> RuntimeError:
    return RuntimeError(
        f"The memory of {device} cannot be shared between processes, as {what} asks: {reason}. "
        "Share a CPU tensor, or send a copy through a queue."
    )


def _upload(host: torch.UntypedStorage, device: str) -> torch.UntypedStorage:
    return torch.UntypedStorage(host.nbytes(), device=device).copy_(host)


def _warn_of_loans() -> None:
    if count := _bridge.storages_in_use_elsewhere():
        warnings.warn(
            f"This process is ending while others use {count} of its device storages, whose memory "
            "may end with it. Keep the sender alive until they have dropped them.",
            stacklevel=1,
        )


def install(device_type: str) -> None:
    reduce_storage, reduce_tensor = reductions.reduce_storage, reductions.reduce_tensor
    share = torch.UntypedStorage.share_memory_

    def send_storage(storage: torch.UntypedStorage) -> Any:
        if storage.device.type != device_type:
            return reduce_storage(storage)
        try:
            return handles.open_storage, (storage.device.index, handles.share_storage(storage))
        except NotImplementedError as reason:
            if storage in _meant_to_be_shared:
                raise _refuse("share_memory_()", storage.device, reason) from None
        return _upload, (storage.cpu(), str(storage.device))

    @functools.wraps(reduce_tensor)
    def make_handle(tensor: torch.Tensor) -> Any:
        # It has torch's checks, and comes back here for the parts of a sparse or nested tensor.
        reduced = reduce_tensor(tensor)
        if tensor.device.type != device_type or reduced[0] is not reductions.rebuild_tensor:
            return reduced
        if tensor.is_conj() or tensor.is_neg():
            raise RuntimeError("A handle has no conjugate or negative bit: resolve that first.")
        storage = tensor.untyped_storage()
        try:
            handle = handles.share_storage(storage)
        except NotImplementedError as reason:
            raise _refuse("a handle from reduce_tensor", tensor.device, reason) from None
        view = type(tensor), tensor.shape, tensor.stride(), tensor.storage_offset()
        memory = torch.TypedStorage, tensor.dtype, tensor.device.index, handle, storage.nbytes(), 0
        return handles.rebuild_tensor, (*view, *memory, tensor.requires_grad, None, 0, None, False)

    @functools.wraps(share)
    def note_sharing(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if storage.device.type == device_type:
            _meant_to_be_shared.add(storage)
        return share(storage, *args, **kwargs)

    ForkingPickler.register(torch.UntypedStorage, send_storage)
    # The pickler keeps torch's own function, which then asks for the storage.
    imports.replace_everywhere(reduce_tensor, make_handle, "reduce_tensor")
    torch.UntypedStorage.share_memory_ = note_sharing  # type: ignore[method-assign]
    atexit.register(_warn_of_loans)
