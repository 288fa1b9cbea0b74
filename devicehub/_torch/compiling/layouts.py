"""Runs a traced graph with the strides that tracing assumed.

Tracing takes each result's strides from torch's fake tensors, which know nothing of a plugin: they
make a convolution's result contiguous, say, where the device keeps it channels-last as the CPU
does. A view that was traced for other strides fails, or reads the wrong elements.
"""

from __future__ import annotations

import copy
import operator
import threading
from typing import Any

import torch
from torch import Tensor, fx

from devicehub._torch.fx import hints, memory_order


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    """The tensor without gaps, and with its dimensions in this order in memory."""
    if tensor.permute(order).is_contiguous():
        return tensor
    options: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    return torch.empty_permuted(tensor.shape, order, **options).copy_(tensor)


def _makes_new_tensor(node: fx.Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    if isinstance(source.target, torch._ops.OpOverload):
        return not any(result.alias_info for result in source.target._schema.returns)
    return isinstance(source.target, torch._ops.HigherOrderOperator)


def _traced_order(node: fx.Node, result: Any) -> list[int] | None:
    traced = node.meta.get("val")
    if not (isinstance(result, Tensor) and isinstance(traced, Tensor) and _makes_new_tensor(node)):
        return None
    if result.layout != torch.strided or traced.dim() != result.dim():
        return None
    strides = hints(traced.stride())
    return None if None in strides or 0 in strides else memory_order(traced)


class _FirstRun(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.differing: dict[fx.Node, list[int]] = {}

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if order := _traced_order(node, result):
            ordered = _in_order(result, order)
            if ordered is not result:
                self.differing[node] = order
            return ordered
        return result


class AsTraced:
    """Takes a list of inputs, and empties it so that each can go after its last use."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._boxed_call = True  # on the instance, where AOTAutograd's wrappers copy it from
        self.module = fx.GraphModule(module, copy.deepcopy(module.graph))
        self.ready = False
        self.lock = threading.RLock()

    def __call__(self, inputs: list[Any]) -> Any:
        if not self.ready:
            with self.lock:
                if not self.ready:
                    first = _FirstRun(self.module)
                    outputs = first.boxed_run(inputs)
                    self._rewrite(first.differing)
                    return outputs
        return self.module.forward(inputs)

    def _rewrite(self, differing: dict[fx.Node, list[int]]) -> None:
        graph = self.module.graph
        for node, order in differing.items():
            users = list(node.users)
            with graph.inserting_after(node):
                ordered = graph.call_function(_in_order, (node, order))
            for user in users:
                user.replace_input_with(node, ordered)
        placeholders = graph.find_nodes(op="placeholder")
        with graph.inserting_before(next(iter(graph.nodes))):
            inputs = graph.placeholder("boxed_inputs")
            for node in reversed(placeholders):
                node.replace_all_uses_with(graph.call_method("pop", (inputs,)))
        for node in placeholders:
            graph.erase_node(node)
        self.module.recompile()
        self.ready = True
