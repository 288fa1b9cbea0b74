"""What torch.save and torch.load need to know of a device's storages."""

from __future__ import annotations

from typing import Any

import torch

from devicehub import _bridge

_BEFORE_TORCHS_OWN = 19


def install(name: str) -> None:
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
