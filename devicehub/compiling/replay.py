"""``mode="reduce-overhead"``: a function without side effects, replayed as a graph.

A graph works on fixed addresses. Inputs that keep theirs, such as parameters, are read in place,
and outputs that are gone by the next call are handed out in place. Whatever turns out otherwise is
copied from then on, so no result is ever overwritten while someone holds it.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devicehub.device_module import cards, graphs

# Each keeps its own memory; further shapes run eagerly.
MOST_SHAPES = 16


def _span(tensor: Tensor) -> Tensor:
    """All memory from the tensor's first element to its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))


def _twin(tensor: Tensor) -> Tensor:
    """A copy with the very same strides, which traced code may rely on."""
    if tensor.is_contiguous():
        return tensor.clone()
    return _span(tensor).clone().as_strided(tensor.shape, tensor.stride())


class _Capture:
    def __init__(self, function: Callable[..., Any], inputs: list[Any], moving: set[int]) -> None:
        self.buffers = {index: _twin(inputs[index]) for index in moving}
        given = [self.buffers.get(index, value) for index, value in enumerate(inputs)]
        self.graph = graphs.Graph()
        with graphs.graph(self.graph):
            self.outputs = list(function(*given))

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
            elif output.dtype == given[index].dtype:
                shift = output.storage_offset() - given[index].storage_offset()
                self.views[position] = index, output.shape, output.stride(), shift
                self.outputs[position] = None
            else:
                raise RuntimeError("it returns an input viewed as another dtype")
        self.own_uses = self._uses()

    def _uses(self) -> list[int]:
        return [torch._C._storage_Use_Count(storage._cdata) for storage in self.storages.values()]

    def still_held(self) -> set[int]:
        """The outputs of the last replay that someone has kept."""
        counts = zip(self.storages, self._uses(), self.own_uses, strict=True)
        return {position for position, now, own in counts if now > own}

    def replay(self, inputs: list[Any], lasting: set[int]) -> list[Any]:
        for index, buffer in self.buffers.items():
            if buffer.is_contiguous():
                buffer.copy_(inputs[index])
            else:
                _span(buffer).copy_(_span(inputs[index]))
        self.graph.replay()
        outputs = self.outputs.copy()
        for position in self.storages:
            output = outputs[position]
            outputs[position] = _twin(output) if position in lasting else output.detach()
        for position, (index, shape, strides, shift) in self.views.items():
            source = inputs[index]
            outputs[position] = source.as_strided(shape, strides, source.storage_offset() + shift)
        return outputs


class _Shape:
    """What has been learnt about calls with one set of shapes."""

    def __init__(self, inputs: list[Any]) -> None:
        tensors = ((i, value) for i, value in enumerate(inputs) if isinstance(value, Tensor))
        self.addresses = {index: tensor.data_ptr() for index, tensor in tensors}
        self.moving: set[int] = set()
        self.lasting: set[int] = set()
        self.capture: _Capture | None = None

    def update(self, function: Callable[..., Any], inputs: list[Any]) -> _Capture:
        moved = {i for i, address in self.addresses.items() if inputs[i].data_ptr() != address}
        held = self.capture.still_held() if self.capture else set()
        if moved or held or not self.capture:
            self.moving |= moved
            self.lasting |= held
            self.addresses = {i: at for i, at in self.addresses.items() if i not in moved}
            self.capture = None
            self.capture = _Capture(function, inputs, self.moving)
        return self.capture


class Replayed:
    def __init__(self, module: torch.fx.GraphModule) -> None:
        self._boxed_call = True  # on the instance, where AOTAutograd's wrappers copy it from
        self.function = module.forward
        self.shapes: dict[tuple[Any, ...], _Shape] = {}
        self.lock = threading.Lock()
        values = torch.utils._pytree.tree_leaves([n.meta.get("val") for n in module.graph.nodes])
        devices = {value.device for value in values if isinstance(value, Tensor)}
        self.device = devices.pop() if len(devices) == 1 else None
        if self.device is None or self.device.type != cards.device_type():
            self._give_up("it uses the CPU or several cards")

    def _give_up(self, reason: object) -> None:
        self.device = None
        warnings.warn(f"Part of a compiled function runs without a graph: {reason}", stacklevel=1)

    def __call__(self, inputs: list[Any]) -> Any:
        if self.device is None or graphs.is_current_stream_capturing():
            return self.function(*inputs)
        # Replays on two streams could overlap, and so cannot share memory.
        key = (
            torch.accelerator.current_stream(self.device).stream_id,
            *((x.shape, x.stride()) if isinstance(x, Tensor) else x for x in inputs),
        )
        with self.lock:
            if (shape := self.shapes.get(key)) is None:
                if len(self.shapes) < MOST_SHAPES:
                    self.shapes[key] = _Shape(inputs)
                return self.function(*inputs)
            try:
                with cards.device(self.device):
                    capture = shape.update(self.function, inputs)
            except torch.AcceleratorError:
                raise  # it may be that of earlier work, whose results are then wrong
            except RuntimeError as error:
                self.shapes.clear()
                self._give_up(error)
                return self.function(*inputs)
            return capture.replay(inputs, shape.lasting)
