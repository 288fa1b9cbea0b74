"""One operator call, taken off the device as plain data, from which it can be made again."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from devicehub._core import activation
from devicehub.parity.calls.devices import wait_for
from devicehub.parity.calls.downloads import download, download_if_changed
from devicehub.parity.report.findings import TensorInfo
from devicehub.verdict.operators import Operator
from devicehub.verdict.reference import Window, is_plain, windows, with_flags

CPU = torch.device("cpu")
_AUTOCAST_AND_MODES = functools.reduce(
    torch._C.DispatchKeySet.add,
    (
        key
        for name, key in torch._C.DispatchKey.__members__.items()
        if name.startswith("Autocast") or name == "PythonTLSSnapshot"
    ),
    torch._C.DispatchKeySet(torch._C.DispatchKey.Python),
)


class Placeholder(enum.Enum):
    DEVICE = "the device under test"


@dataclass(frozen=True)
class Memory:
    """A stretch of a storage as a flat CPU tensor, or a whole tensor that has no strides.

    ``packing`` is the plugin's format and the shape that it packed. ``recipe`` is an expression
    that makes the data, where there is one.
    """

    data: torch.Tensor
    on_host: bool = False
    packing: tuple[int, tuple[int, ...]] | None = None
    recipe: str | None = None


@dataclass(frozen=True)
class View:
    """A tensor argument, by its place in one of the call's memories."""

    memory: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    offset: int = 0
    conjugate: bool = False
    negative: bool = False

    def of(self, buffers: Sequence[torch.Tensor]) -> torch.Tensor:
        if self.strides is None:
            return buffers[self.memory]
        tensor = buffers[self.memory].as_strided(self.shape, self.strides, self.offset)
        return with_flags(tensor, self.conjugate, self.negative)

    @property
    def contiguous(self) -> bool:
        step = 1
        for size, stride in zip(self.shape[::-1], (self.strides or ())[::-1], strict=False):
            if size > 1 and stride != step:
                return False
            step *= size
        return True


def leaves(value: Any) -> Iterator[Any]:
    """Operators nest only lists and tuples, and this is much faster than torch's pytree."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def convert(value: Any, leaf: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [convert(item, leaf) for item in value]
    if isinstance(value, dict):
        return {name: convert(item, leaf) for name, item in value.items()}
    return leaf(value)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Call:
    """With ``portable``, the device runs the operator's portable form in its place."""

    operator: Operator
    args: list[Any]
    kwargs: dict[str, Any]
    memories: list[Memory]
    portable: bool = False

    @functools.cached_property
    def views(self) -> list[tuple[str, View]]:
        """Each tensor argument with its name, such as ``"self"`` or ``"tensors[2]"``."""
        found = []
        for name, value in self.operator.named(self.args, self.kwargs).items():
            if isinstance(value, View):
                found.append((name, value))
            elif isinstance(value, list):
                found += [(f"{name}[{i}]", v) for i, v in enumerate(value) if isinstance(v, View)]
        return found

    def inputs(self) -> list[TensorInfo]:
        return [
            TensorInfo(
                name,
                dtype_name(self.memories[view.memory].data.dtype),
                view.shape,
                None if view.contiguous else view.strides,
                view.offset,
            )
            for name, view in self.views
        ]

    @property
    def size(self) -> int:
        return sum(memory.data.numel() * memory.data.element_size() for memory in self.memories)

    def arguments(
        self, buffers: Sequence[torch.Tensor], device: torch.device
    ) -> tuple[list[Any], dict[str, Any]]:
        tensors = {view: view.of(buffers) for _, view in self.views}

        def leaf(value: Any) -> Any:
            if isinstance(value, View):
                return tensors[value]
            return device if value is Placeholder.DEVICE else value

        return convert(self.args, leaf), convert(self.kwargs, leaf)

    def upload(self, device: torch.device) -> list[torch.Tensor]:
        return [_upload(memory, device) for memory in self.memories]

    def run(self, device: torch.device) -> Effects:
        """Make the call again, on fresh copies."""
        with torch.no_grad():
            buffers = self.upload(device)
            args, kwargs = self.arguments(buffers, device)
            if self.portable and self.operator.portable:
                result = self.operator.portable(**self.operator.named(args, kwargs))
            else:
                result = self.operator.overload(*args, **kwargs)
        wait_for(device)
        with unobserved():
            return Effects.fetch(self, buffers, args, kwargs, result)


