"""Reads a node of Dynamo's graph as a tuple, whether it was a method, an operator or a function.

``x.mean(dim=[2], keepdim=True)`` of three dimensions reads as ``("mean", x, -1, True)``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from devicehub.fx import is_plain, same, value
from devicehub_npu.fusion.values import on_card

Call = tuple[Any, ...]
UNKNOWN: Call = ("",)
#: These cost a launch at most, so a pattern may pass through one that has other users too.
CHEAP = "cast", "reshape", "expand", "permute", "part"
_MODULES = "torch", functional.gelu.__module__, "torch.nn.functional", "_operator", "builtins"


def name_of(node: Any) -> str:
    """Empty unless the node calls a method, or one of torch's or Python's plain functions."""
    if not isinstance(node, fx.Node):
        return ""
    if node.op == "call_function" and getattr(node.target, "__module__", None) in _MODULES:
        return getattr(node.target, "__name__", "")
    return str(node.target) if node.op == "call_method" else ""


def read(node: Any) -> Call:
    spelling = _SPELLINGS.get(name_of(node))
    if spelling is None or not is_plain(node):
        return UNKNOWN
    try:
        call = spelling(*node.args, **node.kwargs)
    except TypeError:  # an argument that no pattern has, such as alpha
        return UNKNOWN
    if call[0] in CHEAP and not is_plain(call[1]):
        return UNKNOWN
    if call[0] == "cast":
        fits = on_card(node, call[1]) and value(node).device == value(call[1]).device
        return call if fits else UNKNOWN
    if call[0] == "reshape" and value(node).dtype != value(call[1]).dtype:
        return UNKNOWN
    if call[0] == "part" and not same(2 * value(node).shape[-1], value(call[1]).shape[-1]):
        return UNKNOWN
    return call


def operands(node: Any, name: str) -> Iterator[tuple[Any, Any]]:
    """Those of a sum or a product, in both orders."""
    if (call := read(node))[0] == name:
        yield call[1], call[2]
        yield call[2], call[1]


def uncast(node: Any) -> Any:
    while (call := read(node))[0] == "cast":
        node = call[1]
    return node


def source(node: Any) -> Any:
    """The node before any casts that lose nothing."""
    while (call := read(node))[0] == "cast":
        if value(node).dtype not in (torch.float32, value(call[1]).dtype):
            break
        node = call[1]
    return node


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def with_casts(node: fx.Node) -> list[fx.Node]:
    """The node, and the run of casts that alone uses it."""
    user = only_user(node)
    return [node, *with_casts(user)] if user and read(user) == ("cast", node) else [node]


def is_number(argument: Any) -> bool:
    return type(argument) in (int, float)


def _axis(x: Any, dim: Any, added: int = 0) -> int:
    """Counted from the end."""
    if isinstance(dim, list | tuple) and len(dim) == 1:
        (dim,) = dim
    if type(dim) is not int or not is_plain(x):
        raise TypeError
    return dim if dim < 0 else dim - value(x).dim() - added


def _permute(input: Any, *order: Any, dims: Any = None) -> Call:
    dims = dims or (order[0] if len(order) == 1 and not is_number(order[0]) else order)
    return "permute", input, tuple(_axis(input, dim) for dim in dims)


def _transpose(input: Any, dim0: Any, dim1: Any) -> Call:
    first, second = _axis(input, dim0), _axis(input, dim1)
    swap = {first: second, second: first}
    return "permute", input, tuple(swap.get(dim, dim) for dim in range(-value(input).dim(), 0))


def _item(x: Any, index: Any) -> Call:
    """New dimensions, or a half of the last one. ``read`` checks the size of the half."""
    if name_of(x) in ("chunk", "split", "tensor_split"):
        whole, dim = x.args[0] if x.args else None, x.kwargs.get("dim", (*x.args, 0, 0, 0)[2])
        fits = _axis(whole, dim) == -1 and len(value(x)) == 2 and index in (0, 1)
        return ("part", whole, ("first", "second")[index]) if fits else UNKNOWN
    if not is_plain(x):
        return UNKNOWN
    *leading, last = (index if isinstance(index, tuple) else (index,)) or (...,)
    if all(each in (None, ..., slice(None)) for each in (*leading, last)):
        return "reshape", x
    at_end = ... in leading or len(leading) == value(x).dim() - 1
    if not (at_end and isinstance(last, slice) and all(i in (..., slice(None)) for i in leading)):
        return UNKNOWN
    if last.step == 2 and last.stop is None and last.start in (None, 0, 1):
        return "part", x, "odd" if last.start else "even"
    if last.step in (None, 1) and (last.start in (None, 0) or last.stop is None):
        return "part", x, "first" if last.start in (None, 0) else "second"
    return UNKNOWN


def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Call:
    if inplace or not isinstance(training, bool):
        return UNKNOWN
    return ("dropout", input, p) if training and p != 0 else ("cast", input)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Call:
    return "attention", query, key, value, attn_mask, dropout_p, is_causal, scale


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: Any = "mean",
    label_smoothing: Any = 0.0,
) -> Call:
    plain = weight is size_average is reduce is None and label_smoothing == 0
    return ("cross_entropy", input, target, ignore_index, reduction) if plain else UNKNOWN


_BY_NAMES: dict[str, Callable[..., Call]] = {
    "add": lambda input, other: ("add", input, other),
    "mul multiply": lambda input, other: ("mul", input, other),
    "div divide truediv true_divide": lambda input, other: ("div", input, other),
    "pow": lambda input, exponent: ("pow", input, exponent),
    "square": lambda input: ("pow", input, 2),
    "sqrt": lambda input: ("pow", input, 0.5),
    "rsqrt": lambda input: ("pow", input, -0.5),
    "neg negative": lambda input: ("neg", input),
    "tanh": lambda input: ("tanh", input),
    "silu": lambda input, inplace=False: UNKNOWN if inplace else ("activation", input, "silu"),
    "gelu": lambda input, approximate="none": ("activation", input, approximate),
    "mean": lambda input, dim, keepdim=False: ("mean", input, _axis(input, dim), keepdim),
    "softmax": lambda input, dim, _stacklevel=0, dtype=None: ("softmax", input, _axis(input, dim)),
    "rms_norm": lambda input, normalized_shape, weight=None, eps=None: (
        ("rms_norm", input, weight, eps) if len(normalized_shape) == 1 else UNKNOWN
    ),
    "masked_fill": lambda input, mask, value: ("masked_fill", input, mask, value),
    "where": lambda condition, input, other: ("where", condition, input, other),
    "matmul": lambda input, other: ("matmul", input, other),
    "bmm": lambda input, mat2: ("matmul", input, mat2),
    "linear": lambda input, weight, bias=None: ("linear", input, weight, bias),
    "cat concat": lambda tensors, dim=0: ("cat", _axis(tensors[0], dim), *tensors),
    "stack": lambda tensors, dim=0: ("stack", _axis(tensors[0], dim, 1), *tensors),
    "repeat_interleave": lambda input, repeats, dim: ("repeat", input, repeats, _axis(input, dim)),
    "to type type_as float half bfloat16 contiguous clone": lambda input, *_, **__: ("cast", input),
    "reshape view flatten unsqueeze": lambda input, *_, **__: ("reshape", input),
    "expand": lambda input, *_, **__: ("expand", input),
    "getattr": lambda input, name: _transpose(input, -1, -2) if name == "mT" else UNKNOWN,
    "permute": _permute,
    "transpose": _transpose,
    "getitem": _item,
    "dropout": _dropout,
    "scaled_dot_product_attention": _attention,
    "cross_entropy": _cross_entropy,
}
_SPELLINGS = {name: spelling for names, spelling in _BY_NAMES.items() for name in names.split()}
