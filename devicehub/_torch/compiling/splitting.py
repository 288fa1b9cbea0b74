"""Splits a graph into programs that the plugin compiles, and the calls that it does not take.

Those calls keep their order, so random numbers and effects come as they do eagerly. A view is made
wherever it is used, inside a program or outside, so a program's results are always new tensors, and
whatever shared memory in the graph still does.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from devicehub._torch.compiling import lowering, programs
from devicehub._torch.compiling.shapes import is_static, restrided
from devicehub._torch.compiling.values import aten, inverse, is_dense
from devicehub._torch.device_module import cards
from devicehub._torch.fx import memory_order
from devicehub.plugin import Declined

#: In the ``meta`` of a node that is better left out of the programs.
OUTSIDE = "outside programs"


def _is_plain(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.device.type == cards.device_type()
        and value.layout == torch.strided
        and not (value.is_nested or value.is_conj() or value.is_neg())
        and is_static(value)
    )


def _results(node: fx.Node) -> list[Any]:
    return [each for each in tree_leaves(node.meta.get("val")) if each is not None]


def _device(node: fx.Node) -> torch.device | None:
    """The one card that an operator works on, if its tensors are all plain."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or OUTSIDE in node.meta:
        return None
    values: list[Any] = [*_results(node), *(each.meta.get("val") for each in node.all_input_nodes)]
    if lowering.depends_on_memory(op) or _may_write(node):
        return None
    devices = {each.device if _is_plain(each) else None for each in values}
    return devices.pop() if len(devices) == 1 and _results(node) else None


def _is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def _is_view(node: fx.Node) -> bool:
    if _is_item(node):
        return _is_view(node.all_input_nodes[0])
    target: Any = node.target
    return _device(node) is not None and (target.is_view or target in programs.RESHAPES)


def _with_items(nodes: Sequence[fx.Node]) -> dict[fx.Node, None]:
    return {each: None for node in nodes for each in (node, *filter(_is_item, node.users))}


def _permuted(graph: fx.Graph, node: fx.Node, order: list[int], val: Any) -> fx.Node:
    if order != sorted(order):
        node = graph.call_function(aten.permute.default, (node, order))
    node.meta.setdefault("val", val)
    return node


def _in_memory_order(val: Tensor) -> Tensor:
    order = memory_order(val)
    return restrided(val, [val.shape[dim] for dim in order], [val.stride(dim) for dim in order])


class _Part:
    """Some nodes as a graph of their own, which takes and gives tensors in the order of memory."""

    def __init__(self, nodes: Sequence[fx.Node], inline: Callable[[fx.Node], bool]) -> None:
        self.source, self.inline = fx.Graph(), inline
        self.inputs: list[fx.Node] = []
        self.copies: dict[fx.Node, fx.Node] = {}
        self.members = _with_items(nodes)
        for node in self.members:
            self._add(node)

    def _add(self, node: fx.Node) -> fx.Node:
        if node in self.copies:
            return self.copies[node]
        if node in self.members or self.inline(node):
            copy = self.source.node_copy(node, self._add)
        else:
            val = node.meta["val"]
            given = self.source.placeholder(f"input_{len(self.inputs)}")
            given.meta["val"] = _in_memory_order(val)
            self.inputs.append(node)
            copy = _permuted(self.source, given, inverse(memory_order(val)), val)
        return self.copies.setdefault(node, copy)

    def giving(self, outputs: Sequence[fx.Node]) -> fx.Graph:
        if not self.inputs:  # torch would not know the device of a call without tensors
            empty = restrided(outputs[0].meta["val"], [0], [1])
            self.source.placeholder("unused").meta["val"] = empty
        vals = [(self.copies[node], node.meta["val"]) for node in outputs]
        self.source.output(
            [_permuted(self.source, n, memory_order(val), _in_memory_order(val)) for n, val in vals]
        )
        return self.source


def alone(node: fx.Node) -> tuple[fx.Graph, list[fx.Node]]:
    """A graph of one operator with all its results, and the nodes that it takes."""
    source, val = fx.Graph(), node.meta["val"]
    given = {each: source.placeholder(each.name) for each in node.all_input_nodes}
    for each, placeholder in given.items():
        placeholder.meta["val"] = each.meta["val"]
    if not given:
        source.placeholder("unused").meta["val"] = restrided(_results(node)[0], [0], [1])
    results = [source.node_copy(node, given.__getitem__)]
    if not isinstance(val, Tensor):
        places = [index for index, each in enumerate(val) if each is not None]
        results = [source.call_function(operator.getitem, (results[0], at)) for at in places]
    for result, each in zip(results, _results(node), strict=True):
        result.meta["val"] = each
    source.output(results)
    return source, list(given)


