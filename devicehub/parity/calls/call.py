"""One operator call, taken off the device as plain data, from which it can be made again."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from devicehub._core import activation
from devicehub._torch import private
from devicehub.parity.calls.devices import wait_for
from devicehub.parity.calls.downloads import download, download_if_changed
from devicehub.parity.report.findings import TensorInfo
from devicehub.verdict.operators import Operator
from devicehub.verdict.snapshot import Memory, View, take_apart
from devicehub.verdict.tensors import CPU, dtype_name, is_plain

SEQUENCES = (list, tuple)
_AUTOCAST_AND_MODES = functools.reduce(
    private.DispatchKeySet.add,
    (
        key
        for name, key in torch.DispatchKey.__members__.items()
        if name.startswith("Autocast") or name == "PythonTLSSnapshot"
    ),
    private.DispatchKeySet(torch.DispatchKey.Python),
)


class Placeholder(enum.Enum):
    DEVICE = "the device under test"


def leaves(value: Any) -> Iterator[Any]:
    """Operators nest only lists and tuples, and this is much faster than torch's pytree."""
    if not isinstance(value, SEQUENCES):
        yield value
        return
    for item in value:
        if isinstance(item, SEQUENCES):
            yield from leaves(item)
        else:
            yield item


def convert(value: Any, leaf: Callable[[Any], Any]) -> Any:
    if isinstance(value, SEQUENCES):
        return [convert(item, leaf) for item in value]
    if isinstance(value, dict):
        return {name: convert(item, leaf) for name, item in value.items()}
    return leaf(value)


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

    @functools.cached_property
    def writable(self) -> set[int]:
        """The memories that the operator may write to."""
        return {view.memory for name, view in self.views if self.operator.writes(name)}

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
    return _fetch(value)[0]


def _fetch(value: Any) -> tuple[Any, torch.Tensor | None]:
    """A result on the CPU, and the memory that was downloaded for it.

    Copying that flat leaves the device's strided copy out of the verdict.
    """
    if not isinstance(value, torch.Tensor) or value.is_cpu:
        return value, None
    if not is_plain(value):
        return download(value), None
    (memory,), views = take_apart([value], whole=False)
    flat = download(memory.data)
    return views[id(value)].of([flat]), flat


def capture(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device
) -> tuple[Call, list[torch.Tensor]]:
    """Copy a call before it is made. Also returns the memories where they lie, to look again."""
    tensors = [t for t in leaves((args, *kwargs.values())) if isinstance(t, torch.Tensor)]
    # An explicit offset is counted from the start of the storage.
    found, views = take_apart(tensors, whole="storage_offset" in operator.parameters)
    live = [memory.data for memory in found]
    memories = [
        Memory(download(m.data), m.data.device.type != device.type, m.packing) for m in found
    ]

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

    ``resized`` has the arguments, by name, that the call gave another shape. ``fresh`` has the
    memory of each result that is a new tensor.
    """

    results: list[Any]
    buffers: list[torch.Tensor]
    resized: dict[str, torch.Tensor]
    fresh: list[torch.Tensor | None]

    @classmethod
    def fetch(
        cls,
        call: Call,
        live: Sequence[torch.Tensor],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
        trusted: Collection[int] = (),
    ) -> Effects:
        """The ``trusted`` memories are taken to be unchanged."""
        # The device's memory comes first: waiting for it completes a non-blocking download.
        buffers = [memory.data for memory in call.memories]
        for position in sorted(range(len(live)), key=lambda position: live[position].is_cpu):
            if position in trusted:
                continue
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
        fetched = [(known[id(r)], None) if id(r) in known else _fetch(r) for r in leaves(result)]
        return cls([each for each, _ in fetched], buffers, resized, [flat for _, flat in fetched])


def tensor_arguments(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[torch.Tensor]:
    """In the order of ``Call.views``."""
    values = list(operator.named(args, kwargs).values())
    return [value for value in leaves(values) if isinstance(value, torch.Tensor)]


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Plain torch: no modes, autocast or graph, and none of the shortcuts taken inside a mode."""
    included = private.dispatch_tls_local_include_set() - _AUTOCAST_AND_MODES
    with (
        private.DisableTorchFunction(),
        private.ForceDispatchKeyGuard(included, _AUTOCAST_AND_MODES),
        torch.no_grad(),
    ):
        yield


def observed() -> Any:
    """Lets a new mode see calls, inside ``unobserved``."""
    excluded = private.dispatch_tls_local_exclude_set().remove(torch.DispatchKey.Python)
    return private.ForceDispatchKeyGuard(private.dispatch_tls_local_include_set(), excluded)
