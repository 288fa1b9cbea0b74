"""Writes torch code in the operators that the plugin's compiler takes.

The code runs once, on device tensors that have no memory. Each call takes the route that it would
take eagerly, with the compiler's operators in the place of kernels, so it meets the same checks and
decompositions.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import DispatchKey, Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only

from devicehub import _bridge
from devicehub._torch import private
from devicehub._torch.compiling import backend, programs
from devicehub._torch.compiling.values import Obstacle, Values, aten, missing_dtype
from devicehub._torch.device_module import cards
from devicehub._torch.modes import UntracedMode
from devicehub.plugin import Declined

Arguments = dict[str, Any]
COMPOSITES = (
    DispatchKey.CompositeExplicitAutogradNonFunctional,
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeImplicitAutograd,
)
#: They touch no element. Views do not either.
ALLOCATING = {"aten::empty.memory_format", "aten::empty_strided"}
#: Whichever of these the plugin takes, they reach it only in the one form that ``Values`` makes.
REDUCED = {"aten::_to_copy", "aten::full", "aten::slice_scatter", "aten::arange.start_step"}
SELECTORS = {"condition", "mask"}
#: What they give depends on how their argument lies in memory, or is the argument itself.
ON_MEMORY = ("as_strided", "resize", "set.", "view.dtype", "view_as_", "lift_fresh", "unsafe_split")
TENSOR_TYPES = {"Tensor", "Optional[Tensor]"}
HALVES = (torch.float16, torch.bfloat16)
WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def lower(function: Callable[..., Any], inputs: Sequence[Any]) -> fx.GraphModule:
    """``function`` gets a contiguous tensor for each input, which has a ``dtype`` and a ``shape``.

    It may use views and write to them. Raises ``Declined`` if the plugin lacks an operator.
    """
    return fx.GraphModule({}, lowered_graph(function, inputs))


def lowered_graph(
    function: Callable[..., Any], inputs: Sequence[Any], values: Values | None = None
) -> fx.Graph:
    private.require("A plugin's compiler")
    values, device = values or Values(), cards.card_device(None)
    with _without_memory():
        tensors = [torch.empty(each.shape, dtype=each.dtype, device=device) for each in inputs]
        for index, tensor in enumerate(tensors):
            node = values.graph.placeholder(f"input_{index}")
            values.write(tensor, values.typed(node, tensor.shape, tensor.dtype))
        try:
            with _Lowering(values):
                results = tree_leaves(function(*tensors))
            values.graph.output([values.read(each) for each in results if each is not None])
        except Obstacle as obstacle:
            raise Declined(f"it needs {obstacle}") from None
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            # If the call is invalid, another route will say so in torch's own words.
            raise Declined(f"it failed ({str(error).partition(chr(10))[0]})") from error
    for node in reversed(values.graph.nodes):
        if node.op == "call_function" and not node.users:
            values.graph.erase_node(node)
        elif problem := _why_not_taken(node):
            raise Declined(f"it needs {problem}")
    return values.graph


def lowered_source(source: fx.Graph) -> fx.Graph:
    """For a graph of any operators, whose nodes have fake tensors."""
    inputs = [node.meta["val"] for node in source.find_nodes(op="placeholder")]
    interpreter = programs.Interpreter(source)
    traced = programs.outputs_of(source)

    def as_traced(*tensors: Tensor) -> list[Tensor]:
        """Tracing gives a norm's statistics in float32, where a device may keep half precision."""
        pairs = zip(interpreter(*tensors), traced, strict=True)
        return [
            x.float() if dtype == torch.float32 and x.dtype in HALVES else x
            for x, (dtype, _) in pairs
        ]

    with cards.device(inputs[0].device):
        graph = lowered_graph(as_traced, inputs, Values(lambda: interpreter.node))
    if programs.outputs_of(graph) != traced:
        raise Declined("its results are not those that were traced")
    return graph


