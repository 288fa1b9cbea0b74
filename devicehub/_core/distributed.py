"""The device's backends for ``torch.distributed``. The process group is in ``csrc/distributed``."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from devicehub import _bridge
from devicehub.plugin import Collectives

#: The backend that every device has: data passes through the host, and Gloo moves it.
STAGED = "staged"

_library: Collectives | None = None


def set_library(library: Collectives | None) -> None:
    global _library
    _library = library


def register_backends(device: str) -> None:
    """The first backend that names a device becomes its default."""
    if _library:
        _register(device, _library.backend, _bridge.library_process_group, _library.table.address)
    _register(device, STAGED, _bridge.staged_process_group, _new_gloo)


def _register(device: str, backend: str, new_group: Callable[..., Any], transport: Any) -> None:
    def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        _shut_down_at_exit()
        return new_group(backend, transport, store, rank, size, timeout)

    dist.Backend.register_backend(backend, create, devices=[device])


def _new_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    return dist.ProcessGroupGloo(store, rank, size, timeout)


@functools.cache
def _shut_down_at_exit() -> None:
    """Registered after the device's own exit handler, and so run before it."""
    atexit.register(_bridge.shut_down_process_groups)
