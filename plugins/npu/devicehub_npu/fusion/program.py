"""Dynamo's graph, and when a part of it may be replaced.

It is not functional: nodes write tensors in place, and switch gradients or autocast on and off. A
fused operator reads its inputs later than the pattern did, and keeps other tensors for its
gradient. So a pattern must lie between two switches, and nothing may write its tensors once it has
begun.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from devicehub.fx import is_plain, leaves, schemas, traced, value
from devicehub_npu.fusion.functional import replace
from devicehub_npu.fusion.spellings import CHEAP, name_of, read
from devicehub_npu.fusion.values import is_dense

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_IN_PLACE = {"setitem", "setattr", *(f"i{name}" for name in _OPERATORS.split())}
_OUT_OF_PLACE = {"iadd": "add", "imul": "mul", "itruediv": "div"} | {
    f"{name}_": name for name in ("add", "mul", "div", "masked_fill")
}
_FRESH = "add", "mul", "div", "masked_fill", "matmul", "linear"


def mentions(graph: fx.Graph, word: str) -> bool:
    """For torch's own switches, whose exact names differ between its releases."""
    return any(word in str(node.target) for node in graph.nodes if node.op == "call_function")


def _subgraphs(node: fx.Node) -> list[fx.GraphModule]:
    module = node.graph.owning_module
    names = [str(each.target) for each in node.all_input_nodes if each.op == "get_attr"]
    found = [getattr(module, name, None) for name in names]
    return [each for each in found if isinstance(each, fx.GraphModule)]


def checkpointed_parts(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """Without those under a policy, which names the operators that the program calls."""
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            for part in _subgraphs(node):
                if "_checkpoint_context_fn" not in part.meta:
                    yield from (part, *checkpointed_parts(part))


def _written(node: fx.Node) -> list[Any]:
    """The arguments that the node may write."""
    if not node.op.startswith("call_"):
        return []
    if name := name_of(node):
        given = dict(node.kwargs)
        if inspect.isfunction(node.target):
            given |= zip(inspect.signature(node.target).parameters, node.args, strict=False)
        bare = name.strip("_")
        marked = name.endswith("_") and not name.endswith("__") and bare not in ("and", "or")
        if marked or bare in _IN_PLACE or given.get("inplace"):
            return leaves(node.args[0] if node.args else node.kwargs)
        return leaves(given.get("out", []))
    if parts := _subgraphs(node):
        writes = any(_written(inner) for part in parts for inner in part.graph.nodes)
    else:
        declared = schemas(node.target)
        writes = not declared or any(each.is_mutable for each in declared)
    return node.all_input_nodes if writes else []


def _storages(node: Any) -> Iterator[StorageWeakRef | None]:
    """None stands for any storage, since a wrapper may hold any."""
    for each in leaves(value(node)):
        if isinstance(each, torch.Tensor):
            yield StorageWeakRef(each.untyped_storage()) if is_plain(each) else None


def _is_switch(node: fx.Node) -> bool:
    """Any call that gives neither a tensor nor a number may be one."""
    kinds = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float
    gives = any(isinstance(each, kinds) for each in leaves(value(node)))
    return node.op.startswith("call_") and not gives and name_of(node) != "setitem"


class Program:
    def __init__(self, module: fx.GraphModule) -> None:
        self.graph = module.graph
        #: For each node, the number of switches before it, and its position.
        self._places: dict[fx.Node, tuple[int, int]] = {}
        self._last_writes: dict[StorageWeakRef | None, int] = {}
        self._shared: dict[str, fx.Node] = {}
        self.chooses_attention = mentions(self.graph, "sdpa_kernel")
        switches = 0
        for position, node in enumerate(self.graph.nodes):
            switches += _is_switch(node)
            self._places[node] = switches, position
            self._make_out_of_place(node)
            for each in _written(node):
                self._last_writes |= dict.fromkeys(_storages(each), position)

    def _make_out_of_place(self, node: fx.Node) -> None:
        """As ``scores += mask`` can be, where nothing else sees the tensor."""
        if (name := _OUT_OF_PLACE.get(name_of(node))) and node.args:
            x: Any = node.args[0]
            if read(x)[0] not in _FRESH or len(x.users) > 1 or not is_dense(x):
                return
            dtypes = {value(each).dtype for each in node.all_input_nodes if is_plain(each)}
            if dtypes <= {value(x).dtype, torch.bool} and self.in_one_mode([x, node]):
                node.op, node.target = "call_method", name

    def in_one_mode(self, nodes: Sequence[fx.Node]) -> bool:
        return len({self._places[node][0] for node in nodes}) == 1

    def is_unwritten(self, nodes: Sequence[Any], since: Sequence[fx.Node]) -> bool:
        """Whether the tensors keep their values from the first of these nodes on."""
        start = min(self._places[node][1] for node in since)
        storages = {None, *(storage for node in nodes for storage in _storages(node))}
        return all(self._last_writes.get(storage, -1) < start for storage in storages)

    def can_replace(self, root: fx.Node, *inputs: Any) -> bool:
        """Whether one call can stand for the nodes that compute ``root`` from ``inputs``."""
        inner, pending = {root}, [root]
        while pending:
            for each in read(pending.pop())[1:]:
                if is_plain(each) and each not in inner and each not in inputs:
                    inner.add(each)
                    pending.append(each)
        gone = {root}
        for node in sorted(inner, reverse=True):
            if node.users.keys() <= gone:
                gone.add(node)
        nodes = list(inner)
        return (
            all(read(node)[0] in CHEAP for node in inner - gone)
            and self.in_one_mode(nodes)
            and self.is_unwritten([*nodes, *inputs], nodes)
        )

    def call(self, before: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
        with self.graph.inserting_before(before):
            node = self.graph.call_function(function, args)
        node.meta = {key: item for key, item in before.meta.items() if key != "example_value"}
        self._places[node] = self._places[before]
        return node

    def shared(self, before: fx.Node, identity: Any, function: Any, *args: Any) -> fx.Node:
        """A call without gradient that later patterns reuse, if theirs has the same identity."""
        key = str((function, _identity(identity)))
        if key not in self._shared or before < self._shared[key]:
            self._shared[key] = self.call(before, function, *args)
        return self._shared[key]

    def cast(self, before: fx.Node, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        if value(x).dtype == dtype:
            return x
        node = self.call(before, torch.Tensor.to, x, dtype)
        node.op, node.target = "call_method", "to"
        node.meta["example_value"] = traced(torch.Tensor.to, x, dtype)
        return node

    def replace(self, root: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
        """The function must give the dtype and strides of ``root``."""
        node = self.call(root, function, *args)
        node.meta["example_value"] = value(root)
        replace(root, node, lambda each: bool(read(each)[0]) and not _written(each))
        return node


def _identity(argument: Any) -> Any:
    """Each layer makes its own view of a mask, in the same words."""

    def of_node(node: fx.Node) -> Any:
        if read(node)[0] in ("reshape", "expand", "permute") or _is_slice(node):
            return name_of(node), _identity(node.args), _identity(node.kwargs)
        return str(value(node)) if isinstance(value(node), torch.SymInt) else node.name

    return fx.map_arg(argument, of_node)


def _is_slice(node: fx.Node) -> bool:
    return name_of(node) == "getitem" and sum(map(is_plain, node.all_input_nodes)) == 1
