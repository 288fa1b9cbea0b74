"""Lets Dynamo trace the device module's streams, events and guards, as it does ``torch.cuda``'s."""

from __future__ import annotations

import contextlib
from types import FunctionType, ModuleType
from typing import Any

import torch

from devicehub._torch.compiling.streams import OUTER_STREAMS, nesting
from devicehub._torch.device_module import cards, memory, streams
from devicehub._torch.device_module.cards import DeviceLike


def register_interface(device_type: str, dynamo: ModuleType) -> None:
    from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device

    def exchange_device(card: int) -> int:
        before = cards.current_device()
        cards.set_device(card)
        return before

    def set_stream_by_id(stream_id: int, device_index: int, device_type: int) -> None:
        streams.set_stream(streams.with_id(device_index, stream_id))

    members: dict[str, Any] = {
        name: getattr(part, name)
        for part in (cards, memory, streams)
        for name in set(part.__all__).intersection(dir(DeviceInterface))
    } | {
        "Worker": cards,
        "exchange_device": exchange_device,
        "maybe_exchange_device": exchange_device,
        "_set_stream_by_id": set_stream_by_id,
    }
    static = {name: staticmethod(member) for name, member in members.items()}
    interface = type("Interface", (DeviceInterface,), static)
    for suffix in ["", *(f":{card}" for card in range(cards.device_count()))]:
        register_interface_for_device(device_type + suffix, interface)
    # Compiled by themselves, after a graph break, the functions would lose their effects.
    for part in (cards, streams):
        for value in vars(part).values():
            for function in vars(value).values() if isinstance(value, type) else [value]:
                function = getattr(function, "__func__", function)
                if isinstance(function, FunctionType) and function.__module__ == part.__name__:
                    dynamo.eval_frame.skip_code(function.__code__)


def trace_streams(_: str, dynamo: ModuleType) -> None:
    _trace_guards(dynamo)
    _note_nesting(dynamo.variables.streams.StreamContextVariable)
    # After alias_cuda, Dynamo has found them under CUDA's names and taken them for CUDA's.
    rules, ours = dynamo.trace_rules.get_torch_obj_rule_map(), cards.__name__.rpartition(".")[0]
    for alias in [each for each in rules if str(getattr(each, "__module__", "")).startswith(ours)]:
        del rules[alias]
    classes = dynamo.variables.UserDefinedClassVariable._in_graph_classes()
    classes -= {streams.Stream, streams.Event}
    for constant in (cards.device_count, cards.get_device_properties, _identity):
        torch.compiler.assume_constant_result(constant)
    # Dynamo knows torch.accelerator, so these are traced in its terms.
    substitutes: list[tuple[Any, Any]] = [
        (cards.current_device, _current_device),
        (cards.synchronize, _synchronize),
        (streams.current_stream, _current_stream),
        (streams.default_stream, _default_stream),
        (streams.set_stream, _set_stream),
        (streams.stream, _stream),
        (streams.Stream.__new__, _new_stream),
    ]
    for original, traceable in substitutes:
        torch.compiler.substitute_in_graph(original, skip_signature_check=True)(traceable)


def _note_nesting(context: Any) -> None:
    """Dynamo notes the innermost stream alone, though an outer one may be another card's."""
    torchs = context.enter

    def enter(self: Any, *args: Any) -> Any:
        outer = nesting(torch.fx.traceback.get_current_meta())
        self.target_values = {"stream": self.target_values["stream"]}
        self.target_values |= {OUTER_STREAMS: outer} if outer else {}
        return torchs(self, *args)

    context.enter = enter


def _trace_guards(dynamo: ModuleType) -> None:
    managers = dynamo.variables.ctx_manager

    class Guard(managers.AcceleratorDeviceIndexVariable):  # type: ignore[name-defined]
        _get_device_index_fn = staticmethod(lambda device, **_: cards.card_index(device))

        def enter(self, tx: Any) -> Any:
            """torch's own would go on taking the current stream from the card before."""
            entered = super().enter(tx)
            device, state = cards.card_device(None), tx.symbolic_stream_state
            stream = state.cur_stream(device)
            if stream.device != device:
                index = dynamo.variables.streams.get_current_stream(device)
                look_up = dynamo.graph_bytecode_inputs.get_external_object_by_index
                proxy = tx.output.create_proxy("call_function", look_up, (index,), {})
                stream = dynamo.variables.builder.wrap_fx_proxy(tx, proxy)
            state.enter_stream(stream)
            return entered

        def exit(self, tx: Any, *args: Any) -> Any:
            tx.symbolic_stream_state.exit_stream()
            return super().exit(tx, *args)

    managers._device_context_manager_map.pop(cards.device, None)  # an alias of CUDA's
    managers.register_device_context_manager(cards.device, Guard)


def _current_device() -> int:
    return torch.accelerator.current_device_index()


def _synchronize(device: DeviceLike = None) -> None:
    torch.accelerator.synchronize(cards.card_device(device))


def _current_stream(device: DeviceLike = None) -> Any:
    if device is None:
        return torch.accelerator.current_stream()
    with cards.device(device):
        return torch.accelerator.current_stream()


def _identity(card: int) -> tuple[int, int, int]:
    stream = streams.default_stream(card)
    return stream.stream_id, stream.device_index, stream.device_type


def _default_stream(device: DeviceLike = None) -> torch.Stream:
    return torch.Stream(*_identity(cards.card_index(device)))


def _new_stream(_: type, device: DeviceLike = None, priority: int = 0) -> torch.Stream:
    return torch.Stream(cards.card_device(device), priority=priority)


def _set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)
        torch._dynamo.comptime.comptime(_note_current_stream)


def _note_current_stream(frame: Any) -> None:
    """Runs while tracing, which would otherwise keep the earlier stream for the current one."""
    tracer = frame._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    if state := getattr(tracer, "symbolic_stream_state", None):
        state.cur_stream_stack[-1] = tracer.symbolic_locals["stream"]


def _stream(stream: torch.Stream | None) -> Any:
    return contextlib.nullcontext() if stream is None else stream
