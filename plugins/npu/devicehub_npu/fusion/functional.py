"""Changing an ATen graph, in which only the last nodes write, and only into its inputs."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from devicehub.fx import leaves, schemas, traced, value

aten = torch.ops.aten


def is_pure(node: fx.Node) -> bool:
    """Whether its results depend on its arguments alone, and it does nothing else."""
    op: Any = node.target
    if not hasattr(op, "overloadpacket"):
        return op is operator.getitem
    if not schemas(op)[0].name.startswith(("aten::", "npu::")):
        return False
    effects = _writes(node) or torch.Tag.nondeterministic_seeded in op.tags
    return not effects and any(isinstance(each, torch.Tensor) for each in leaves(value(node)))


def _writes(node: fx.Node) -> bool:
    return any(each.is_mutable for each in schemas(node.target))


def writes_only_at_end(graph: fx.Graph) -> bool:
    rest = itertools.dropwhile(lambda node: not _writes(node), graph.nodes)
    return all(node.target is aten.copy_.default or node.op == "output" for node in rest)


def is_backward(graph: fx.Graph) -> bool:
    return any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))


def calls(graph: fx.Graph, *targets: Any) -> list[fx.Node]:
    return [node for node in graph.nodes if node.target in targets]


def emit(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    with torch.no_grad(), torch.autocast("npu", enabled=False):
        node.meta["val"] = traced(target, *args, **kwargs)
    return node


def replace(old: fx.Node, new: fx.Node, can_go: Callable[[fx.Node], bool] = is_pure) -> None:
    """It also erases what only the old node needed."""
    old.replace_all_uses_with(new)
    unused = [old]
    while unused:
        inputs = unused[-1].all_input_nodes
        old.graph.erase_node(unused.pop())
        unused += [each for each in inputs if not each.users and can_go(each)]


def bring_before(node: Any, place: fx.Node) -> bool:
    """Whether the node now comes first. Only a weight's transposes and casts are moved."""
    if node < place:
        return True
    moves = aten.t.default, aten.permute.default, aten.transpose.int, aten._to_copy.default
    if node.target in moves and bring_before(node.args[0], place):
        place.prepend(node)
        return True
    return False
