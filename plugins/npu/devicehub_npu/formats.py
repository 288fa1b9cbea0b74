"""torch_npu's format functions, with its rules for which format a tensor really gets."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from devicehub import formats
from devicehub_npu import settings
from devicehub_npu.format_numbers import Format

BASE_FORMATS = (Format.ND, Format.NCHW, Format.NHWC, Format.NCDHW)


def default_format(rank: int) -> Format:
    return {4: Format.NCHW, 5: Format.NCDHW}.get(rank, Format.ND)


def adjusted(format: Format, rank: int) -> Format:
    """The format that torch_npu creates a tensor in when it is asked for ``format``."""
    if format in (Format.ND, Format.NCHW, Format.NCDHW):
        if rank == 4:
            return Format.NCHW
        return format if format == Format.NCDHW and rank == 5 else Format.ND
    if rank == 0 or (format == Format.FRACTAL_NZ and rank == 1):
        return Format.ND
    return format


def _check_on_npu(tensor: torch.Tensor) -> None:
    if tensor.device.type != "npu":
        raise RuntimeError(f"Formats belong to npu tensors; this one is on {tensor.device}.")


def _target(tensor: torch.Tensor, wanted: int | torch.Tensor) -> Format | None:
    _check_on_npu(tensor)
    if isinstance(wanted, torch.Tensor):
        wanted = get_npu_format(wanted)
    if wanted not in list(Format):
        known = ", ".join(f"{format} ({format.value})" for format in Format)
        raise ValueError(f"{wanted!r} is not a format: use one of {known}.")
    format = adjusted(Format(wanted), tensor.dim())
    if format not in BASE_FORMATS and not settings.config.allow_internal_format:
        warnings.warn(
            "The tensor stays in its base format: torch.npu.config.allow_internal_format is False.",
            stacklevel=3,
        )
        return None
    return None if format == default_format(tensor.dim()) else format


def get_npu_format(tensor: torch.Tensor) -> Format:
    """The format of the tensor's storage."""
    _check_on_npu(tensor)
    packing = formats.packing(tensor)
    return Format(packing.format) if packing else default_format(tensor.dim())


def npu_format_cast(tensor: torch.Tensor, acl_format: int | torch.Tensor) -> torch.Tensor:
    """The tensor in a format, or in that of another tensor. It is itself if it has that format."""
    target = _target(tensor, acl_format)
    packing = formats.packing(tensor)
    if target == (packing.format if packing else None):
        return tensor
    return formats.cast(tensor, target)


def empty_with_format(size: Sequence[int], *, acl_format: int = 2, **options: Any) -> torch.Tensor:
    return npu_format_cast(torch.empty(size, **{"device": "npu", **options}), acl_format)


def get_storage_size(tensor: torch.Tensor) -> int:
    """The number of elements in the tensor's storage, with the padding of its format."""
    _check_on_npu(tensor)
    if packing := formats.packing(tensor):
        return math.prod(packing.storage_shape)
    return tensor.untyped_storage().nbytes() // tensor.itemsize


def npu_format_cast_(tensor: torch.Tensor, acl_format: int | torch.Tensor) -> torch.Tensor:
    """Convert the tensor's storage to a format. Given a tensor instead, take that one's values."""
    if isinstance(acl_format, torch.Tensor):
        _check_on_npu(tensor)
        return tensor.copy_(acl_format)
    return formats.cast_(tensor, _target(tensor, acl_format))
