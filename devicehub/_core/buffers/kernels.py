"""Kernels for the operators that the plugin's compiler takes, and for those made of them."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from devicehub import _bridge, decompositions
from devicehub._core import signatures
from devicehub._core.buffers.calls import Fixed, prepare
from devicehub._core.buffers.programs import Runtime
from devicehub._core.buffers.views import View, dtype_of
from devicehub._torch.compiling import lowering
from devicehub._torch.compiling.values import Values, aten
from devicehub.decompositions.machinery.common import HALVES, overload
from devicehub.decompositions.machinery.table import DENSE
from devicehub.plugin import Declined, Kernel, Launch, Operand, Run, Takes

#: What views and writes are made of.
_STRUCTURAL = (
    *("aten::view", "aten::view.dtype", "aten::permute", "aten::expand", "aten::slice.Tensor"),
    *("aten::slice_scatter", "aten::_to_copy", "aten::full", "aten::arange.start_step"),
)
#: With these too, every view can be read and written.
REQUIRED = (*_STRUCTURAL, "aten::add.Tensor", "aten::gather", "aten::scatter.src")
#: The types of the arguments that may differ between calls of one program.
_CHANGING = re.compile("Tensor|number|float")
#: Numbers that a model chooses once.
_SETTINGS = ("eps", "scale")
#: A longer decomposition runs call by call. Most are loops, whose steps then share programs.
_MOST_NODES = 200
_TAKES = Takes.STRIDES | Takes.IN_PLACE | Takes.BROADCAST


def inline(values: Values, graph: Graph, inputs: Sequence[Node]) -> list[Node]:
    given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    return list(values.graph.graph_copy(graph, given))  # type: ignore[arg-type]


class _Operator:
    """One of the compiler's. Its numbers are inputs of the program."""

    def __init__(self, runtime: Runtime, name: str) -> None:
        self.runtime, self.name = runtime, name
        self.target, schema = overload(name.removeprefix("aten::")), signatures.schema_of(name)
        self.declared, self.count = schema.arguments, len(schema.returns)
        self.kinds = [str(each.real_type) for each in self.declared]

    @functools.cached_property
    def pointwise(self) -> bool:
        """The core may be asked only once it has all the kernels."""
        return self.count == 1 and _bridge.operator_traits(self.name)[1]

    def kernel(self) -> Kernel:
        tagged = torch.Tag.pointwise in self.target.tags
        return Kernel(self.name, self.prepare, _TAKES | Takes.HOST_SCALARS if tagged else _TAKES)

    def prepare(self, *values: Any) -> Run:
        outputs, given = values[: self.count], values[self.count :]
        arguments = [x if self.is_input(x, i) else Fixed(x) for i, x in enumerate(given)]
        return prepare(self.runtime, self.emit, outputs, arguments, self.pointwise)

    def is_input(self, value: Any, position: int) -> bool:
        # A default, such as an alpha of 1, costs nothing once it is compiled in.
        is_default = type(value) is int and value == self.declared[position].default_value
        return not is_default and bool(_CHANGING.search(self.kinds[position]))

    def split(self, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        by_name = {each.name: x for each, x in zip(self.declared, arguments, strict=True)}
        return [by_name.pop(each.name) for each in self.declared if not each.kwarg_only], by_name

    def emit(self, values: Values, outputs: Sequence[Any], *arguments: Any) -> Sequence[Any]:
        if self.pointwise:
            return [self._pointwise(values, outputs[0], arguments)]
        results = [x and torch.empty(x.shape, dtype=x.dtype, device="meta") for x in outputs]
        values.call(self.target, *self.split(arguments), results if self.count > 1 else results[0])
        return [None if each is None else values.read(each) for each in results]

    def _pointwise(self, values: Values, out: View, given: Sequence[Any]) -> Node:
        """The numbers that stand for tensors, as in ``x * 2``, become such."""
        places = [i for i, x in enumerate(given) if "Tensor" in self.kinds[i] and x is not None]
        numbers = [i for i in places if not isinstance(given[i].meta["val"], torch.Tensor)]
        arguments, made = list(given), out.dtype
        if numbers:
            tensors = [i for i in places if i not in numbers]
            common = dtype = dtype_of(given[tensors[-1]]) if made == torch.bool else made
            if made in HALVES:  # as on the CPU, the number is not rounded to half precision first
                made = dtype = torch.float32
            for i in places:
                if i in numbers:
                    arguments[i] = values.full([], given[i], dtype)
                elif dtype_of(given[i]) == common:
                    arguments[i] = values.cast(given[i], dtype)
        args, kwargs = self.split(arguments)
        return values.cast(values.add(self.target, out.shape, made, *args, **kwargs), out.dtype)


class _Decomposed(_Operator):
    """An operator whose whole decomposition is one program, with its numbers compiled in."""

    def kernel(self) -> Kernel:
        return Kernel(self.name, self.prepare, _TAKES)

    def is_input(self, value: Any, position: int) -> bool:
        kind, declared = self.kinds[position], self.declared[position]
        if "Tensor" in kind:
            return True
        is_usual = value in (None, 0, 1, declared.default_value) or declared.name in _SETTINGS
        if _CHANGING.search(kind) and not is_usual:
            raise Declined(f"its {declared.name} may change with each call")
        return False

    def emit(self, values: Values, outputs: Sequence[Any], *arguments: Any) -> Sequence[Any]:
        operands: list[Node] = []
        map_arg(arguments, operands.append)

        def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
            remaining = iter(tensors)
            args, kwargs = self.split(map_arg(arguments, lambda _: next(remaining)))
            results = self.target(*args, **kwargs)
            pairs = zip([results] if self.count == 1 else results, outputs, strict=True)
            return [result for result, wanted in pairs if wanted]

        graph = lowering.lowered_graph(function, [node.meta["val"] for node in operands])
        if len(graph.nodes) > _MOST_NODES:
            raise Declined("its decomposition is too long to compile")
        results = iter(inline(values, graph, operands))
        return [view and values.cast(next(results), view.dtype) for view in outputs]


def _gives_only_new_tensors(name: str) -> bool:
    """Whether its results are all that it does, and its operands and numbers decide them."""
    try:
        schema = signatures.schema_of(name)
    except RuntimeError:  # this release of torch lacks it
        return False
    declared = " ".join(f"{each.real_type} {each.name}" for each in schema.arguments)
    return (
        bool(schema.returns)
        and all(str(each.type) == "Tensor" and not each.alias_info for each in schema.returns)
        and not schema.is_mutable
        and not re.search("Device|Layout|MemoryFormat|Generator|running_", declared)
    )


def _copy(values: Values, outputs: Sequence[View], source: Node) -> list[Node]:
    out = outputs[0]
    return [values.apply(values.cast(source, out.dtype), aten.expand.default, list(out.shape))]


def _fill(values: Values, outputs: Sequence[View], number: Node) -> list[Node]:
    return [values.full(outputs[0].shape, number, outputs[0].dtype)]


def _arange(values: Values, outputs: Sequence[View], *bounds: Node) -> list[Node]:
    dtype, shape, _ = outputs[0]
    return [values.add(aten.arange.start_step, shape, dtype, *bounds, dtype=dtype)]


def _uniform(values: Values, outputs: Sequence[View], *numbers: Node) -> list[Node]:
    (dtype, shape, _), (low, high, *state) = outputs[0], numbers
    like = values.full(shape, 0, dtype)
    return [values.add(aten.uniform.default, shape, dtype, like, low, high, generator=state)]


def kernels(runtime: Runtime, operators: Collection[str]) -> Iterator[Kernel]:
    def copy(out: Operand, self: Operand, source: Operand, non_blocking: bool) -> Run:
        return prepare(runtime, _copy, [out], [source], pointwise=True)

    def fill(out: Operand, self: Operand, value: Any) -> Run:
        return prepare(runtime, _fill, [out], [value], pointwise=True)

    def arange(out: Operand, start: Any, end: Any, step: Any) -> Run:
        return prepare(runtime, _arange, [out], [start, end, step])

    def uniform(out: Operand, self: Operand, low: float, high: float, generator: None) -> Run:
        if not out.dtype.is_floating_point or not 0 <= high - low <= torch.finfo(out.dtype).max:
            raise Declined("its bounds are no range of floats")

        def numbers(launch: Launch) -> list[Any]:
            as_int64 = (n - (n >> 63 << 64) for n in launch.random(out.numel))
            return [low, high, *as_int64]

        return prepare(runtime, _uniform, [out], [low, high, 0, 0], True, numbers)

    yield Kernel("aten::copy_", copy, Takes.STRIDES | Takes.BROADCAST)
    yield Kernel("aten::fill_.Scalar", fill, Takes.STRIDES)
    yield Kernel("aten::arange.start_out", arange, Takes.STRIDES)
    for name in operators:
        if name == "aten::uniform":
            yield Kernel("aten::uniform_", uniform, Takes.STRIDES)
        elif name.startswith("aten::") and name not in _STRUCTURAL:
            yield _Operator(runtime, name).kernel()
    decompositions.load()
    for name in filter(_gives_only_new_tensors, DENSE):
        if name not in operators:
            yield _Decomposed(runtime, name).kernel()
