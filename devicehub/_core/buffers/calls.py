"""From the arguments of a kernel to a program, which serves all calls of the same form."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.fx import Node

from devicehub._core.buffers.programs import Program, Runtime
from devicehub._core.buffers.views import View, contiguous
from devicehub._torch.compiling.values import Values
from devicehub.plugin import Launch, Operand, Run

#: ``emit(values, outputs, *arguments)`` gives a node for each of the outputs, which are ``View``s.
Emit = Callable[..., Sequence[Any]]


class Fixed:
    """An argument that is compiled in. Python holds 0, -0.0 and False equal, and this does not."""

    def __init__(self, value: Any) -> None:
        self.value, self.text = value, repr(value)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self.text == other.text


def _form(value: Any, operands: list[Operand], numbers: list[Any]) -> Any:
    """What of an argument decides the program. The rest is added to the lists."""
    if value is None or isinstance(value, Fixed):
        return value
    if isinstance(value, list):
        return tuple(_form(each, operands, numbers) for each in value)
    (operands if isinstance(value, Operand) else numbers).append(value)
    return type(value)


def _argument(form: Any, operands: Iterator[Node], numbers: Iterator[Node]) -> Any:
    if isinstance(form, Fixed):
        return form.value
    if isinstance(form, tuple):
        return [_argument(each, operands, numbers) for each in form]
    return form and next(operands if form is Operand else numbers)


@functools.lru_cache(2048)
def _program(
    runtime: Runtime,
    emit: Emit,
    forms: tuple[Any, ...],
    reads: tuple[View, ...],
    outputs: tuple[View | None, ...],
    kinds: tuple[type, ...],
) -> Program:
    def recipe(values: Values, operands: list[Node], numbers: list[Node]) -> list[Node]:
        arguments = _argument(forms, iter(operands), iter(numbers))
        results = zip(outputs, emit(values, outputs, *arguments), strict=True)
        return [node for view, node in results if view]

    return Program(runtime, recipe, reads, list(filter(None, outputs)), kinds)


def _view(operand: Operand) -> View:
    return View(operand.dtype, operand.shape, operand.strides)


def _lie_alike(out: View, inputs: Sequence[View]) -> bool:
    """Whether all elements correspond in the order in which they lie in memory."""
    alike = (not x.shape or (x.shape, x.strides) == (out.shape, out.strides) for x in inputs)
    return bool(out.shape) and out.span == out.numel and all(alike)


def prepare(
    runtime: Runtime,
    emit: Emit,
    outputs: Sequence[Operand | None],
    arguments: list[Any],
    pointwise: bool = False,
    late_numbers: Callable[[Launch], list[Any]] | None = None,
) -> Run:
    """The numbers that are not ``Fixed`` are inputs. ``late_numbers`` replaces them at each run."""
    operands: list[Operand] = []
    numbers: list[Any] = []
    forms = _form(arguments, operands, numbers)
    reads = [_view(each) for each in operands]
    writes: list[Any] = [each and _view(each) for each in outputs]
    if pointwise and _lie_alike(writes[0], reads):
        # Then one program serves every shape and layout of that many elements.
        flat = (writes[0].numel,)
        reads = [contiguous(view.dtype, view.shape and flat) for view in reads]
        writes = [contiguous(writes[0].dtype, flat)]
    program = _program(runtime, emit, forms, (*reads,), (*writes,), (*map(type, numbers),))
    operands += filter(None, outputs)

    def run(launch: Launch) -> None:
        given = late_numbers(launch) if late_numbers else numbers
        program.run(launch.card, [*map(launch.memory, operands)], given)

    return run
