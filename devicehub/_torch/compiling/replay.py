"""``mode="reduce-overhead"``: a function without side effects, replayed as a graph.

A graph works on fixed addresses. Inputs that keep theirs, such as parameters, are read in place,
and outputs that are gone by the next call are handed out in place. Whatever turns out otherwise is
copied from then on, so no result is ever overwritten while someone holds it.

The graphs for all shapes share one pool, in which only the last to run holds any memory.
"""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from devicehub import _bridge
from devicehub._torch.compiling import prepared
from devicehub._torch.device_module import cards, graphs

# Further shapes run as lists of launches.
MOST_SHAPES = 16
# Another graph's output moves only while that graph settles.
MOST_MOVES_IN_A_POOL = 4
MAKING_NUMBERS = (
    torch.ops.prims.convert_element_type.default,
    torch.ops.aten.scalar_tensor.default,
)

Function = Callable[[list[Any]], Any]


def _span(tensor: Tensor) -> Tensor:
    """All memory from the tensor's first element to its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))


def _twin(tensor: Tensor) -> Tensor:
    """Room for a copy with the very same strides, which traced code may rely on."""
    # In deterministic mode, the graph would fill an empty tensor after the copy has arrived.
    storage = torch.UntypedStorage(_span(tensor).nbytes, device=tensor.device)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), _bridge.packing(tensor)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        # A number on the host is baked into the graph.
        return repr(value.item()) if value.is_cpu else (value.shape, value.stride())
    return repr(value) if isinstance(value, float) else value


class _Capture:
    def __init__(
        self, function: Function, inputs: list[Any], moving: set[int], pool: graphs.Pool
    ) -> None:
        self.graph = graphs.Graph()
        with graphs.hidden_capture(self.graph, pool):
            self.buffers = {index: _twin(inputs[index]) for index in moving}
            given = [self.buffers.get(index, value) for index, value in enumerate(inputs)]
            self.outputs = list(function(given.copy()))

        sources = {
            value.untyped_storage()._cdata: index
            for index, value in enumerate(given)
            if isinstance(value, Tensor)
        }
        # An output that is a view of an input is made anew from each call's input.
        self.views: dict[int, tuple[int, Any, Any, Any]] = {}
        self.storages: dict[int, torch.UntypedStorage] = {}
        self.numbers: list[int] = []
        for position, output in enumerate(self.outputs):
            if not isinstance(output, Tensor):
                continue
            index = sources.get(output.untyped_storage()._cdata)
            if index is None and output.is_cpu:
                self.numbers.append(position)
            elif index is None:
                self.storages[position] = output.untyped_storage()
            elif _kind(output) == _kind(inputs[index]) == _kind(given[index]):
                shift = output.storage_offset() - given[index].storage_offset()
                self.views[position] = index, output.shape, output.stride(), shift
                self.outputs[position] = None
            else:
                raise RuntimeError("it returns an input conjugated, or viewed as another dtype")
        owned = [*self.buffers.values(), *(self.outputs[position] for position in self.storages)]
        self.memory = _bridge.PoolMemory(owned)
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
        for position in self.numbers:
            outputs[position] = outputs[position].clone()
        for position, (index, shape, strides, shift) in self.views.items():
            source = inputs[index]
            outputs[position] = source.as_strided(shape, strides, source.storage_offset() + shift)
        return outputs


class _Shape:
    """What has been learnt about calls with one set of shapes."""

    def __init__(self, inputs: list[Any]) -> None:
        tensors = {i: x for i, x in enumerate(inputs) if isinstance(x, Tensor) and not x.is_cpu}
        self.size = sum(tensor.numel() for tensor in tensors.values())
        self.places = {index: _place(tensor) for index, tensor in tensors.items()}
        self.moves: Counter[int] = Counter()
        self.moving: set[int] = set()

    def has_moved(self, inputs: list[Any]) -> bool:
        moved = [i for i, place in self.places.items() if _place(inputs[i]) != place]
        for index in moved:
            self.moves[index] += 1
            self.places[index] = _place(inputs[index])
            if self.moves[index] > MOST_MOVES_IN_A_POOL * _bridge.is_in_graph_pool(inputs[index]):
                self.moving.add(index)
                del self.places[index]
        return bool(moved)


class _Pool:
    """A function's graphs on one stream. Replays on two could overlap, and cannot share memory."""

    def __init__(self, card: int) -> None:
        self.card = card
        self.handle = graphs.graph_pool_handle()
        self.largest = 0
        self.captures: dict[_Shape, _Capture] = {}
        self.holder: _Capture | None = None
        self.lasting: set[int] = set()

    def capture_for(self, function: Function, shape: _Shape, inputs: list[Any]) -> _Capture:
        if taken := self.holder and self.holder.taken():
            self.lasting |= taken
            self._forget_graphs()  # any of them could overwrite those outputs
        if shape.has_moved(inputs):
            self.captures.pop(shape, None)
        if self.holder is None or self.holder is not self.captures.get(shape):
            self.holder = self._turn_to(function, shape, inputs)
        return self.holder

    def _forget_graphs(self) -> None:
        self.holder = None
        self.captures.clear()

    def _turn_to(self, function: Function, shape: _Shape, inputs: list[Any]) -> _Capture:
        if self.holder:
            self.holder.memory.give_up()
            self.holder = None
        if shape in self.captures:
            if self.captures[shape].memory.take_again():
                return self.captures[shape]
            self._forget_graphs()
        if shape.size > self.largest:
            # Small shapes fit into a large one's segments, but not the other way round.
            self.largest = shape.size
            self._forget_graphs()
            _bridge.empty_pool(self.card, self.handle[1])
        self.captures[shape] = _Capture(function, inputs, shape.moving, self.handle)
        return self.captures[shape]


