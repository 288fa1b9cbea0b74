"""Turns a plugin's ``VendorOperator`` entries into operators of torch's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from devicehub import _bridge
from devicehub._torch import private
from devicehub.plugin import Decomposition, VendorOperator

FEATURE = "A vendor's operator"
Arguments = dict[str, Any]
#: Where a tensor is among the arguments: a name, and a position if that is a list.
Place = tuple[str, int | None]
#: Their names, without overloads.
defined: set[str] = set()


def define(operators: Iterable[VendorOperator]) -> list[Decomposition]:
    """Returns the definitions that the device needs for calls that its kernels decline."""
    definitions = {operator: _define(operator) for operator in operators}
    for operator in definitions:
        _add_shortcut(operator)
    return [found for found in definitions.values() if found]


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")


@functools.cache  # an activation that failed further on may be tried again
def _define(operator: VendorOperator) -> Decomposition | None:
    qualified = operator.schema.partition("(")[0]
    namespace, _, name = qualified.rpartition("::")
    if not namespace:
        raise ValueError(f"the schema of {name} needs a namespace, as in vendor::{name}")
    library = _library(namespace)
    tags = [torch.Tag.nondeterministic_seeded] if operator.random else []
    library.define(operator.schema.removeprefix(f"{namespace}::"), tags=tags)
    defined.add(qualified.partition(".")[0])
    registered = _Registered(operator, qualified)
    if operator.composite:
        library.impl(name, registered.as_kernel(operator.definition), "CompositeImplicitAutograd")
        return None
    if private.problem(FEATURE):
        for key in ("CPU", "Autograd"):
            library.impl(name, private.refusal(FEATURE), key)
        return Decomposition(qualified, private.refusal(FEATURE))
    library.impl(name, registered.compute, "CPU")
    library.impl(name, registered.record, "Autograd")
    # torch.library.register_fake would search every loaded module for the caller's source.
    private.singleton.find(qualified).fake_impl.register(
        registered.as_kernel(operator.fake) if operator.fake else registered.compute,
        __name__,
        library,
    )
    return Decomposition(qualified, registered.compute)


@functools.cache
def _add_shortcut(operator: VendorOperator) -> None:
    qualified, call = operator.schema.partition("(")[0], operator.backward_call
    if operator.composite or private.problem(FEATURE):
        return
    if not call:
        return _bridge.add_autograd_shortcut(qualified)
    forward = _Registered(operator, qualified)
    results = range(len(forward.op._schema.returns))
    names = [*forward.defaults, *(f"result{index}" for index in results)]
    positions = {"grad": -1, "None": -2} | {name: index for index, name in enumerate(names)}
    if call.operator.partition(".")[0] not in defined:
        raise ValueError(f"the backward of {qualified}, {call.operator}, is not defined")
    backward = _Registered(operator, call.operator).op._schema
    if unknown := {*call.arguments} - {*positions} | {*call.gives} - {*forward.tensor_names}:
        raise ValueError(f"the backward of {qualified} names {sorted(unknown)}, which it lacks")
    if len(call.arguments) != len(backward.arguments) or len(call.gives) > len(backward.returns):
        raise ValueError(f"the backward of {qualified} does not fit {backward}")
    has_lists = any("List[Tensor]" in str(each.type) for each in forward.op._schema.arguments)
    if forward.is_mutable or has_lists or {*results[1:]} != {*operator.side_results}:
        raise ValueError(
            f"{qualified} cannot have a backward_call, which needs an operator that writes no "
            "argument, takes no list of tensors, and has a gradient for its first result alone"
        )

    def differentiate(gradient: Tensor, values: list[Any]) -> list[Tensor | None]:
        arguments = dict(zip(forward.defaults, values, strict=True))
        given = [name for name in call.gives if arguments[name] is not None]
        tensors, gradients = [arguments[name] for name in given], [gradient, *[None] * results[-1]]
        places: list[Place] = [(name, None) for name in given]
        found = forward.differentiate_definition(arguments, places, tensors, gradients)
        return list(map(dict(zip(given, found, strict=True)).get, call.gives))

    sources, gives = ([positions[name] for name in part] for part in (call.arguments, call.gives))
    _bridge.add_backward_call(qualified, call.operator, sources, gives, differentiate)


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    return type(value)(map(function, value)) if isinstance(value, list | tuple) else function(value)


def _contiguous(item: Any) -> Any:
    return item.contiguous() if isinstance(item, Tensor) else item


def _filled(outline: Arguments, places: list[Place], tensors: Iterable[Tensor]) -> Arguments:
    arguments = outline.copy()
    for (name, index), tensor in zip(places, tensors, strict=False):
        arguments[name] = tensor if index is None else [*(arguments[name] or ()), tensor]
    return arguments


class _Registered:
    def __init__(self, operator: VendorOperator, qualified: str) -> None:
        self.operator = operator
        self.qualified = qualified

    @functools.cached_property
    def op(self) -> Any:
        namespace, _, name = self.qualified.partition("::")
        name, _, overload = name.partition(".")
        return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")

    @functools.cached_property
    def defaults(self) -> Arguments:
        return {argument.name: argument.default_value for argument in self.op._schema.arguments}

    @functools.cached_property
    def positional_count(self) -> int:
        return sum(not argument.kwarg_only for argument in self.op._schema.arguments)

    @functools.cached_property
    def tensor_names(self) -> list[str]:
        return [arg.name for arg in self.op._schema.arguments if "Tensor" in str(arg.type)]

    @functools.cached_property
    def is_mutable(self) -> bool:
        return self.op._schema.is_mutable

    @functools.cached_property
    def as_returned(self) -> Callable[[tuple[Any, ...]], Any]:
        first, *others = self.op._schema.returns
        if others:
            return tuple
        return list if isinstance(first.type, torch.ListType) else itemgetter(0)

    def by_name(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        """torch leaves out the arguments that have their default values."""
        return {**self.defaults, **dict(zip(self.defaults, args, strict=False)), **kwargs}

    def call(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        pairs = list(arguments.items())
        split = self.positional_count
        return function(*(value for _, value in pairs[:split]), **dict(pairs[split:]))

    def as_kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.call(function, self.by_name(args, kwargs))

    def compute(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C._DisableAutocast():
            results = self.call(self.operator.definition, self.by_name(args, kwargs))
            return _map(_contiguous, results)

    def record(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return self._without_side_gradients(self.compute(*args, **kwargs))
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args, **kwargs)):
            with torch._C._AutoDispatchBelowAutograd():
                return self.op(*args, **kwargs)
        if self.is_mutable:
            return self.compute(*args, **kwargs)
        # Autograd keeps the outline, which must not hold tensors behind the back of its hooks.
        outline = self.by_name(args, kwargs)
        places: list[Place] = []
        tensors: list[Tensor] = []
        for name in self.tensor_names:
            if isinstance(value := outline[name], Tensor):
                places.append((name, None))
                tensors.append(value)
                outline[name] = None
            elif value:
                places += [(name, index) for index in range(len(value))]
                tensors += value
                outline[name] = None
        return self.as_returned(_apply((self, outline, places, args, kwargs), *tensors))

    def _without_side_gradients(self, results: Any) -> Any:
        if not (side := self.operator.side_results):
            return results
        return tuple(item.detach() if i in side else item for i, item in enumerate(results))

    def differentiate_definition(
        self,
        outline: Arguments,
        places: list[Place],
        tensors: Sequence[Tensor],
        gradients: Sequence[Any],
    ) -> list[Tensor | None]:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views tell two arguments apart that are the same tensor.
            inputs = [tensor.view_as(tensor) for tensor in tensors]
            results = _items(self.call(self.compute, _filled(outline, places, inputs)))
        used = [
            index
            for index, result in enumerate(results)
            if gradients[index] is not None and result.requires_grad
        ]
        found = iter(
            torch.autograd.grad(
                [results[index] for index in used],
                [tensor for tensor in inputs if tensor.requires_grad],
                [gradients[index] for index in used],
                create_graph=again,
                allow_unused=True,
            )
        )
        return [next(found) if tensor.requires_grad else None for tensor in inputs]


class VendorCall(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Any, *tensors: Tensor) -> tuple[Any, ...]:
        registered, context.outline, context.places, args, kwargs = call
        context.registered, operator = registered, registered.operator
        results = registered.op._op(*args, **kwargs)  # gradients are off here
        results = (results,) if isinstance(results, Tensor) else tuple(results)
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*[results[index] for index in operator.side_results])
        context.save_for_backward(*tensors, *[results[index] for index in operator.saved_results])
        return results

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        registered, places, saved = context.registered, context.places, context.saved_tensors
        if all(gradient is None for gradient in gradients):
            return (None,) * (1 + len(places))
        tensors, results = saved[: len(places)], saved[len(places) :]
        found = NotImplemented
        # A written backward treats saved results as constants, so it has no derivative itself.
        if registered.operator.backward and not torch.is_grad_enabled():
            arguments = SimpleNamespace(**_filled(context.outline, places, tensors))
            found = registered.operator.backward(gradients, arguments, *results)
        if found is NotImplemented:
            return None, *registered.differentiate_definition(
                context.outline, places, tensors, gradients
            )
        return None, *[
            found[name][index] if index is not None and name in found else found.get(name)
            for name, index in places
        ]


# Function.apply adds only what torch.func needs, and those calls never come this far.
_apply = super(torch.autograd.Function, VendorCall).apply
