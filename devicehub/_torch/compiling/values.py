"""Builds a graph of immutable values from reads and writes of strided tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from devicehub import _bridge
from devicehub._torch.fx import leaves, lies_in, memory_order

aten = torch.ops.aten
#: An operator that selects or rearranges elements, and its arguments after the first.
Step = tuple[Any, ...]


class Obstacle(Exception):
    """Why a call has no form in the plugin's operators. A decomposition would catch Declined."""


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def position_dtype(count: int) -> torch.dtype:
    """For positions among so many elements, whose ranges may end at twice that."""
    return torch.int32 if _bridge.is_missing(torch.int64) and count < 2**30 else torch.int64


def missing_dtype(node: fx.Node) -> str | None:
    """What the node needs and the device lacks, in words."""
    for val in leaves(node.meta.get("val")):
        if isinstance(val, Tensor) and _bridge.is_missing(val.dtype):
            return f"{val.dtype}, which the device lacks"
    return None


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize


def is_dense(tensor: Tensor) -> bool:
    return lies_in(tensor, memory_order(tensor))


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.numel() == _capacity(tensor) and is_dense(tensor)


def _steps_to(tensor: Tensor) -> list[Step] | None:
    """From the storage to the tensor before it is expanded, if slices of a grid can do that."""
    shape, strides, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset())
    moving = [dim for dim in memory_order(tensor) if shape[dim] > 1 and strides[dim]]
    outer, steps = _capacity(tensor), list[Step]()
    if moving and outer % strides[moving[0]]:
        span = shape[moving[0]] * strides[moving[0]]
        if (start := min(offset, outer - span)) < 0:
            return None
        steps += [(aten.view.default, [outer]), (aten.slice.Tensor, 0, start, start + span, 1)]
        outer, offset = span, offset - start
    grid, slices = list[int](), list[Step]()
    for size, stride in [*((shape[dim], strides[dim]) for dim in moving), (1, 1)]:
        start, offset = divmod(offset, stride)
        if outer % stride or start + size > outer // stride:
            return None
        if size < outer // stride:
            slices.append((aten.slice.Tensor, len(grid), start, start + size, 1))
        grid += [outer // stride] * (outer > 1)
        outer = stride
    return [
        *steps,
        (aten.view.default, grid),
        *slices,
        (aten.view.default, [shape[dim] for dim in moving]),
        (aten.permute.default, inverse(moving)),
        (aten.view.default, [size if dim in moving else 1 for dim, size in enumerate(shape)]),
    ]


def _shape(node: fx.Node) -> list[int]:
    return list(node.meta["val"].shape)


class Values:
    """For each storage, the node that has its present contents, in the order of memory."""

    def __init__(self, origin: Callable[[], fx.Node | None] = lambda: None) -> None:
        #: Gives the node of another graph that is being lowered, by which parity names a fault.
        self.origin = origin
        self.graph = fx.Graph()
        self.contents: dict[torch.UntypedStorage, fx.Node] = {}
        self.made: dict[str, fx.Node] = {}

    def typed(self, node: fx.Node, shape: Sequence[int], dtype: torch.dtype) -> fx.Node:
        node.meta["val"] = torch.empty(shape, dtype=dtype, device="meta")
        node.meta["origin"] = self.origin()
        return node

    def add(
        self, op: Any, shape: Sequence[int], result: torch.dtype, /, *args: Any, **kwargs: Any
    ) -> fx.Node:
        key = repr((op, args, kwargs))
        if key not in self.made:
            self.made[key] = self.typed(self.graph.call_function(op, args, kwargs), shape, result)
        return self.made[key]

    def call(self, op: Any, args: Any, kwargs: Any, results: Any) -> None:
        """Adds a call that fills ``results``, which is a tensor or a sequence of them."""
        if isinstance(results, Tensor):
            return self.write(results, self.add(op, results.shape, results.dtype, *args, **kwargs))
        node = self.graph.call_function(op, tuple(args), kwargs)
        node.meta.update(val=[None] * len(results), origin=self.origin())
        for index, result in enumerate(results):
            if result is not None:
                item = self.add(operator.getitem, result.shape, result.dtype, node, index)
                node.meta["val"][index] = item.meta["val"]
                self.write(result, item)

    def full(self, shape: Sequence[int], number: Any, dtype: torch.dtype) -> fx.Node:
        return self.add(aten.full.default, shape, dtype, list(shape), number, dtype=dtype)

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        if node.meta["val"].dtype == dtype:
            return node
        return self.add(aten._to_copy.default, _shape(node), dtype, node, dtype=dtype)

    def apply(self, node: fx.Node, op: Any, *args: Any) -> fx.Node:
        """A view, permutation, expansion or slice, merged with the one before where it can be."""
        if op is node.target is aten.view.default:
            return self.apply(node.all_input_nodes[0], op, *args)
        if op is node.target is aten.permute.default:
            earlier: Any = node.args[1]
            return self.apply(node.all_input_nodes[0], op, [earlier[dim] for dim in args[0]])
        shape = before = _shape(node)
        if op is aten.slice.Tensor:
            shape = [*before[: args[0]], args[2] - args[1], *before[args[0] + 1 :]]
        elif op is not aten.permute.default:
            shape = args[0]
        elif args[0] != sorted(args[0]):
            return self.add(
                op, [before[dim] for dim in args[0]], node.meta["val"].dtype, node, *args
            )
        if shape == before:
            return node
        implicit = {"implicit": False} if op is aten.expand.default else {}
        return self.add(op, shape, node.meta["val"].dtype, node, *args, **implicit)

    def read(self, tensor: Tensor, dtype: torch.dtype | None = None) -> fx.Node:
        dtype = dtype or tensor.dtype
        if tensor.is_conj() or tensor.is_neg() or tensor.layout != torch.strided:
            raise Obstacle("a conjugated, negated or sparse tensor")
        if tensor.numel() == 0:
            return self.full(tensor.shape, 0, dtype)
        if tensor.is_cpu:
            if tensor.numel() > 1:
                raise Obstacle("a table from the host")
            return self.full(tensor.shape, tensor.to(dtype).item(), dtype)
        node = self._storage(tensor)
        if _fills_storage(tensor):
            order = memory_order(tensor)
            node = self.apply(node, aten.view.default, [tensor.shape[dim] for dim in order])
            node = self.apply(node, aten.permute.default, inverse(order))
        elif steps := _steps_to(tensor):
            for step in steps:
                node = self.apply(node, *step)
        else:
            flat, index = self._flat(node), self._positions(tensor)
            arguments = flat, 0, index
            node = self.add(
                aten.gather.default, _shape(index), tensor.dtype, *arguments, sparse_grad=False
            )
            node = self.apply(node, aten.view.default, list(tensor.shape))
        return self.apply(self.cast(node, dtype), aten.expand.default, list(tensor.shape))

    def write(self, tensor: Tensor, node: fx.Node) -> None:
        if tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
            raise Obstacle("a write to the host, or to a conjugated or negated tensor")
        if tensor.numel() == 0:
            return
        node = self.apply(self.cast(node, tensor.dtype), aten.expand.default, list(tensor.shape))
        if _fills_storage(tensor):
            node = self.apply(node, aten.permute.default, memory_order(tensor))
        elif steps := _steps_to(tensor):
            node = self._put_back(self._storage(tensor), steps, node)
        else:
            flat = self._flat(self._storage(tensor))
            arguments = flat, 0, self._positions(tensor), self._flat(node)
            node = self.add(aten.scatter.src, _shape(flat), tensor.dtype, *arguments)
        self.contents[tensor.untyped_storage()] = node

    def _storage(self, tensor: Tensor) -> fx.Node:
        node = self.contents.get(tensor.untyped_storage())
        if node is None:
            return self.full([_capacity(tensor)], 0, tensor.dtype)
        held = node.meta["val"]
        if held.itemsize != tensor.itemsize or held.numel() != _capacity(tensor):
            raise Obstacle("a storage that is resized, or viewed with elements of another size")
        if held.dtype == tensor.dtype:
            return node
        return self.add(aten.view.dtype, held.shape, tensor.dtype, node, tensor.dtype)

    def _put_back(self, whole: fx.Node, steps: list[Step], part: fx.Node) -> fx.Node:
        if not steps:
            return part
        op, *args = steps[0]
        part = self._put_back(self.apply(whole, op, *args), steps[1:], part)
        if op is aten.view.default:
            return self.apply(part, op, _shape(whole))
        if op is aten.permute.default:
            return self.apply(part, op, inverse(args[0]))
        dtype = whole.meta["val"].dtype
        return self.add(aten.slice_scatter.default, _shape(whole), dtype, whole, part, *args)

    def _flat(self, node: fx.Node) -> fx.Node:
        return self.apply(node, aten.view.default, [math.prod(_shape(node))])

    def _positions(self, tensor: Tensor) -> fx.Node:
        """Where in its storage each element lies."""
        dtype = position_dtype(_capacity(tensor))
        total = self.full([], tensor.storage_offset(), dtype)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            total = self.apply(total, aten.view.default, [*_shape(total), 1])
            ends = (0, size * stride, stride) if stride else (0, 1, 1)
            row = self.add(
                aten.arange.start_step, [size if stride else 1], dtype, *ends, dtype=dtype
            )
            shape = [*_shape(total)[:-1], *_shape(row)]
            total = self.add(aten.add.Tensor, shape, dtype, total, row, alpha=1)
        return self._flat(self.apply(total, aten.expand.default, list(tensor.shape)))
