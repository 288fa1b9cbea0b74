"""Runs a functional graph through the plugin's compiler, as far as that takes it."""

from __future__ import annotations

import copy
import operator
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from devicehub import _bridge
from devicehub._torch import private
from devicehub._torch.compiling.shapes import Symbols, is_static, restrided
from devicehub._torch.compiling.splitting import OUTSIDE, Splitter
from devicehub._torch.compiling.values import aten
from devicehub._torch.device_module import cards

#: The sets of shapes for which one graph is compiled. Further ones run call by call.
MOST_SHAPES = 64

Function = Callable[[list[Any]], Any]


class Offloaded:
    """``runner`` makes a function of a graph whose compiled parts are calls of one operator."""

    def __init__(
        self, module: fx.GraphModule, runner: Callable[[fx.GraphModule], Function]
    ) -> None:
        self._boxed_call = True  # on the instance, where AOTAutograd's wrappers copy it from
        self.module, self.runner = module, runner
        self.symbols = Symbols(module.graph)
        self.functions: dict[tuple[int, ...] | None, Function] = {}
        self.programs: list[object] = []  # which last while this holds them
        self.lock = threading.RLock()

    def __call__(self, inputs: list[Any]) -> Any:
        sizes = self.symbols.values_in(inputs)
        return (self.functions.get(sizes) or self._function(sizes))(inputs)

    def _function(self, sizes: tuple[int, ...]) -> Function:
        with self.lock, private.disable_current_modes():
            if sizes not in self.functions and len(self.functions) < MOST_SHAPES:
                self.functions[sizes] = self._compile(sizes)
            elif sizes not in self.functions and None not in self.functions:
                warnings.warn(
                    f"A compiled function has met more than {MOST_SHAPES} sets of shapes, and runs "
                    "further ones call by call. Pad its inputs to fewer shapes.",
                    stacklevel=1,
                )
                self.functions[None] = self.runner(self.module)
            return self.functions.get(sizes) or self.functions[None]

    def _compile(self, sizes: tuple[int, ...]) -> Function:
        graph = self.module.graph
        graph = self.symbols.specialise(graph, sizes) if sizes else copy.deepcopy(graph)
        for node in list(graph.nodes):
            with graph.inserting_before(node):
                if node.target is aten.native_dropout.default:
                    _draw_mask_apart(node)
                elif torch.Tag.pointwise in getattr(node.target, "tags", ()):
                    _upload_numbers(node)
        split = Splitter(graph)
        self.programs += split.programs
        return self.runner(fx.GraphModule(self.module, split.graph))


def _add(graph: fx.Graph, val: Any, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = graph.call_function(op, args, kwargs)
    node.meta["val"] = val
    return node


def _draw_mask_apart(node: Any) -> None:
    """The mask does not depend on the values, so drawing it need not end a program."""
    (x, p, train), (result, mask), graph = node.args, node.meta["val"], node.graph
    if not (isinstance(p, float) and 0 < p < 1 and train is not False):
        return
    if not (is_static(result) and x.meta["val"].is_contiguous() and not result.is_cpu):
        return
    options = {"dtype": result.dtype, "device": result.device}
    zeros = _add(graph, result, aten.zeros.default, list(result.shape), **options)
    zeros.meta[OUTSIDE] = True
    drawn = _add(graph, (result, mask), node.target, zeros, p, train)
    kept = _add(graph, mask, operator.getitem, drawn, 1)
    scaled = _add(graph, result, aten.native_dropout_backward.default, x, kept, 1 / (1 - p))
    for item in list(node.users):
        item.replace_all_uses_with((scaled, kept)[item.args[1]])
        graph.erase_node(item)
    graph.erase_node(node)


def _upload_numbers(node: Any) -> None:
    """Makes a number that changes between calls an input of the program, as a 0-dim tensor."""
    result, graph = node.meta.get("val"), node.graph
    if not (isinstance(result, Tensor) and result.device.type == cards.device_type()):
        return
    for position, argument in enumerate(node.args):
        val = argument.meta.get("val") if isinstance(argument, fx.Node) else None
        if isinstance(val, Tensor) and val.is_cpu and val.dim() == 0:
            if _bridge.is_missing(val.dtype):
                continue  # a kernel can still take it from the host
            number = _add(graph, None, aten._to_copy.default, argument, device=result.device)
            dtype = val.dtype
        elif isinstance(val, torch.SymInt) and position == 1 and (op := _with_tensor(node)):
            floating = result.is_floating_point()
            dtype = torch.promote_types(result.dtype, torch.float32) if floating else torch.int64
            on_host = _add(
                graph, None, aten.scalar_tensor.default, argument, dtype=dtype, device=CPU
            )
            number = _add(graph, None, aten._to_copy.default, on_host, device=result.device)
            node.target = op
        else:
            continue
        number.meta["val"] = restrided(result, (), (), dtype=dtype)
        node.update_arg(position, number)


CPU = torch.device("cpu")
WITH_NUMBERS = {aten.add, aten.sub, aten.mul, aten.div}
WITH_NUMBERS |= {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}


def _with_tensor(node: Any) -> Any:
    """The overload for a 0-dim tensor, where that promotes as the number does."""
    packet, first = node.target.overloadpacket, getattr(node.args[0], "meta", {}).get("val")
    if packet in WITH_NUMBERS and len(node.args) == 2 and isinstance(first, Tensor) and first.dim():
        return {packet.Scalar: packet.Tensor, packet.Tensor: packet.Tensor}.get(node.target)
    return None
