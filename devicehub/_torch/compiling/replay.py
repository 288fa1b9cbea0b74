"""``mode="reduce-overhead"``: a function without side effects, replayed as a graph.

A graph works on fixed addresses. Inputs that keep theirs, such as parameters, are read in place,
and outputs that are gone by the next call are handed out in place. Whatever turns out otherwise is
copied from then on, so no result is ever overwritten while someone holds it.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from devicehub import _bridge
from devicehub._torch.compiling.layouts import AsTraced
from devicehub._torch.device_module import cards, graphs

# Each keeps its own memory; further shapes run eagerly.
MOST_SHAPES = 16

Function = Callable[[list[Any]], Any]


def _span(tensor: Tensor) -> Tensor:
    """All memory from the tensor's first element to its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))


def _twin(tensor: Tensor) -> Tensor:
    """A copy with the very same strides, which traced code may rely on."""
    if tensor.is_contiguous():
        return tensor.clone()
    return _span(tensor).clone().as_strided(tensor.shape, tensor.stride())


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), _bridge.packing(tensor)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


class _Capture:
    def __init__(self, function: Function, inputs: list[Any], moving: set[int]) -> None:
        self.buffers = {index: _twin(inputs[index]) for index in moving}
        given = [self.buffers.get(index, value) for index, value in enumerate(inputs)]
        self.graph = graphs.Graph()
        with graphs.hidden_capture(self.graph):
            self.outputs = list(function(given.copy()))

        sources = {
            value.untyped_storage()._cdata: index
            for index, value in enumerate(given)
            if isinstance(value, Tensor)
        }
        # An output that is a view of an input is made anew from each call's input.
        self.views: dict[int, tuple[int, Any, Any, Any]] = {}
        self.storages: dict[int, torch.UntypedStorage] = {}
        for position, output in enumerate(self.outputs):
            if not isinstance(output, Tensor):
                continue
            index = sources.get(output.untyped_storage()._cdata)
            if index is None:
                self.storages[position] = output.untyped_storage()
            elif _kind(output) == _kind(inputs[index]) == _kind(given[index]):
                shift = output.storage_offset() - given[index].storage_offset()
                self.views[position] = index, output.shape, output.stride(), shift
                self.outputs[position] = None
            else:
                raise RuntimeError("it returns an input conjugated, or viewed as another dtype")
        self.own_states = self._states()

    def _states(self) -> list[tuple[Any, ...]]:
        return [
            (torch._C._storage_Use_Count(storage._cdata), *_place(self.outputs[position]))
            for position, storage in self.storages.items()
        ]

    def taken(self) -> set[int]:
        """The outputs of the last replay that someone has kept, resized or cast."""
        states = zip(self.storages, self._states(), self.own_states, strict=True)
        return {position for position, now, own in states if now != own}

    def replay(self, inputs: list[Any], lasting: set[int]) -> list[Any]:
        for index, buffer in self.buffers.items():
            if buffer.is_contiguous():
                buffer.copy_(inputs[index])
            else:
                _span(buffer).copy_(_span(inputs[index]))
        outputs = self.outputs.copy()
        _bridge.wait_for_other_streams([outputs[position] for position in self.storages])
        self.graph.replay()
        copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        for position, storage in self.storages.items():
            output = outputs[position] = outputs[position].data  # with a version of its own
            if position in lasting:
                # By storage, so that outputs which are views of each other stay so.
                if storage not in copies:
                    copies[storage] = storage.clone()
                output.set_(copies[storage], output.storage_offset(), output.shape, output.stride())
        for position, (index, shape, strides, shift) in self.views.items():
            source = inputs[index]
            outputs[position] = source.as_strided(shape, strides, source.storage_offset() + shift)
        return outputs