class Splitter:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = fx.Graph()
        self.programs: list[programs.Program] = []
        self.copies: dict[fx.Node, fx.Node] = {}
        self.views = set(filter(_is_view, graph.nodes))
        self.answers: dict[tuple[Any, str], bool] = {}
        nodes = [n for n in graph.nodes if n not in self.views and not self._follows(n)]
        self._schedule(nodes, lowering.lowered_source)

    def _follows(self, node: fx.Node) -> bool:
        """Whether it picks one of a call's results, and so goes wherever the call goes."""
        return _is_item(node) and len(node.all_input_nodes) == 1

    def _passes(self, node: fx.Node, test: Callable[[fx.Graph], object]) -> bool:
        """Whether the node can be lowered, or compiled, by itself."""
        if _device(node) is None or not all(
            is_dense(each) and isinstance(each.storage_offset(), int) and not each.storage_offset()
            for each in _results(node)
        ):
            return False
        kinds = fx.map_arg((node.args, node.kwargs), _kind)
        key = test, repr((node.target, kinds))
        if key not in self.answers:
            try:
                self.answers[key] = bool(test(alone(node)[0]))
            except Declined:
                self.answers[key] = False
        return self.answers[key]

    def _bases(self, node: fx.Node) -> Iterator[fx.Node]:
        for each in node.all_input_nodes:
            yield from self._bases(each) if each in self.views or self._follows(each) else [each]

    def _schedule(self, nodes: list[fx.Node], test: Callable[[fx.Graph], object]) -> None:
        part: dict[fx.Node, None] = {}
        for node in nodes:
            if taken := self._passes(node, test):
                ends = bool(part) and _device(node) != _device(next(iter(part)))
            else:  # it goes before the part, if it can
                ends = _may_write(node) or not part.keys().isdisjoint(self._bases(node))
            if ends:
                self._place(list(part))
                part = {}
            if taken:
                part[node] = None
            else:
                self._leave(node)
        self._place(list(part))

    def _place(self, nodes: list[fx.Node]) -> None:
        try:
            self._call(nodes)
        except Declined:
            if len(nodes) == 1:
                self._leave(nodes[0])
            elif not all(self._passes(node, lowering.compiled) for node in nodes):
                self._schedule(nodes, lowering.compiled)
            else:
                self._place(nodes[: len(nodes) // 2])
                self._place(nodes[len(nodes) // 2 :])

    def _leave(self, node: fx.Node) -> None:
        self._outside(node)
        for item in filter(self._follows, node.users):
            self._leave(item)

    def _outside(self, node: fx.Node) -> fx.Node:
        if node not in self.copies:
            self.copies[node] = self.graph.node_copy(node, self._outside)
        return self.copies[node]

    def _escapes(self, node: fx.Node, members: dict[fx.Node, None]) -> bool:
        return any(
            self._escapes(user, members) if user in self.views else user not in members
            for user in node.users
        )

    def _call(self, nodes: list[fx.Node]) -> None:
        part, graph = _Part(nodes, self.views.__contains__), self.graph
        outputs = [node for node in part.members if self._escapes(node, part.members)]
        if not outputs:
            return
        program = lowering.compiled(part.giving(outputs))
        self.programs.append(program)
        given = program.source.find_nodes(op="placeholder")
        inputs = [
            _permuted(graph, self._outside(node), memory_order(node.meta["val"]), each.meta["val"])
            for node, each in zip(part.inputs, given, strict=False)
        ]
        if not inputs:
            val = given[0].meta["val"]
            options = {"dtype": val.dtype, "device": val.device}
            inputs = [graph.call_function(aten.empty.memory_format, ([0],), options)]
            inputs[0].meta["val"] = val
        call = graph.call_function(programs.call, (inputs, program.number))
        call.meta["val"] = [_in_memory_order(node.meta["val"]) for node in outputs]
        for index, node in enumerate(outputs):
            item, val = graph.call_function(operator.getitem, (call, index)), node.meta["val"]
            item.meta["val"] = call.meta["val"][index]
            self.copies[node] = _permuted(graph, item, inverse(memory_order(val)), val)


def _kind(node: fx.Node) -> Any:
    return node.meta["val"].dtype, node.meta["val"].shape


def _may_write(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        arguments = lowering.by_name(node.target, node.args, dict(node.kwargs))
        return node.target._schema.is_mutable or lowering.updates_statistics(node.target, arguments)
    return node.op == "output" or isinstance(node.target, torch._ops.HigherOrderOperator)
