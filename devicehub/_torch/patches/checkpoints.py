"""What torch.save and torch.load need to know of a device's storages."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from devicehub import _bridge

_BEFORE_TORCHS_OWN = 19
_COMPRESSED_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)


def disable(name: str, refuse: Callable[..., Any]) -> None:
    torch.serialization.register_package(
        _BEFORE_TORCHS_OWN,
        lambda storage: refuse() if storage.device.type == name else None,
        lambda storage, location: refuse() if location.startswith(name) else None,
    )


def install(name: str, _: object) -> None:
    def restore(storage: Any, location: str) -> Any:
        restored = torch.serialization._deserialize(name, storage, location)
        if restored is not None:
            _bridge.seal_loaded(restored)
        return restored

    torch.serialization.register_package(_BEFORE_TORCHS_OWN, lambda storage: None, restore)

    write = torch.UntypedStorage._write_file

    def write_in_base_format(storage: torch.UntypedStorage, *args: Any) -> None:
        write(storage.cpu() if storage.device.type != "meta" else storage, *args)

    # Pickle, and torch's older file format, read a storage from its bare address.
    torch.UntypedStorage._write_file = write_in_base_format  # type: ignore[method-assign, assignment]
    _save_sparse_by_parts(name)
    _load_sparse_when_read()


def _parts(sparse: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if sparse.is_sparse:
        return sparse._indices(), sparse._values()
    if sparse.layout in _COMPRESSED_BY_ROWS:
        return sparse.crow_indices(), sparse.col_indices(), sparse.values()
    return sparse.ccol_indices(), sparse.row_indices(), sparse.values()


def _save_sparse_by_parts(name: str) -> None:
    """As on CUDA. torch would store a CPU tensor to be copied, which ignores ``map_location``."""
    reduce = torch.Tensor._reduce_ex_internal

    def by_parts(tensor: torch.Tensor, protocol: int) -> Any:
        if tensor.layout == torch.strided or tensor.is_nested or tensor.device.type != name:
            return reduce(tensor, protocol)
        flags = [tensor.is_coalesced()] if tensor.is_sparse else []
        data = (*_parts(tensor.detach()), tensor.size(), *flags)
        return torch._utils._rebuild_sparse_tensor, (tensor.layout, data)

    torch.Tensor._reduce_ex_internal = by_parts  # type: ignore[method-assign]


def _load_sparse_when_read() -> None:
    """Files may hold such a CPU tensor. In the older format it is copied before it is read."""
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    validate = torch._utils._validate_loaded_sparse_tensors
    unread: list[tuple[torch.Tensor, torch.Tensor]] = []

    @functools.wraps(rebuild)
    def note(host: torch.Tensor, *args: Any) -> torch.Tensor:
        tensor = rebuild(host, *args)
        is_sparse = host.layout != torch.strided and not host.is_nested
        if is_sparse and hasattr(_parts(host)[-1].untyped_storage(), "_torch_load_uninitialized"):
            unread.append((tensor, host))
        return tensor

    def copy_again(*args: Any, **kwargs: Any) -> None:
        pairs, unread[:] = list(unread), []
        validate(*args, **kwargs)
        for tensor, host in pairs:
            for part, read in zip(_parts(tensor.detach()), _parts(host), strict=True):
                part.copy_(read)

    torch._utils._rebuild_device_tensor_from_cpu_tensor = note
    torch._utils._validate_loaded_sparse_tensors = copy_again
