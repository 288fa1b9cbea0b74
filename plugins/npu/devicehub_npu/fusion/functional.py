"""Changing an ATen graph, in which only the last nodes write, and only into its inputs."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._pytree import tree_leaves

from devicehub_npu.fusion.values import value

aten = torch.ops.aten


def is_pure(node: fx.Node) -> bool:
    """Whether its results depend on its arguments alone, and it does nothing else."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload):
        return op is operator.getitem
    effects = op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags
    gives_tensors = any(isinstance(each, torch.Tensor) for each in tree_leaves(value(node)))
    return op.namespace in ("aten", "npu") and gives_tensors and not effects


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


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
    args, kwargs = fx.map_arg((args, kwargs), value)
    with enable_python_dispatcher(), torch.no_grad(), torch.autocast("npu", enabled=False):
        node.meta["val"] = target(*args, **kwargs)
    return node


def replace(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    erase(old)


def erase(node: fx.Node) -> None:
    """Also what only this node needed."""
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for each in inputs:
        if not each.users and not each._erased and is_pure(each):
            erase(each)


def bring_before(node: Any, place: fx.Node) -> bool:
    """Whether the node now comes first. Only a weight's transposes and casts are moved."""
    if node < place:
        return True
    moves = aten.t.default, aten.permute.default, aten.transpose.int, aten._to_copy.default
    if node.target in moves and bring_before(node.args[0], place):
        place.prepend(node)
        return True
    return False
