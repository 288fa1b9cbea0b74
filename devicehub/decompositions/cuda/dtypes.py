"""Dtypes that an operator has on CUDA and not on the CPU. Libraries send them to every accelerator.

These definitions take the CPU's place, on every plugin, when no kernel or decomposition has taken
the call. They are never abandoned: an operator in them may itself fall back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from devicehub._torch import private
from devicehub._torch.private import pytree
from devicehub.decompositions.machinery.common import (
    COMPLEX,
    HALVES,
    INTEGERS,
    aten,
    overload,
    require,
)
from devicehub.decompositions.machinery.table import CUDA

#: By operator, the dtypes of the calls that have a definition here.
DTYPES: dict[str, list[torch.dtype]] = {}

_WIDER = {**dict.fromkeys(HALVES, torch.float32), torch.complex32: torch.complex64}
_HALF_OPERATORS = """
    avg_pool3d avg_pool3d_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward
    _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward multi_margin_loss
    multi_margin_loss_backward multilabel_margin_loss_forward multilabel_margin_loss_backward
    round.decimals polygamma
"""
_COMPLEX_HALF_OPERATORS = """
    acos acosh angle asin asinh atan atanh cos cosh div.Tensor exp lerp.Scalar lerp.Tensor log
    logaddexp pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prod prod.dim_int rsqrt sigmoid
    sigmoid_backward sin sinh sqrt sum.dim_IntList tan tanh tanh_backward trace
"""


def _defines(*ops: str, dtypes: Collection[torch.dtype]) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        for op in ops:
            DTYPES.setdefault(f"aten::{op}", []).extend(dtypes)
            CUDA.setdefault(f"aten::{op}", []).append(function)
        return function

    return register


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Through the parts, since few kernels know complex32."""
    if not (x.is_complex() and dtype.is_complex):
        return x.to(dtype)
    return torch.view_as_complex(
        torch.view_as_real(x.resolve_conj()).to(dtype.to_real()).contiguous()
    )


def _widened(x: Tensor) -> Tensor:
    return _cast(x, _WIDER[x.dtype]) if x.dtype in _WIDER else x


def _narrowed(result: Any, half: torch.dtype) -> Any:
    narrower = {torch.float32: half, torch.complex64: torch.complex32}
    return pytree.tree_map_only(Tensor, lambda x: _cast(x, narrower.get(x.dtype, x.dtype)), result)


def _in_single_precision(op: str, *args: Any, **kwargs: Any) -> Any:
    tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, Tensor)]
    inexact = [x for x in tensors if x.is_floating_point() or x.is_complex()]
    dtypes = {x.dtype for x in inexact} | {kwargs.get("dtype")} - {None}
    require(torch.complex32 in dtypes or (len(dtypes) == 1 and dtypes <= HALVES))
    # As in type promotion, a tensor of no dimensions counts only among its like.
    deciding = [x.dtype for x in inexact if x.dim()] or [x.dtype for x in inexact]
    if asked := kwargs.get("dtype"):
        deciding, kwargs["dtype"] = [asked], _WIDER.get(asked, asked)
    result = overload(op)(*pytree.tree_map_only(Tensor, _widened, args), **kwargs)
    if all(dtype in _WIDER for dtype in deciding):
        return _narrowed(result, deciding[0].to_real())
    return result


for _names, _dtypes in ((_HALF_OPERATORS, HALVES), (_COMPLEX_HALF_OPERATORS, {torch.complex32})):
    for _name in _names.split():
        _defines(_name, dtypes=_dtypes)(functools.partial(_in_single_precision, _name))


@_defines("rrelu_with_noise", dtypes={torch.float16})
def _rrelu(x: Tensor, noise: Tensor, *args: Any) -> Tensor:
    slopes = noise.float()
    result = aten.rrelu_with_noise(x.float(), slopes, *args)
    noise.copy_(slopes)
    return result.half()


@_defines("rrelu_with_noise_", dtypes={torch.float16})
def _rrelu_in_place(x: Tensor, *args: Any) -> Tensor:
    return x.copy_(_rrelu(x, *args))


@_defines("abs", dtypes={torch.bool})
def _abs(x: Tensor) -> Tensor:
    require(x.dtype == torch.bool)
    return x


@_defines("trace", dtypes={torch.bool})
def _trace(x: Tensor) -> Tensor:
    require(x.dim() == 2 and x.dtype == torch.bool)
    return x.diagonal().sum()


@_defines("nansum", dtypes={*COMPLEX, torch.complex32})
def _nansum(x: Tensor, dims: Any, keepdim: bool, *, dtype: torch.dtype | None) -> Tensor:
    require(x.is_complex())
    wide = _widened(x)
    total = wide.masked_fill(wide.isnan(), 0).sum(dims, keepdim)
    return _cast(total, dtype or x.dtype)


@_defines("histc", dtypes=INTEGERS)
def _histc(x: Tensor, count: int, low: Any, high: Any) -> Tensor:
    """In integers throughout. Given bounds, it never waits for the device."""
    from devicehub.decompositions.ordering import tally

    require(x.dtype in INTEGERS and count > 0 and low <= high)
    values, low, high = x.long(), int(low), int(high)
    if low == high and x.numel():
        low, high = int(values.amin()), int(values.amax())
    if low == high:
        low, high = low - 1, high + 1
    inside = (values >= low) & (values <= high)
    return tally((values - low) * count // (high - low), inside, count, None).to(x.dtype)


def _softmax(op: Any, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    require(half_to_float)
    return op(x.float(), dim, False)


def _softmax_backward(op: Any, grad: Tensor, result: Tensor, dim: int, dtype: Any) -> Tensor:
    require(grad.dtype == torch.float32 and dtype == torch.float16)
    return op(grad, result, dim, grad.dtype).half()


for _name in ("_softmax", "_log_softmax"):
    for _op, _function in ((_name, _softmax), (f"{_name}_backward_data", _softmax_backward)):
        _defines(_op, dtypes={torch.float16})(functools.partial(_function, getattr(aten, _op)))


def fourier_transform(name: str, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    transform = functools.partial(
        private.op_dk, overload(name), torch.DispatchKey.CompositeImplicitAutograd
    )
    if x.dtype not in (torch.float16, torch.complex32):
        return transform(x, *args, **kwargs)
    return _narrowed(transform(_widened(x), *args, **kwargs), torch.float16)
