"""Makes a graph with dynamic shapes into one for each set of shapes that it meets."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map

SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def _sizes(value: Any) -> Sequence[Any]:
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        return (*value.shape, *value.stride())
    return ()


def is_static(value: Any) -> bool:
    return all(isinstance(size, int) for size in _sizes(value))


def restrided(
    like: Any,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int = 0,
    storage: Any = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """A fake tensor with the dtype and device of another."""
    storage = torch.UntypedStorage(device="meta") if storage is None else storage
    plain = torch.empty(0, dtype=dtype or like.dtype, device="meta")
    plain.set_(storage, offset, shape, strides)
    return type(like)(like.fake_mode, plain, like.device)


class Symbols:
    """Those on which shapes depend. Any other, such as a step's number, stays an input."""

    def __init__(self, graph: fx.Graph) -> None:
        values = tree_leaves([node.meta.get("val") for node in graph.nodes])
        sizes = (size for value in values for size in _sizes(value) if not isinstance(size, int))
        wanted = {symbol for size in sizes for symbol in size.node.expr.free_symbols}
        #: For each, the position of an input, and unless that is the number, one in its sizes.
        self.places = {
            size.node.expr: place for size, place in _given(graph) if size.node.expr in wanted
        }

    def values_in(self, inputs: list[Any]) -> tuple[int, ...]:
        return tuple(
            inputs[index] if at is None else _sizes(inputs[index])[at]
            for index, at in self.places.values()
        )

    def specialise(self, graph: fx.Graph, values: Sequence[int]) -> fx.Graph:
        known = dict(zip(self.places, values, strict=True))
        storages: dict[Any, torch.UntypedStorage] = {}

        def concrete(value: Any) -> Any:
            if type(value) in SYMBOLIC and value.node.expr.free_symbols <= known.keys():
                return SYMBOLIC[type(value)](value.node.expr.xreplace(known))
            if is_static(value) or value.is_conj() or value.is_neg():
                return value
            *sizes, offset = map(concrete, (*_sizes(value), value.storage_offset()))
            if not all(isinstance(size, int) for size in sizes):
                return value  # it depends on data
            storage = storages.setdefault(
                value.untyped_storage(), torch.UntypedStorage(device="meta")
            )
            offset = offset if isinstance(offset, int) else 0
            return restrided(value, sizes[: value.dim()], sizes[value.dim() :], offset, storage)

        graph, numbers = copy.deepcopy(graph), dict[fx.Node, Any]()
        for node in graph.nodes:
            node.args, node.kwargs = fx.map_arg(
                (node.args, node.kwargs), lambda n: numbers.get(n, n)
            )
            if "val" in node.meta:
                was_symbolic = type(node.meta["val"]) in SYMBOLIC
                node.meta["val"] = value = tree_map(concrete, node.meta["val"])
                if was_symbolic and type(value) not in SYMBOLIC:
                    numbers[node] = value
        for node in numbers:
            if node.op != "placeholder":
                graph.erase_node(node)
        return graph


def _given(graph: fx.Graph) -> Iterator[tuple[torch.SymInt, tuple[int, int | None]]]:
    for index, node in enumerate(graph.find_nodes(op="placeholder")):
        value = node.meta.get("val")
        for at, size in [*enumerate(_sizes(value)), (None, value)]:
            if isinstance(size, torch.SymInt):
                yield size, (index, at)
