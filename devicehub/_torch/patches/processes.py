"""Tensors for other processes. Device memory is never shared, so a queue or a pipe carries a copy,
and whatever promises an alias is refused.
"""

from __future__ import annotations

import functools
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from devicehub._torch import imports

#: Storages on which the program has called ``share_memory_``. That is harmless until one is sent.
_meant_to_be_shared: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def _refuse(what: str, device: torch.device) -> RuntimeError:
    return RuntimeError(
        f"The memory of {device} cannot be shared between processes, as {what} asks. Share a CPU "
        "tensor, or send a copy through a queue."
    )


def _upload(host: torch.UntypedStorage, device: str) -> torch.UntypedStorage:
    return torch.UntypedStorage(host.nbytes(), device=device).copy_(host)


def install(device_type: str) -> None:
    reduce_storage, reduce_tensor = reductions.reduce_storage, reductions.reduce_tensor
    share = torch.UntypedStorage.share_memory_

    def send_storage(storage: torch.UntypedStorage) -> Any:
        if storage.device.type != device_type:
            return reduce_storage(storage)
        if storage in _meant_to_be_shared:
            raise _refuse("share_memory_()", storage.device)
        return _upload, (storage.cpu(), str(storage.device))

    @functools.wraps(reduce_tensor)
    def make_handle(tensor: torch.Tensor) -> Any:
        if tensor.device.type == device_type:
            raise _refuse("a handle from reduce_tensor", tensor.device)
        return reduce_tensor(tensor)

    @functools.wraps(share)
    def note_sharing(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if storage.device.type == device_type:
            _meant_to_be_shared.add(storage)
        return share(storage, *args, **kwargs)

    ForkingPickler.register(torch.UntypedStorage, send_storage)
    # The pickler keeps torch's own function, which then asks for the storage.
    imports.replace_everywhere(reduce_tensor, make_handle, "reduce_tensor")
    torch.UntypedStorage.share_memory_ = note_sharing  # type: ignore[method-assign]
