"""Runs a graph from C++, as a prepared list of the plugin's kernels and copies.

The list is recorded from an ordinary run, so only a graph whose whole effect is its work on one
card can have one. The recorder notices what happens on the card, and this file the rest.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from devicehub import _bridge
from devicehub._torch import vendor_operators
from devicehub._torch.compiling.layouts import AsTraced
from devicehub._torch.device_module import cards

Boxed = Callable[[list[Any]], Any]

#: Their functions call torch's operators, compute with sizes, or switch autocast.
_PLAIN_MODULES = {
    *("_operator", "math", "torch", "torch._tensor", "torch.functional", "torch.nn.functional"),
    *("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special"),
    "torch.amp.autocast_mode",
}
_HOST_EFFECTS = {"_print", "backward", "detach_", "record_stream", "requires_grad_", "retain_grad"}
_numbers = itertools.count()


def _is_plain(node: fx.Node) -> bool:
    target: Any = getattr(node.target, "overloadpacket", node.target)
    if node.op not in ("call_function", "call_method"):
        return node.op != "call_module"
    if getattr(target, "__name__", target) in _HOST_EFFECTS:
        return False
    if isinstance(target, torch._ops.OpOverloadPacket):
        namespace, _, name = str(target).partition(".")
        return namespace in ("aten", "prims") or f"{namespace}::{name}" in vendor_operators.defined
    return (
        node.op == "call_method"
        or target is torch._C._set_grad_enabled
        or getattr(target, "__module__", None) in _PLAIN_MODULES
    )


def _card(module: fx.GraphModule) -> int | None:
    values = [node.meta.get("val", node.meta.get("example_value")) for node in module.graph.nodes]
    devices = {x.device for x in torch.utils._pytree.tree_leaves(values) if isinstance(x, Tensor)}
    found = [device.index for device in devices if device.type == cards.device_type()]
    return found[0] if len(found) == 1 else None


def _listed(module: fx.GraphModule, function: Boxed) -> Boxed:
    card = _card(module)
    if card is None or not all(map(_is_plain, module.graph.nodes)):
        return function
    run = functools.partial(_bridge.run_prepared, next(_numbers), card)
    nodes = module.graph.find_nodes(op="get_attr")
    constants = (operator.attrgetter(str(node.target))(module) for node in nodes)
    held = [each for each in constants if not (isinstance(each, Tensor) and each.is_cpu)]
    if not held:
        return functools.partial(run, function)

    # The recorder knows only the memory of inputs, so the graph's constants pose as further ones.
    def without_constants(inputs: list[Any]) -> Any:
        del inputs[-len(held) :]
        return function(inputs)

    def with_constants(inputs: list[Any]) -> Any:
        inputs += held
        return run(without_constants, inputs)

    return with_constants


def from_aot_autograd(module: fx.GraphModule) -> Boxed:
    function: Any = functools.partial(_listed(module, AsTraced(module)))
    function._boxed_call = True
    return function


def from_dynamo(module: fx.GraphModule) -> Callable[..., Any]:
    function = _listed(module, lambda inputs: module.forward(*inputs))
    return lambda *inputs: function(list(inputs))
