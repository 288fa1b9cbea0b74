"""What tracing knows of a node's value. Only ``agree`` adds a guard on a symbolic size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq

FLOATS = torch.float32, torch.float16, torch.bfloat16


def value(node: Any) -> Any:
    if not isinstance(node, fx.Node):
        return node
    return node.meta.get("example_value", node.meta.get("val"))


def is_plain(node: Any) -> bool:
    """A dense tensor, and neither a subclass nor a wrapper of ``torch.func``."""
    return type(value(node)) is FakeTensor and value(node).layout == torch.strided


def on_card(*nodes: Any, dtypes: Sequence[torch.dtype] = FLOATS) -> bool:
    """Whether all are tensors that CANN's fused operators take."""
    return all(
        is_plain(node)
        and value(node).device.type == "npu"
        and value(node).dtype in dtypes
        and value(node).dim() <= 8
        and all(hints(value(node).shape))
        for node in nodes
    )


def hints(sizes: Sequence[Any]) -> list[Any]:
    """The sizes of the call that is being compiled, with None for one that depends on data.

    They serve to choose the faster of two right forms, never to show that a form is right.
    """
    return [size if isinstance(size, int) else size.node.hint for size in sizes]


def same(first: Any, second: Any) -> bool:
    """Whether two sizes, or two sequences of them, are equal in every call."""
    if isinstance(first, Sequence):
        first, second = tuple(first), tuple(second)
    return statically_known_true(sym_eq(first, second))


def agree(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """For sizes that are equal in any sensible call: one in which they differ compiles anew."""
    return guard_or_false(sym_eq(tuple(first), tuple(second)))


def alike(*nodes: Any) -> bool:
    first, *others = map(value, nodes)
    return all(each.dtype == first.dtype and same(each.shape, first.shape) for each in others)


def is_dense(node: Any, order: Sequence[int] | None = None) -> bool:
    """Whether it has no gaps, and its dimensions lie in this order, by default their own."""
    tensor, stride = value(node), 1
    for dim in reversed(order or range(tensor.dim())):
        if not (same(tensor.size(dim), 1) or same(tensor.stride(dim), stride)):
            return False
        stride *= tensor.size(dim)
    return True


def memory_order(node: Any) -> list[int] | None:
    """The order of the dimensions of a tensor without gaps, if the last one is innermost."""
    order, strides = list(range(value(node).dim())), hints(value(node).stride())
    if not is_dense(node) and None not in strides:
        order[:-1] = sorted(order[:-1], key=lambda dim: -strides[dim])
    return order if is_dense(node, order) else None


def permuted(x: Tensor, order: list[int], back: bool = False) -> Tensor:
    if order == sorted(order):
        return x
    return x.permute([order.index(dim) for dim in sorted(order)] if back else order)
