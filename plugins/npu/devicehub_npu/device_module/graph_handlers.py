"""``auto_dispatch_capture``: each call of an operator that has a handler becomes a task group."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from devicehub import formats
from devicehub_npu.device_module import task_groups

__all__ = ["NpuGraphOpHandler", "register_npu_graph_handler"]

Keywords = dict[str, Any]
#: "arg" and a position, or "kwarg" and a name; then the key in the update that goes there.
Spec = tuple[str, Any, str]

_npu: Any = torch.get_device_module("npu")
_handlers: dict[str, type[NpuGraphOpHandler]] = {}


def weak_alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, but not keeping it, so that a graph's pool can use it again.

    A packed tensor is kept, since its format goes with its memory.
    """
    if tensor.device.type != "npu":
        raise ValueError(f"Expected a tensor of npu, but got one of {tensor.device}.")
    if formats.packing(tensor):
        return tensor.detach()
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), tensor.device, owner.nbytes()
    )
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _as_recorded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_as_recorded, value))
    is_ours = isinstance(value, torch.Tensor) and value.device.type == "npu"
    return weak_alias(value) if is_ours else copy.deepcopy(value)


@dataclasses.dataclass
class Record:
    """A captured call. Handlers know its fields by these names."""

    event: task_groups.ExternalEvent
    handle: task_groups.TaskGroupHandle
    op_cache_entry: Any
    args: list[Any]
    kwargs: Keywords


class NpuGraphOpHandler:
    """Says how an operator is captured and updated. Its subclasses are never instantiated."""

    #: By the overload's name, such as ``"my_op.out"``.
    UPDATE_SPECS: ClassVar[dict[str, list[Spec]]] = {}

    @classmethod
    def should_handle(cls, func: Any, args: Any, kwargs: Keywords) -> bool:
        return True

    @classmethod
    def prepare_capture(cls, func: Any, args: Any, kwargs: Keywords) -> tuple[Any, Any, Keywords]:
        """The call to capture instead. It must write its results into its arguments."""
        return func, args, kwargs

    @classmethod
    def postprocess_result(cls, result: Any, kwargs: Keywords) -> Any:
        return result

    @classmethod
    def record_wrap_kwarg(cls, key: str, value: Any, tensor_param_names: list[str]) -> Any:
        return _as_recorded(value)

    @classmethod
    def get_update_specs(cls, op_name: str) -> list[Spec]:
        return cls.UPDATE_SPECS.get(op_name, [])

    @classmethod
    def update_args(cls, dispatch_record: Record, update_input: Mapping[str, Any]) -> None:
        for kind, place, key in cls.get_update_specs(dispatch_record.op_cache_entry.__name__):
            if key in update_input and kind == "kwarg":
                dispatch_record.kwargs[place] = update_input[key]
            elif key in update_input and place < len(dispatch_record.args):
                dispatch_record.args[place] = update_input[key]


def register_npu_graph_handler(op_names: str | Sequence[str]) -> Callable[[Any], Any]:
    """A decorator for a subclass of ``NpuGraphOpHandler``. It replaces any earlier handler."""

    def register(handler: Any) -> Any:
        names = [op_names] if isinstance(op_names, str) else op_names
        _handlers.update(dict.fromkeys(names, handler))
        return handler

    return register


_ATTENTION = ("fused_infer_attention_score", "fused_infer_attention_score_v2")


# `out` and ATB's paged attention call the inner operator. Only in inference mode are they seen.
@register_npu_graph_handler("_npu_paged_attention.default")
@register_npu_graph_handler([f"npu_{name}.out" for name in _ATTENTION])
@register_npu_graph_handler([f"_{name}_into.default" for name in _ATTENTION])
class _AttentionInto(NpuGraphOpHandler):
    """CANN's lengths are keywords, which an update replaces without a spec."""

    UPDATE_SPECS: ClassVar = {"_npu_paged_attention.default": [("arg", 7, "context_lens")]}

    @classmethod
    def update_args(cls, dispatch_record: Record, update_input: Mapping[str, Any]) -> None:
        super().update_args(dispatch_record, update_input)
        if "context_lens" in update_input and "actual_seq_lengths_kv" in dispatch_record.kwargs:
            dispatch_record.kwargs["actual_seq_lengths_kv"] = update_input["context_lens"].tolist()


@register_npu_graph_handler([f"npu_{name}.default" for name in _ATTENTION])
class _Attention(NpuGraphOpHandler):
    @classmethod
    def prepare_capture(cls, func: Any, args: Any, kwargs: Keywords) -> tuple[Any, Any, Keywords]:
        outline = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
        results = func(*outline[0], **outline[1])
        out = [torch.empty_like(each, device=args[0].device) for each in results]
        return func.overloadpacket.out, args, {**kwargs, "out": out}


@functools.cache
def _update_stream(device: torch.device) -> torch.Stream:
    """Of a priority of its own, so that it is not one of the pooled streams that replay graphs."""
    return _npu.Stream(device, priority=1)


class UpdatableCalls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[Record] = []

    @classmethod
    def is_infra_mode(cls) -> bool:
        """Otherwise torch.compile would run its functions uncompiled."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        handler = _handlers.get(func.__name__)
        if handler is None or not handler.should_handle(func, args, kwargs):
            return func(*args, **kwargs)
        stream, event = _npu.current_stream(), task_groups.ExternalEvent()
        event.wait(stream)
        func, args, kwargs = handler.prepare_capture(func, args, kwargs)
        task_groups.graph_task_group_begin(stream)
        result = func(*args, **kwargs)
        handle = task_groups.graph_task_group_end(stream)
        tensors = [each.name for each in func._schema.arguments if "Tensor" in str(each.type)]
        kept = {key: handler.record_wrap_kwarg(key, kwargs[key], tensors) for key in kwargs}
        self.records.append(Record(event, handle, func, _as_recorded(list(args)), kept))
        return handler.postprocess_result(result, kwargs)

    def update(self, inputs: Sequence[Mapping[str, Any]]) -> None:
        if len(inputs) not in (1, len(self.records)):
            raise RuntimeError(
                f"The graph has {len(self.records)} calls to update, but cpu_update_input has "
                f"{len(inputs)} elements."
            )
        unused = {key for changes in inputs for key in changes}
        for index, record in enumerate(self.records):
            changes, name = inputs[index % len(inputs)], record.op_cache_entry.__name__
            if name not in _handlers:
                raise RuntimeError(f"{name} was captured, but has no handler to update it.")
            record.kwargs.update({key: changes[key] for key in changes if key in record.kwargs})
            _handlers[name].update_args(record, changes)
            # Only of its own handler is it known which keys it reads.
            known = [*record.kwargs, "context_lens"]
            unused -= set(known if _handlers[name] is _AttentionInto else changes)
            _launch_again(record)
        if unused:
            warnings.warn(
                f"No captured call has {sorted(unused)} to update.",
                stacklevel=3,
            )


def _launch_again(record: Record) -> None:
    stream = _update_stream(record.event.device)
    with _npu.stream(stream):
        task_groups.graph_task_update_begin(stream, record.handle)
        try:
            record.op_cache_entry(*record.args, **record.kwargs)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # it would hide the cause
                task_groups.graph_task_update_end(stream)
            raise
        task_groups.graph_task_update_end(stream)
        record.event.record(stream)
