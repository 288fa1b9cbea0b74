"""From a plugin's buffers and compiler to the allocator and kernels of any other plugin."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

from torch.fx import GraphModule, Node

from devicehub import decompositions
from devicehub._core.buffers import kernels
from devicehub._core.buffers.cells import Place
from devicehub._core.buffers.memory import Memory
from devicehub._core.buffers.programs import Program, Runtime
from devicehub._core.buffers.views import contiguous
from devicehub._torch.compiling import backend, programs
from devicehub._torch.compiling.values import Values
from devicehub._torch.device_module import cards
from devicehub.plugin import (
    Allocator,
    Buffers,
    Compiler,
    Decomposition,
    Device,
    Kernel,
    Launch,
    Native,
)


def problem_with(device: Device | Native, compiler: Compiler, others: Sequence[object]) -> str:
    """``others`` are the plugin's kernels and formats, which would need byte addresses."""
    if not isinstance(device, Device):
        return "it needs a Device in Python"
    if not all(each is None or isinstance(each, Decomposition) for each in others):
        return "it can have decompositions, but no kernels or formats"
    if not compiler.compile:
        return "it needs a Compiler with compile"
    missing = [op for op in kernels.REQUIRED if op not in compiler.operators]
    return f"its Compiler needs the operators {', '.join(missing)}" if missing else ""


def adopt(device: Device, buffers: Buffers, compiler: Compiler) -> tuple[Allocator, list[Kernel]]:
    assert compiler.compile
    runtime = Runtime(buffers, compiler.compile)
    on_cells = dataclasses.replace(compiler, compile=functools.partial(_compile, runtime))
    entries = backend.adopt(on_cells, decompositions.find)
    return Memory(runtime, device.cards), [*entries, *kernels.kernels(runtime, compiler.operators)]


def _compile(runtime: Runtime, module: GraphModule) -> Callable[..., None]:
    """Takes a graph of ``torch.compile``, and gives what a plugin with byte addresses would."""
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    reads = [contiguous(each.dtype, tuple(each.shape)) for each in inputs]
    writes = [contiguous(*each) for each in programs.outputs_of(module.graph)]

    def recipe(values: Values, operands: list[Node], _: object) -> list[Node]:
        return kernels.inline(values, module.graph, operands)

    program = Program(runtime, recipe, reads, writes)
    # Only now can a graph that is declined still be split.
    program.compile_for_own_cells(cards.current_device())

    def run(launch: Launch, inputs: Sequence[Place], outputs: Sequence[Place]) -> None:
        program.run(launch.card, [*inputs, *outputs])

    return run
