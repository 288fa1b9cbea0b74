"""What the patterns ask of a node's value. Only ``agree`` adds a guard on a symbolic size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, sym_eq

from devicehub.fx import hints, is_plain, lies_in, memory_order, same, value

FLOATS = torch.float32, torch.float16, torch.bfloat16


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


def agree(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """For sizes that are equal in any sensible call: one in which they differ compiles anew."""
    return guard_or_false(sym_eq(tuple(first), tuple(second)))


def alike(*nodes: Any) -> bool:
    first, *others = map(value, nodes)
    return all(each.dtype == first.dtype and same(each.shape, first.shape) for each in others)


def is_dense(node: Any, order: Sequence[int] | None = None) -> bool:
    """Whether it has no gaps, and its dimensions lie in this order, by default their own."""
    return lies_in(value(node), order or range(value(node).dim()))


def order_of_rows(node: Any) -> list[int] | None:
    """The order of the dimensions of a tensor without gaps, if the last one is innermost."""
    order = sorted(memory_order(value(node)), key=lambda dim: dim == value(node).dim() - 1)
    return order if is_dense(node, order) else None


def permuted(x: Tensor, order: list[int], back: bool = False) -> Tensor:
    if order == sorted(order):
        return x
    return x.permute([order.index(dim) for dim in sorted(order)] if back else order)
