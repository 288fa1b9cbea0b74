"""int64 on a device that lacks it.

A tensor keeps all 64 bits, as two words of int32. A kernel gets a copy of the low words, but only
after ``fits`` has shown that they are the whole values, and that no result can overflow. Only
primitive operators are used here, since any decomposition may already be running.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from devicehub import _bridge
from devicehub.plugin import Decomposition

#: Magnitudes are estimated in float32, so this stays a little below the end of int32.
LIMIT = 0.99 * 2**31
REQUIRED = (torch.float32, torch.int32, torch.bool)

Arguments = dict[str, Any]


def declare_missing(dtypes: Iterable[torch.dtype]) -> list[Decomposition]:
    """Returns what the device then needs besides its own kernels."""
    missing = list(dtypes)
    for dtype in missing:
        if not isinstance(dtype, torch.dtype) or dtype in REQUIRED:
            raise ValueError(
                f"a device can lack any dtype but float32, int32 and bool, not {dtype!r}"
            )
    _bridge.set_missing_dtypes(missing)
    return [Decomposition("aten::copy_", _copy)] if torch.int64 in missing else []


def _words(x: Tensor) -> Tensor:
    """A view with a last dimension of two: the low word, and the high one."""
    return x.as_strided((*x.shape, 1), (*x.stride(), 1)).view(torch.int32)


def _is_negative(x: Tensor) -> Tensor:
    return torch.lt(x, x.new_full((), 0)).int()


def _magnitudes(x: Tensor) -> Tensor:
    if x.dtype == torch.int64 and not x.is_cpu:
        low, high = _words(x).unbind(-1)
        # Zero if the high word only repeats the sign. In float32, the sum cannot wrap round.
        excess = high.float() + _is_negative(low).float()
        x = torch.add(low.float(), excess, alpha=2.0**32)
    x = x.float()
    return torch.maximum(x, x * -1)


def _largest(value: Any) -> float:
    """Of a number, a tensor or a list of them. It is NaN if an element is."""
    if isinstance(value, list | tuple):
        return sum(map(_largest, value))
    if isinstance(value, Tensor):
        return _magnitudes(value).amax().item() if value.numel() else 0.0
    return abs(value) if isinstance(value, int | float) else 0.0


def _total(x: Tensor) -> float:
    return _magnitudes(x).sum(None).item() if x.numel() else 0.0


def _of(*names: str) -> Callable[[Arguments], float]:
    return lambda given: max(_largest(given[name]) for name in names)


#: For the operators that can make an integer larger than their arguments, a bound of all three.
_BOUNDS: dict[str, Callable[[Arguments], float]] = {
    **dict.fromkeys(
        ("add", "sub"),
        lambda a: _largest(a["self"]) + max(_largest(a["other"]), 1) * max(abs(a["alpha"]), 1),
    ),
    "mul": lambda a: max(_largest(a["self"]), 1) * max(_largest(a["other"]), 1),
    **dict.fromkeys(("sum", "cumsum"), lambda a: _total(a["self"])),
    "scatter_add": lambda a: max(_largest(a["self"]) + _total(a["src"]), _largest(a["index"])),
    "fill": _of("value"),  # what it overwrites may be anything
}
#: Each integer that these give is an index, or no larger than an argument.
_NEVER_GROW = [
    "abs",
    "adaptive_max_pool2d",
    "amax",
    "amin",
    "arange",
    "argmax",
    "argmin",
    "bitwise_and",
    "cat",
    "clamp",
    "embedding",
    "eq",
    "flip",
    "floor_divide",
    "fmod",
    "gather",
    "ge",
    "gt",
    "index",
    "index_select",
    "le",
    "lt",
    "masked_fill",
    "max",
    "max_pool2d_with_indices",
    "maximum",
    "min",
    "minimum",
    "ne",
    "neg",
    "remainder",
    "sort",
    "topk",
    "tril",
    "triu",
    "where",
]


def fits(op: str, arguments: Arguments) -> bool:
    """Whether a kernel gives the call's exact results in int32."""
    name = op.removeprefix("aten::").removesuffix("_")
    if name in _BOUNDS:
        return _BOUNDS[name](arguments) < LIMIT
    values = [each for value in arguments.values() for each in _items(value)]
    tensors = [each for each in values if isinstance(each, Tensor)]
    # With a first argument in floating point, as a loss has, integers are only indices.
    computes_floats = tensors and tensors[0].is_floating_point() and "dtype" not in arguments
    selects = name == "scatter" and "reduce" not in arguments
    if not (name in _NEVER_GROW or selects or computes_floats):
        return False
    integers = [
        each for each in values if not isinstance(each, Tensor) or each.dtype == torch.int64
    ]
    if computes_floats:
        integers = [each for each in integers if isinstance(each, Tensor)]
    sizes = [each.numel() for each in tensors]
    return all(_largest(each) < LIMIT for each in (*sizes, *integers))


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _copy(target: Tensor, source: Tensor, non_blocking: bool) -> Any:
    if source.dtype == target.dtype == torch.int64:
        _words(target).copy_(_words(source))
    elif source.dtype == torch.int64:
        low, high = _words(source).unbind(-1)
        if target.dtype == torch.bool:
            return target.copy_(low.bool() + high.bool())
        # A cast to a narrower integer drops the high word on any device.
        if (target.is_floating_point() or target.is_complex() or target.itemsize == 8) and not (
            _largest(source) < LIMIT
        ):
            return NotImplemented
        target.copy_(low)
    elif target.dtype == torch.int64:
        is_wider = source.dtype not in (
            torch.bool,
            torch.uint8,
            torch.int8,
            torch.int16,
            torch.int32,
        )
        if is_wider and not _largest(source) < LIMIT:
            return NotImplemented
        low, high = _words(target).unbind(-1)
        value = source.int()
        sign = _is_negative(value) * -1
        low.copy_(value)
        high.copy_(sign)
    else:
        return NotImplemented
    return target