def _upload(memory: Memory, device: torch.device) -> torch.Tensor:
    plugin = activation.active()
    packed = memory.packing and plugin and plugin.name == device.type
    with unobserved():
        data = memory.data.view(memory.packing[1]) if packed and memory.packing else memory.data
        buffer = data.to(CPU if memory.on_host else device, copy=True)
        if packed and memory.packing:
            from devicehub import formats

            formats.cast_(buffer, memory.packing[0])
    return buffer


def copy_to_cpu(value: Any) -> Any:
    """A result on the CPU. Copying it flat leaves the device's strided copy out of the verdict."""
    if not isinstance(value, torch.Tensor) or value.is_cpu:
        return value
    if not is_plain(value):
        return download(value)
    window = Window.around([value], whole=False)
    return window.views(download(window.flat()))[id(value)]


def _packing(tensor: torch.Tensor) -> tuple[int, tuple[int, ...]] | None:
    plugin = activation.active()
    if not (plugin and plugin.formats and plugin.name == tensor.device.type):
        return None
    from devicehub import formats

    packing = formats.packing(tensor)
    return (packing.format, tuple(packing.shape)) if packing else None


def capture(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device
) -> tuple[Call, list[torch.Tensor]]:
    """Copy a call before it is made. Also returns the memories where they lie, to look again."""
    tensors = [t for t in leaves((args, *kwargs.values())) if isinstance(t, torch.Tensor)]
    memories: list[Memory] = []
    live: list[torch.Tensor] = []
    views: dict[int, View] = {}
    wait_for(device)

    def remember(source: torch.Tensor, packing: tuple[int, tuple[int, ...]] | None = None) -> None:
        live.append(source)
        memories.append(Memory(download(source), source.device.type != device.type, packing))

    # An explicit offset is counted from the start of the storage.
    for window in windows(tensors, whole="storage_offset" in operator.parameters):
        if packing := _packing(window.tensors[0]):
            window = Window(window.tensors, 0, torch.Size(packing[1]).numel())
        for t in window.tensors:
            offset = int(t.storage_offset()) - window.start if t.numel() else 0
            shape = tuple(t.shape)
            views[id(t)] = View(len(live), shape, t.stride(), offset, t.is_conj(), t.is_neg())
        remember(window.flat(), packing)
    for t in tensors:
        if id(t) not in views:
            views[id(t)] = View(len(live), () if t.is_nested else tuple(t.shape), None)
            remember(t)

    def leaf(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return views[id(value)]
        if isinstance(value, torch.device) and value.type == device.type:
            return Placeholder.DEVICE
        return None if isinstance(value, torch.Generator) else value

    kept = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    return Call(operator, convert(args, leaf), convert(kept, leaf), memories), live


@dataclass(frozen=True)
class Effects:
    """What a call left behind, on the CPU.

    ``resized`` has the arguments, by name, that the call gave another shape.
    """

    results: list[Any]
    buffers: list[torch.Tensor]
    resized: dict[str, torch.Tensor]

    @classmethod
    def fetch(
        cls,
        call: Call,
        live: Sequence[torch.Tensor],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
    ) -> Effects:
        # The device's memory comes first: waiting for it completes a non-blocking download.
        buffers = [memory.data for memory in call.memories]
        for position in sorted(range(len(live)), key=lambda position: live[position].is_cpu):
            if call.memories[position].packing:  # Each piece would unpack the whole.
                buffers[position] = download(live[position])
            else:
                buffers[position] = download_if_changed(live[position], buffers[position])
        resized, known = {}, {}
        for (name, view), tensor in zip(
            call.views, tensor_arguments(call.operator, args, kwargs), strict=True
        ):
            if view.strides is not None and tensor.shape != view.shape:
                known[id(tensor)] = resized[name] = copy_to_cpu(tensor)
            else:
                known[id(tensor)] = view.of(buffers)
        results = [known[id(r)] if id(r) in known else copy_to_cpu(r) for r in leaves(result)]
        return cls(results, buffers, resized)


def tensor_arguments(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[torch.Tensor]:
    """In the order of ``Call.views``."""
    values = list(operator.named(args, kwargs).values())
    return [value for value in leaves(values) if isinstance(value, torch.Tensor)]


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Plain torch: no modes, autocast or graph, and none of the shortcuts taken inside a mode."""
    included = torch._C._dispatch_tls_local_include_set() - _AUTOCAST_AND_MODES
    with (
        torch._C.DisableTorchFunction(),
        torch._C._ForceDispatchKeyGuard(included, _AUTOCAST_AND_MODES),
        torch.no_grad(),
    ):
        yield
