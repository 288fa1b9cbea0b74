"""The device's backends for ``torch.distributed``. The process group is in ``csrc/distributed``."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from devicehub import _bridge
from devicehub.plugin import Collectives

#: The backend that every device has: data passes through the host, and Gloo moves it.
STAGED = "staged"

_library: Collectives | None = None
_backends: dict[str, Callable[..., Any]] = {}


def set_library(library: Collectives | None) -> None:
    global _library
    _library = library


def register_backends(device: str) -> None:
    """The first backend that names a device becomes its default."""
    if _library:
        table = _library.table.address
        _backends[_library.backend] = functools.partial(_bridge.library_process_group, table)
    _backends[STAGED] = functools.partial(_bridge.staged_process_group, _new_gloo)
    for backend in _backends:
        creator = functools.partial(_create_for_torch, backend)
        dist.Backend.register_backend(backend, creator, extended_api=True, devices=[device])
    _bridge.ProcessGroup.create = staticmethod(_create)
    getattr(torch, device).ProcessGroup = _bridge.ProcessGroup


def _create(store: dist.Store, rank: int, size: int, options: Any) -> Any:
    """A group of the backend that the options name, of which torch.distributed knows nothing."""
    if options.backend not in _backends:
        raise ValueError(f"The device has {' and '.join(_backends)}, not {options.backend!r}.")
    if not 0 <= rank < size:
        raise ValueError(f"Rank {rank} is not in a group of {size}.")
    _shut_down_at_exit()
    return _backends[options.backend](store, rank, size, options)


def _create_for_torch(backend: str, group: Any, given: Any) -> Any:
    options = _bridge.ProcessGroup.Options(backend, group.timeout)
    # Others are meant for another backend of the group, or for NCCL.
    if isinstance(given, _bridge.ProcessGroup.Options):
        options.settings = given.settings
    return _create(group.store, group.group_rank, group.group_size, options)


def _new_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    return dist.ProcessGroupGloo(store, rank, size, timeout)


@functools.cache
def _shut_down_at_exit() -> None:
    """Registered after the device's own exit handler, and so run before it."""
    atexit.register(_bridge.shut_down_process_groups)
