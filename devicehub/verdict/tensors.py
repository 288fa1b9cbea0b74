"""Small questions about tensors, and about trees of them: nested lists, tuples and dicts."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from devicehub._torch.private import pytree

CPU = torch.device("cpu")
HALVES = (torch.float16, torch.bfloat16)

# Several times faster than torch.equal, and NaN equals itself.
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether sizes, strides and an offset into one storage describe the tensor."""
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def extent(tensor: torch.Tensor) -> int:
    """One past the last element of its storage that the tensor reaches."""
    if tensor.numel() == 0:
        return 0
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + reach + 1


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two CPU tensors of one shape and dtype hold the same bits."""
    if a is b or a.numel() == 0:
        return True
    if not a.is_contiguous():
        order = sorted(range(a.dim()), key=a.stride, reverse=True)
        a, b = a.permute(order), b.permute(order)
    a, b = (tensor.resolve_conj().resolve_neg().contiguous() for tensor in (a, b))
    if not (a.is_cpu and b.is_cpu and a.nbytes == b.nbytes):
        raise ValueError("Only CPU tensors of one shape and dtype can be compared.")
    return not _memcmp(a.data_ptr(), b.data_ptr(), a.nbytes)


def cast(tree: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda t: t.to(new) if t.dtype == old else t, tree)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def at_least_single(dtype: torch.dtype) -> torch.dtype:
    """For the calls that the CPU has no half-precision kernel for."""
    narrow = dtype.is_floating_point and dtype.itemsize < 4
    return torch.float32 if narrow else torch.complex64 if dtype == torch.complex32 else dtype