def nested_nodes(module: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    for part in module.modules():
        yield from part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ()


def _devices(node: torch.fx.Node) -> set[torch.device]:
    """Those of its tensors, but for numbers: Dynamo passes a float as a tensor on the CPU."""
    nodes = [] if node.op == "output" else [node, *node.all_input_nodes]
    values = torch.utils._pytree.tree_leaves([each.meta.get("val") for each in nodes])
    tags = getattr(node.target, "tags", ())
    is_arithmetic = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    takes_numbers = node.op == "placeholder" or node.target in MAKING_NUMBERS or is_arithmetic
    tensors = (value for value in values if isinstance(value, Tensor))
    return {x.device for x in tensors if not (takes_numbers and x.is_cpu and x.dim() == 0)}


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
        self.function = prepared.from_aot_autograd(module)
        self.shapes: dict[tuple[Any, ...], _Shape] = {}
        self.pools: dict[int, _Pool] = {}
        self.plans_forgotten = _bridge.plans_forgotten()
        self.lock = threading.Lock()
        devices = {device for node in module.graph.nodes for device in _devices(node)}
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
        stream = torch.accelerator.current_stream(self.device).stream_id
        key = (
            stream,
            torch.are_deterministic_algorithms_enabled(),
            torch.is_inference_mode_enabled(),
            *map(_key, inputs),
        )
        with self.lock:
            if self.plans_forgotten != (now := _bridge.plans_forgotten()):
                self.plans_forgotten = now  # a setting that kernels read has changed
                self.shapes.clear()
                self.pools.clear()
            if (shape := self.shapes.get(key)) is None:
                if len(self.shapes) < MOST_SHAPES:
                    self.shapes[key] = _Shape(inputs)
                return self.function(inputs)
            if stream not in self.pools:
                self.pools[stream] = _Pool(self.device.index)
            pool = self.pools[stream]
            try:
                with cards.device(self.device):
                    capture = pool.capture_for(self.function, shape, inputs)
            except torch.AcceleratorError:
                raise  # it may be that of earlier work, whose results are then wrong
            except RuntimeError as error:
                self.pools.clear()
                self._give_up(error)
                return self.function(inputs)
            return capture.replay(inputs, pool.lasting)
