"""The operator ``devicehub::compiled``, as which each graph that the plugin has compiled runs.

Being an operator, it has its inputs unpacked and made contiguous, is counted by ``routes()``, and
has a CPU kernel against which parity checks it.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from devicehub.plugin import Kernel, Launch, Operand, Run, Takes

NAME = "devicehub::compiled"
aten = torch.ops.aten
#: In a program, where strides mean nothing, they may have to copy.
RESHAPES = {aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default}

_numbers = itertools.count()
_programs: weakref.WeakValueDictionary[int, Program] = weakref.WeakValueDictionary()


def _kind(value: Any) -> tuple[torch.dtype, tuple[int, ...]]:
    return value.dtype, tuple(value.shape)


def outputs_of(graph: fx.Graph) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    results: Any = graph.find_nodes(op="output")[0].args[0]
    return [_kind(each.meta["val"]) for each in results]


class Program:
    """It lasts as long as something holds it, as the graphs that call it do."""

    def __init__(
        self, source: fx.Graph, graph: fx.GraphModule, function: Callable[..., Any]
    ) -> None:
        #: The program's own operators, and the same in the plugin's.
        self.source, self.graph = source, graph
        #: What the plugin's ``compile`` returned.
        self.function = function
        self.inputs = [_kind(node.meta["val"]) for node in source.find_nodes(op="placeholder")]
        self.outputs = outputs_of(source)
        self.number = next(_numbers)
        _programs[self.number] = self


def find(number: int) -> Program:
    if (program := _programs.get(number)) is None:
        raise LookupError(f"{NAME} has no program {number} in this process.")
    return program


def on_device(op: Any, kwargs: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    makes = isinstance(op, torch._ops.OpOverload) and "Device? device" in str(op._schema)
    return {**kwargs, "device": device} if makes else dict(kwargs)


class Interpreter(fx.Interpreter):
    """Runs a graph of values on the device of its inputs, whichever that is.

    If they are wider than it expects, as a reference's are, it computes in that width throughout.
    """

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(torch.nn.Module(), graph=graph)
        self.extra_traceback = False
        self.node: fx.Node | None = None

    def __call__(self, *inputs: Tensor) -> Any:
        pairs = zip(self.graph.find_nodes(op="placeholder"), inputs, strict=True)
        retyped = [each.dtype for node, each in pairs if each.dtype != node.meta["val"].dtype]
        self.device, self.width = inputs[0].device, retyped[0].to_real() if retyped else None
        return self.run(*inputs, enable_io_processing=False)

    def run_node(self, node: fx.Node) -> Any:
        self.node = node
        return super().run_node(node)

    def _widened(self, value: Any) -> Any:
        inexact = isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex)
        return torch.promote_types(value, self.width) if inexact and self.width else value

    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if target in RESHAPES:
            return args[0].reshape(args[1])
        kwargs = on_device(target, kwargs, self.device)
        return target(*map(self._widened, args), **{k: self._widened(v) for k, v in kwargs.items()})


def interpret(graph: fx.Graph, *inputs: Tensor) -> Any:
    return Interpreter(graph)(*inputs)


def call(inputs: list[Tensor], number: int) -> list[Tensor]:
    """Tracing can be wrong about an eager call's results, such as a norm's statistics."""
    expected = find(number).inputs
    if list(map(_kind, inputs)) != expected:
        inputs = [each.to(dtype) for each, (dtype, _) in zip(inputs, expected, strict=True)]
        if list(map(_kind, inputs)) != expected:
            return _call_by_call(inputs, number)
    return torch.ops.devicehub.compiled.default(inputs, number)


def _call_by_call(inputs: list[Tensor], number: int) -> list[Tensor]:
    program = find(number)
    results = interpret(program.source, *inputs)
    if list(map(_kind, inputs)) == program.inputs:  # and so not a reference's wider ones
        results = [
            each.to(dtype) for each, (dtype, _) in zip(results, program.outputs, strict=True)
        ]
    return [each.clone(memory_format=torch.contiguous_format) for each in results]


def _on_meta(inputs: list[Tensor], program: int) -> list[Tensor]:
    return [inputs[0].new_empty(shape, dtype=dtype) for dtype, shape in find(program).outputs]


@functools.cache
def define() -> torch.library.Library:
    library = torch.library.Library("devicehub", "FRAGMENT")
    library.define("compiled(Tensor[] inputs, int program) -> Tensor[]")
    library.impl("compiled", _call_by_call, "CPU")
    library.impl("compiled", _on_meta, "Meta")
    return library


def _prepare(inputs: list[Operand], number: int) -> Run:
    if list(map(_kind, inputs)) != find(number).inputs:
        raise ValueError(f"{NAME}: program {number} was compiled for other dtypes or shapes.")

    def run(launch: Launch) -> None:
        program = find(number)  # a kept plan must not keep it alive
        outputs = [launch.output(index, *each) for index, each in enumerate(program.outputs)]
        program.function(launch, [launch.memory(each) for each in inputs], outputs)

    return run


def kernel() -> Kernel:
    """For a plugin whose memory has byte addresses."""
    return Kernel(NAME, _prepare, Takes.OWN_OUTPUTS)
