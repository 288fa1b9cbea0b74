"""The operator ``devicehub::compiled``, as which each graph that the plugin has compiled runs.

Being an operator, it has its inputs unpacked and made contiguous, is counted by ``routes()``, and
has a CPU kernel against which parity checks it.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from devicehub.plugin import Kernel, Launch, Operand, Run, Takes

NAME = "devicehub::compiled"

_numbers = itertools.count()
_programs: weakref.WeakValueDictionary[int, Program] = weakref.WeakValueDictionary()


def outputs_of(graph: fx.Graph) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    results: Any = graph.find_nodes(op="output")[0].args[0]
    return [(each.meta["val"].dtype, tuple(each.meta["val"].shape)) for each in results]


class Program:
    """It lasts as long as something holds it, as the graphs that call it do."""

    def __init__(
        self, source: fx.Graph, graph: fx.GraphModule, function: Callable[..., Any]
    ) -> None:
        #: The program's own operators, and the same in the plugin's.
        self.source, self.graph = source, graph
        #: What the plugin's ``compile`` returned.
        self.function = function
        self.outputs = outputs_of(source)
        self.number = next(_numbers)
        _programs[self.number] = self


def find(number: int) -> Program:
    if (program := _programs.get(number)) is None:
        raise LookupError(f"{NAME} has no program {number} in this process.")
    return program


class Interpreter(fx.Interpreter):
    """Runs a program's source on the device of its inputs, whichever that is."""

    def __init__(self, source: fx.Graph, device: torch.device) -> None:
        super().__init__(torch.nn.Module(), graph=source)
        self.extra_traceback = False
        self.device = device

    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return target(
            *args, **({**kwargs, "device": self.device} if "device" in kwargs else kwargs)
        )


def interpret(source: fx.Graph, *inputs: Tensor) -> Any:
    return Interpreter(source, inputs[0].device).run(*inputs, enable_io_processing=False)


def _on_cpu(inputs: list[Tensor], program: int) -> list[Tensor]:
    results = interpret(find(program).source, *inputs)
    return [each.clone(memory_format=torch.contiguous_format) for each in results]


def _on_meta(inputs: list[Tensor], program: int) -> list[Tensor]:
    return [inputs[0].new_empty(shape, dtype=dtype) for dtype, shape in find(program).outputs]


@functools.cache
def define() -> torch.library.Library:
    library = torch.library.Library("devicehub", "FRAGMENT")
    library.define("compiled(Tensor[] inputs, int program) -> Tensor[]")
    library.impl("compiled", _on_cpu, "CPU")
    library.impl("compiled", _on_meta, "Meta")
    return library


def _prepare(inputs: list[Operand], number: int) -> Run:
    def run(launch: Launch) -> None:
        program = find(number)  # a kept plan must not keep it alive
        outputs = [launch.output(index, *each) for index, each in enumerate(program.outputs)]
        program.function(launch, [launch.memory(each) for each in inputs], outputs)

    return run


def kernel() -> Kernel:
    """For a plugin whose memory has byte addresses."""
    return Kernel(NAME, _prepare, Takes.OWN_OUTPUTS)
