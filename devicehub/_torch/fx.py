"""What tracing knows of a graph's nodes. Sizes may be symbolic, and nothing here adds a guard."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from devicehub._torch import private


def value(node: Any) -> Any:
    """The traced result of a node, in Dynamo's graph or an ATen one. Anything else is its own."""
    if not isinstance(node, fx.Node):
        return node
    return node.meta.get("example_value", node.meta.get("val"))


def leaves(nested: Any) -> list[Any]:
    return private.pytree.tree_leaves(nested)


def is_plain(node: Any) -> bool:
    """Whether it gives a strided tensor, which is no subclass and no wrapper of ``torch.func``."""
    return type(value(node)) is private.FakeTensor and value(node).layout == torch.strided


def traced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The value of a new node that makes this call."""
    args, kwargs = fx.map_arg((args, kwargs), value)
    with private.enable_python_dispatcher():
        return function(*args, **kwargs)


def schemas(target: Any) -> list[Any]:
    """That of an overload, all of an operator, and none of any other function."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return [getattr(target, name)._schema for name in target.overloads()]
    return [target._schema] if isinstance(target, torch._ops.OpOverload) else []


def has_memory_budget(nodes: Iterable[fx.Node]) -> bool:
    """Whether the user has limited the memory that any of them may keep for the backward pass."""
    keys = (key for node in nodes for key in (*node.meta, *node.meta.get("custom", ())))
    return torch._functorch.config.activation_memory_budget < 1 or any(
        "memory_budget" in str(key) for key in keys
    )


def hints(sizes: Sequence[Any]) -> list[Any]:
    """The sizes of the call that is being compiled, with None for one that depends on data.

    They serve to choose the faster of two right forms, never to show that a form is right.
    """
    return [size if isinstance(size, int) else size.node.hint for size in sizes]


def same(first: Any, second: Any) -> bool:
    """Whether two sizes, or two sequences of them, are equal in every call."""
    if isinstance(first, Sequence):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, int) and isinstance(second, int):
        return first == second
    # It imports sympy, which eager calls on typed buffers can do without.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(first == second)


def lies_in(tensor: Tensor, order: Sequence[int]) -> bool:
    """Whether it has no gaps, and its dimensions lie in this order from the outermost."""
    shape, strides, step = tensor.shape, tensor.stride(), 1
    for dim in reversed(order):
        if not (same(shape[dim], 1) or same(strides[dim], step)):
            return any(same(size, 0) for size in shape)
        step *= shape[dim]
    return True


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions from the outermost to the innermost, by the hints of their strides."""
    dims, strides = list(range(tensor.dim())), hints(tensor.stride())
    if lies_in(tensor, dims) or None in strides:
        return dims
    return sorted(dims, key=lambda dim: -strides[dim])
