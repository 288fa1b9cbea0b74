"""The routes by which a storage's address leaves it. What lies there may be in a plugin's format,
and the host may not be able to read it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from devicehub import _bridge
from devicehub._torch import imports


def patch_dlpack(device_type: str, _: object) -> None:
    def exporting(to_capsule: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(to_capsule)
        def export(data: Any, *args: Any, **options: Any) -> Any:
            is_ours = isinstance(data, torch.Tensor) and data.device.type == device_type
            if is_ours and torch._C._has_storage(data) and not options.get("copy"):
                _bridge.export_address(data.untyped_storage())
            return to_capsule(data, *args, **options)

        return export

    for name in ("_to_dlpack", "_to_dlpack_versioned"):
        to_capsule = getattr(torch._C, name)
        imports.replace_everywhere(to_capsule, exporting(to_capsule), name, "to_dlpack")

    dlpack_device = torch.Tensor.__dlpack_device__

    # torch looks for the name that the slot has before it is taken.
    @functools.wraps(dlpack_device)
    def named_device(tensor: torch.Tensor) -> tuple[Any, int]:
        if tensor.device.type == device_type:
            return DLDeviceType.kDLExtDev, tensor.device.index
        return dlpack_device(tensor)

    torch.Tensor.__dlpack_device__ = named_device  # type: ignore[method-assign, assignment]


def patch_slices(device_type: str) -> None:
    get = torch.UntypedStorage.__getitem__

    def get_in_base_format(storage: torch.UntypedStorage, index: Any) -> Any:
        if isinstance(index, slice) and storage.device.type == device_type:
            _bridge.export_address(storage)
        return get(storage, index)

    torch.UntypedStorage.__getitem__ = get_in_base_format  # type: ignore[method-assign]


def patch_deepcopy(device_type: str) -> None:
    """torch copies a storage's bytes, which would leave a model's copy in the base format."""

    def keeping_format(deepcopy: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(deepcopy)
        def copy(tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
            result = deepcopy(tensor, memo)
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
            packing = is_plain and tensor.device.type == device_type and _bridge.packing(tensor)
            if packing and not _bridge.packing(result):
                _bridge.convert_storage(result, packing[0])
            return result

        return copy

    for kind in (torch.Tensor, torch.nn.Parameter):
        kind.__deepcopy__ = keeping_format(kind.__deepcopy__)  # type: ignore[method-assign]


def patch_byteswap(device_type: str, _: object) -> None:
    swap = torch.UntypedStorage._byteswap

    def swap_on_host(storage: torch.UntypedStorage, size: int) -> None:
        if storage.device.type != device_type:
            return swap(storage, size)
        host = storage.cpu()
        swap(host, size)
        storage.copy_(host)
        return None

    torch.UntypedStorage._byteswap = swap_on_host  # type: ignore[method-assign, assignment]