class _Shape:
    """What has been learnt about calls with one set of shapes."""

    def __init__(self, inputs: list[Any]) -> None:
        tensors = ((i, value) for i, value in enumerate(inputs) if isinstance(value, Tensor))
        self.places = {index: _place(tensor) for index, tensor in tensors}
        self.moving: set[int] = set()
        self.lasting: set[int] = set()
        self.capture: _Capture | None = None

    def update(self, function: Function, inputs: list[Any]) -> _Capture:
        moved = {i for i, place in self.places.items() if _place(inputs[i]) != place}
        taken = self.capture.taken() if self.capture else set()
        if moved or taken or not self.capture:
            self.moving |= moved
            self.lasting |= taken
            self.places = {i: place for i, place in self.places.items() if i not in moved}
            self.capture = None
            self.capture = _Capture(function, inputs, self.moving)
        return self.capture


def nested_nodes(module: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    for part in module.modules():
        yield from part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ()


def _obstacle(module: torch.fx.GraphModule) -> str | None:
    """What a capture would take without an error, and replay wrongly."""

    def storage(node: Any) -> int:
        return node.meta["val"].untyped_storage()._cdata

    placeholders = module.graph.find_nodes(op="placeholder")
    inputs = {storage(node) for node in placeholders if isinstance(node.meta.get("val"), Tensor)}
    for node in nested_nodes(module):
        # An operator that mutates its arguments is itself the argument of a wrapper.
        for op in (node.target, *node.args):
            if isinstance(op, torch._ops.OpOverload) and torch.Tag.cudagraph_unsafe in op.tags:
                return f"{op} is tagged cudagraph_unsafe"
        if "with_effects" in str(node.target):
            return "it has effects on the host"
        if "as_strided" in str(node.target) and storage(node.args[0]) in inputs:
            return "it reads an input's storage through as_strided"
    return None


class Replayed:
    def __init__(self, module: torch.fx.GraphModule) -> None:
        self._boxed_call = True  # on the instance, where AOTAutograd's wrappers copy it from
        self.function = AsTraced(module)
        self.shapes: dict[tuple[Any, ...], _Shape] = {}
        self.plans_forgotten = _bridge.plans_forgotten()
        self.lock = threading.Lock()
        values = torch.utils._pytree.tree_leaves([n.meta.get("val") for n in module.graph.nodes])
        devices = {value.device for value in values if isinstance(value, Tensor)}
        self.device = devices.pop() if len(devices) == 1 else None
        if self.device is None or self.device.type != cards.device_type():
            self._give_up("it uses the CPU or several cards")
        elif obstacle := _obstacle(module):
            self._give_up(obstacle)

    def _give_up(self, reason: object) -> None:
        self.device = None
        warnings.warn(f"Part of a compiled function runs without a graph: {reason}", stacklevel=1)

    def __call__(self, inputs: list[Any]) -> Any:
        if self.device is None or _bridge.thread_is_capturing():
            return self.function(inputs)
        key = (
            # Replays on two streams could overlap, and so cannot share memory.
            torch.accelerator.current_stream(self.device).stream_id,
            torch.are_deterministic_algorithms_enabled(),
            torch.is_inference_mode_enabled(),
            *((x.shape, x.stride()) if isinstance(x, Tensor) else x for x in inputs),
        )
        with self.lock:
            if self.plans_forgotten != (now := _bridge.plans_forgotten()):
                self.plans_forgotten = now  # a setting that kernels read has changed
                self.shapes.clear()
            if (shape := self.shapes.get(key)) is None:
                if len(self.shapes) < MOST_SHAPES:
                    self.shapes[key] = _Shape(inputs)
                return self.function(inputs)
            try:
                with cards.device(self.device):
                    capture = shape.update(self.function, inputs)
            except torch.AcceleratorError:
                raise  # it may be that of earlier work, whose results are then wrong
            except RuntimeError as error:
                self.shapes.clear()
                self._give_up(error)
                return self.function(inputs)
            return capture.replay(inputs, shape.lasting)