def compiled(source: fx.Graph) -> programs.Program:
    return program_of(source, lowered_source(source))


def program_of(source: fx.Graph, lowered: fx.Graph) -> programs.Program:
    graph = fx.GraphModule({}, lowered)
    assert backend.compiler.compile
    function = backend.compiler.compile(graph)
    if not callable(function):
        raise TypeError(
            f"The compiler of {cards.device_type()} returned {function!r}: return a function."
        )
    return programs.Program(source, graph, function)


def _why_not_taken(node: fx.Node) -> str | None:
    if missing := missing_dtype(node):
        return missing
    if node.op != "call_function" or node.target is operator.getitem:
        return None
    name = node.target.name()  # type: ignore[union-attr]
    return None if name in backend.compiler.operators else name


@contextlib.contextmanager
def _without_memory() -> Iterator[None]:
    with (
        private.disable_current_modes(),
        private.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        before, lifted = _bridge.set_shapes_only(True), torch._C._only_lift_cpu_tensors()
        # Otherwise torch.tensor() would upload its values where no mode sees it.
        torch._C._set_only_lift_cpu_tensors(True)
        try:
            yield
        finally:
            torch._C._set_only_lift_cpu_tensors(lifted)
            _bridge.set_shapes_only(before)


def by_name(op: Any, args: Sequence[Any], kwargs: Arguments) -> Arguments:
    """torch leaves out the arguments that have their default values."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def draws(op: Any, arguments: Arguments) -> bool:
    """Whether the call takes random numbers. Attention is tagged as random even without dropout."""
    return torch.Tag.nondeterministic_seeded in op.tags and arguments.get("dropout_p") != 0


def updates_statistics(op: Any, arguments: Arguments) -> bool:
    """Whether the call writes to arguments, although its schema does not say so."""
    hides = op.name() in ("aten::native_batch_norm", "aten::batch_norm_update_stats")
    return hides and arguments["running_mean"] is not None and arguments.get("training", True)


def depends_on_memory(op: Any) -> bool:
    return bool(op.name().removeprefix("aten::").startswith(ON_MEMORY))


def computes_new_tensors(op: Any, args: Any, kwargs: Arguments) -> bool:
    """Whether it is a functional call on the device, and so could be a node of a program."""
    if op._schema.is_mutable or op.is_view or op in programs.RESHAPES or depends_on_memory(op):
        return False
    if updates_statistics(op, by_name(op, args, kwargs)):
        return False
    gives_tensors = all("Tensor" in str(each.type) for each in op._schema.returns)
    on_device = any(map(_is_on_device, tree_leaves((args, kwargs))))
    return bool(op._schema.returns and gives_tensors and on_device and "empty" not in op.name())


class _Operator:
    def __init__(self, op: Any) -> None:
        self.op, self.name, declared = op, op.name(), op._schema.arguments
        functional, self.pointwise, composite, self.writes = _bridge.operator_traits(self.name)
        keys = filter(op.has_kernel_for_dispatch_key, COMPOSITES)
        self.composite = next(keys, None) if composite else None
        self.functional = _named(functional) if functional not in ("", self.name) else None
        self.decomposition = backend.find_decomposition(self.name, "dense")
        self.positional = sum(not each.kwarg_only for each in declared)
        self.tensors = [each.name for each in declared if str(each.type) in TENSOR_TYPES]
        self.outs = [each.name for each in declared if each.is_out]
        self.written = [e.name for e in declared if e.alias_info and e.alias_info.is_write]
        self.takes_numbers = torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__)
        # Those such as reshape may copy.
        is_view = op.is_view and self.composite != DispatchKey.CompositeImplicitAutograd
        self.only_metadata = is_view or torch.Tag.inplace_view in op.tags or self.name in ALLOCATING

    @property
    def taken(self) -> bool:
        plain = not self.writes and self.name not in REDUCED
        return plain and self.name in backend.compiler.operators

    def split(self, arguments: Arguments) -> tuple[list[Any], Arguments]:
        pairs = list(arguments.items())
        return [value for _, value in pairs[: self.positional]], dict(pairs[self.positional :])

    def call(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        args, kwargs = self.split(arguments)
        return function(*args, **kwargs)


_described = functools.cache(_Operator)


def _named(name: str) -> _Operator:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return _described(
        getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, bool | int | float | complex)


def _is_on_device(value: Any) -> bool:
    device = value.device if isinstance(value, Tensor) else value
    return isinstance(device, torch.device) and device.type == cards.device_type()


class _Lowering(UntracedMode):
    def __init__(self, values: Values) -> None:
        super().__init__()
        self.values = values
        self.running: set[tuple[str, bool]] = set()

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        described, arguments = _described(op), by_name(op, args, kwargs)
        if draws(op, arguments):
            raise Obstacle(f"{described.name}, which draws random numbers")
        if described.only_metadata or not any(map(_is_on_device, tree_leaves((args, kwargs)))):
            return op(*args, **kwargs)
        return self.route(described, arguments)

    def route(self, op: _Operator, arguments: Arguments) -> Any:
        if not op.takes_numbers:  # a composite has passed one, which Python cannot pass on
            for name in (name for name in op.tensors if _is_number(arguments[name])):
                beside = next(each for each in arguments.values() if isinstance(each, Tensor))
                dtype = torch.result_type(beside, arguments[name])
                arguments[name] = torch.scalar_tensor(arguments[name], dtype=dtype, device="cpu")
        if (filled := self.fill(op, arguments)) is not None:
            return filled
        if op.taken and not updates_statistics(op.op, arguments):
            return self.take(op, arguments)
        routes = [self.decompose, self.as_functional, self.as_composite]
        if op.functional and op.functional.taken:
            routes = [self.as_functional]
        obstacle = None
        for route in routes:
            try:
                if (results := route(op, arguments)) is not NotImplemented:
                    return results
            except Obstacle as met:
                if op.writes and route != self.as_functional:  # it may have written a part
                    raise
                obstacle = obstacle or met
        raise obstacle or Obstacle(op.name)

    def fill(self, op: _Operator, arguments: Arguments) -> Tensor | None:
        """Serves the three operators in which every copy and every factory ends."""
        if op.op is aten.copy_.default:
            target, node = arguments["self"], self.values.read(arguments["src"])
        elif op.op is aten.fill_.Scalar:
            target = arguments["self"]
            number = torch.full((), arguments["value"], dtype=target.dtype, device="cpu").item()
            node = self.values.full(target.shape, number, target.dtype)
        elif op.op is aten.arange.start_out:
            target, ends = op.call(op.op, arguments), op.split(arguments)[0]
            shape, dtype = [target.numel()], target.dtype
            node = self.values.add(aten.arange.start_step, shape, dtype, *ends, dtype=dtype)
        else:
            return None
        self.values.write(target, node)
        return target

    def take(self, op: _Operator, arguments: Arguments) -> Any:
        results = self.expected(op, arguments)
        if results is None:
            on_meta = tree_map_only(Tensor, lambda x: torch.empty_like(x, device="meta"), arguments)
            here = functools.partial(torch.empty_like, device=cards.card_device(None))
            results = tree_map_only(Tensor, here, op.call(op.op, on_meta))
        if not (op.pointwise and isinstance(results, Tensor)):
            args, kwargs = op.split(tree_map_only(Tensor, self.values.read, arguments))
            self.values.call(op.op, args, kwargs, results)
            return results
        operands = {name: arguments[name] for name in op.tensors if arguments[name] is not None}
        dtype = _compute_dtype(op, arguments, results.dtype)
        for name, value in operands.items():
            if _is_number(value):
                value = torch.tensor(value, dtype=WIDEST[type(value)], device="cpu")
            operands[name] = self.values.read(value, None if name in SELECTORS else dtype)
        args, kwargs = op.split(arguments | operands)
        made = dtype if results.dtype in HALVES and dtype == torch.float32 else results.dtype
        self.values.write(results, self.values.add(op.op, results.shape, made, *args, **kwargs))
        return results

    def expected(self, op: _Operator, arguments: Arguments) -> Any:
        """Checks the call and resizes its destinations. None if the core knows no shapes for it."""
        try:
            return op.call(op.op, arguments)
        except _bridge.ShapeDependsOnData:
            return None

    def inside(self, op: _Operator, function: Any, arguments: Arguments) -> Any:
        """A decomposition is not entered again while it runs."""
        frame = op.name, function is op.decomposition
        if frame in self.running:
            return NotImplemented
        self.running.add(frame)
        try:
            with self:
                return op.call(function, arguments)
        finally:
            self.running.remove(frame)

    def as_composite(self, op: _Operator, arguments: Arguments) -> Any:
        if op.composite is None:
            return NotImplemented
        return self.inside(op, functools.partial(op.op._op_dk, op.composite), arguments)

    def decompose(self, op: _Operator, arguments: Arguments) -> Any:
        if op.decomposition is None:
            return NotImplemented
        expected = self.expected(op, arguments)
        if expected is not None and not any(each.numel() for each in _tensors(expected)):
            return expected
        results = self.inside(op, op.decomposition, arguments)
        if results is NotImplemented:
            return results
        if op.written and all(each.alias_info for each in op.op._schema.returns):
            return _returned(op, arguments)
        if expected is None:
            here = functools.partial(torch.empty_like, device=cards.card_device(None))
            expected = tree_map_only(Tensor, here, results)
        self.deliver(expected, results)
        return expected

    def as_functional(self, op: _Operator, arguments: Arguments) -> Any:
        if op.functional is None:
            return NotImplemented
        inputs = [value for name, value in arguments.items() if name not in op.outs]
        functional = by_name(op.functional.op, inputs, {})
        if op.outs and functional.get("dtype", 0) is None:  # as in sum(x, out=y)
            functional["dtype"] = arguments[op.outs[0]].dtype
        results = self.route(op.functional, functional)
        destinations = _tensors([arguments[name] for name in op.written])
        for destination, result in zip(destinations, _tensors(results), strict=True):
            if not torch.can_cast(result.dtype, destination.dtype):
                raise Obstacle(f"a cast from {result.dtype} to {destination.dtype} in {op.name}")
            if op.outs and destination.shape != result.shape:
                destination.resize_(result.shape)
        self.deliver(destinations, _tensors(results))
        return _returned(op, arguments)

    def deliver(self, destinations: Any, results: Any) -> None:
        for to, result in zip(tree_leaves(destinations), tree_leaves(results), strict=True):
            if isinstance(to, Tensor) and result is not None:
                if to.shape != result.shape:
                    raise ValueError(f"a result has the shape {result.shape}, not {to.shape}")
                self.values.write(to, self.values.read(result))


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def _returned(op: _Operator, arguments: Arguments) -> Any:
    written = [arguments[name] for name in op.written][: len(op.op._schema.returns)]
    return tuple(written) if len(written) > 1 else next(iter(written), None)


def _compute_dtype(op: _Operator, arguments: Arguments, result: torch.dtype) -> torch.dtype:
    names = [name for name in dict.fromkeys([*op.tensors, "other"]) if name not in SELECTORS]
    operands = [value for value in map(arguments.get, names) if value is not None]
    if result == torch.bool or any(each.is_complex() for each in _tensors(operands)):
        common = torch.result_type(operands[0], operands[-1])
        return common if result == torch.bool or not result.is_complex else result
    # As on the CPU, a number is not rounded to half precision first.
    wider = (_is_number(x) or (x.numel() == 1 and x.dtype != result) for x in operands)
    return torch.float32 if result in HALVES and any(wider) else result
