"""Runs Triton's interpreter on a card's memory, as a task of the stream.

By itself it works on copies of its arguments, which no graph can capture, and which are not where
the addresses that a kernel finds in a tensor point.
"""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

_on_card = ContextVar("on_card", default=False)


class _Pointer:
    """What a launch keeps of a tensor: like a card's, it does not keep the memory alive."""

    def __init__(self, tensor: Any) -> None:
        self.address, self.dtype = tensor.data_ptr(), tensor.dtype

    def data_ptr(self) -> int:
        return int(self.address)


def _host_addresses(addresses: Any, mask: Any, item: int, writes: bool) -> Any:
    from devicehub_shims.host_kernels import reach

    used = addresses if mask is None else addresses[mask.astype(bool, copy=False)]
    if not used.size:
        return addresses
    first = int(used.min())
    return addresses - np.uint64(first - reach(first, int(used.max()) - first + item, writes))


def _translating(access: Callable[..., Any], writes: bool, *places: int | None) -> Any:
    """`places` says which of its arguments are the addresses, the mask and the values."""

    def translated(*args: Any) -> Any:
        if not _on_card.get():
            return access(*args)
        addresses, mask, values = (None if place is None else args[place] for place in places)
        found = _host_addresses(addresses, mask, values.itemsize, writes)  # type: ignore[union-attr]
        return access(*(found if at == places[0] else arg for at, arg in enumerate(args)))

    return translated


def patch(interpreter: Any) -> None:
    memory = interpreter._interpreter
    memory.load = _translating(memory.load, False, 0, 1, 3)
    memory.store = _translating(memory.store, True, 0, 2, 1)
    memory.atomic_rmw = _translating(memory.atomic_rmw, True, 1, 3, 2)
    memory.atomic_cas = _translating(memory.atomic_cas, True, 0, None, 2)

    class InPlace(interpreter.GridExecutor):
        def _init_args_hst(self, args: Any, kwargs: Any) -> Any:
            return args, kwargs

        def _restore_args_dev(self, *_: Any) -> None:
            pass

        def run(self, arguments: dict[str, Any]) -> None:
            token = _on_card.set(True)
            try:
                self(**arguments)
            finally:
                _on_card.reset(token)

    def freeze(value: Any, devices: set[str]) -> Any:
        if isinstance(value, tuple):
            return interpreter._tuple_create(value, [freeze(each, devices) for each in value])
        if not hasattr(value, "data_ptr"):
            return value
        devices.add(value.device.type)
        return _Pointer(value)

    on_copies = interpreter.InterpretedFunction.run

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if warmup:
            return
        # The other keywords are the compiler's options.
        named = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
        bound = inspect.signature(kernel.fn).bind(*args, **named)
        bound.apply_defaults()
        devices: set[str] = set()
        arguments = {name: freeze(value, devices) for name, value in bound.arguments.items()}
        if "npu" not in devices:
            on_copies(kernel, *args, grid=grid, warmup=False, **kwargs)
            return
        from devicehub_shims.host_kernels import launch

        for hook in kernel.pre_run_hooks:
            hook(*args, **named)
        sizes = tuple(grid(bound.arguments) if callable(grid) else grid)
        executor = InPlace(kernel.rewrite(), kernel.arg_names, sizes)
        launch(kernel.fn.__name__, functools.partial(executor.run, arguments))

    interpreter.InterpretedFunction.run = run
