"""Hands a plugin's hooks to the compiled bridge, and the bridge to torch."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import pluggy
import torch

from devicehub import _bridge, decompositions, registry
from devicehub._core import distributed, narrowing, signatures
from devicehub._torch import patches, private, vendor_operators
from devicehub._torch.compiling import backend
from devicehub._torch.device_module import graphs, streams
from devicehub.plugin import (
    ActivationError,
    Allocator,
    Buffers,
    Card,
    Collectives,
    Compiler,
    Decomposition,
    Device,
    Kernel,
    Native,
    Storage,
    TorchCpuKernels,
)


def _expect(name: str, hook: str, value: Any, *kinds: type) -> None:
    if not isinstance(value, kinds):
        wanted = " or ".join(f"devicehub.plugin.{kind.__name__}" for kind in kinds)
        raise ActivationError(f"The plugin {name!r} gave {value!r} from {hook}: give a {wanted}.")


def _table(value: Any, from_python: Callable[[Any], int]) -> int:
    return value.address if isinstance(value, Native) else from_python(value)


def _kernel_table(kernel: Kernel) -> int:
    return _bridge.kernel_table(kernel, signatures.dtype_arguments(kernel.op))


def bind(name: str, hooks: pluggy.HookRelay) -> Mapping[str, int]:
    """Check all that the plugin offers, without changing torch. Returns its formats."""

    def ask(hook: str, *kinds: type) -> Any:
        with registry.blaming(name, hook):
            value = getattr(hooks, hook)()
        if value is not None or hook in registry.REQUIRED_HOOKS:
            _expect(name, hook, value, *kinds)
        return value

    device = ask("devicehub_device", Device, Native)
    for card in device.cards if isinstance(device, Device) else ():
        _expect(name, "devicehub_device", card, Card)
    allocator = ask("devicehub_allocator", Allocator, Buffers, Native)
    storage = ask("devicehub_storage", Storage)
    with registry.blaming(name, "devicehub_operators"):
        definitions = vendor_operators.define(hooks.devicehub_operators() or ())
    with registry.blaming(name, "devicehub_kernels"):
        entries = [*(hooks.devicehub_kernels() or ()), *definitions]
    for entry in entries:
        _expect(name, "devicehub_kernels", entry, Kernel, Decomposition, Native, TorchCpuKernels)
    compiler = ask("devicehub_compiler", Compiler) or Compiler()
    if typed_buffers := isinstance(allocator, Buffers):
        from devicehub._core.buffers import adopting

        if problem := adopting.problem_with(device, compiler, [*entries, storage]):
            raise ActivationError(f"The plugin {name!r} has typed buffers, so {problem}.")
        with registry.blaming(name, "devicehub_compiler"):
            allocator, kernels = adopting.adopt(device, allocator, compiler)
        entries += kernels
    else:
        entries += backend.adopt(compiler, decompositions.find)
    with registry.blaming(name, "devicehub_missing_dtypes"):
        entries += narrowing.declare_missing(hooks.devicehub_missing_dtypes() or ())
    written_in_torch = [entry for entry in entries if isinstance(entry, Decomposition)]

    try:
        _bridge.bind(
            name,
            _table(device, _bridge.device_table),
            _table(allocator, _bridge.allocator_table),
            _table(storage.lay_out, _bridge.storage_table) if storage else 0,
            [
                _table(entry, _kernel_table)
                for entry in entries
                if isinstance(entry, Kernel | Native)
            ],
            [entry.op for entry in written_in_torch],
            _disabled_kernels(),
            any(isinstance(entry, TorchCpuKernels) for entry in entries),
            typed_buffers,
        )
        for entry in entries:
            if isinstance(entry, Kernel):
                signatures.check(entry)
    except RuntimeError as error:
        # The bridge names every hook but this one.
        hook = "" if str(error).startswith("devicehub_") else "in devicehub_kernels, "
        raise ActivationError(f"The plugin {name!r} does not fit: {hook}{error}.") from None
    decompositions.set_plugins_own(written_in_torch)
    distributed.set_library(ask("devicehub_collectives", Collectives))
    return storage.formats if storage else {}


def _disabled_kernels() -> list[str]:
    names = os.environ.get("DEVICEHUB_DISABLE_KERNELS", "").replace(",", " ").split()
    qualified = [name if "::" in name else f"aten::{name}" for name in names]
    for name in qualified:
        try:
            signatures.schema_of(name)
        except RuntimeError:
            raise ActivationError(
                f"DEVICEHUB_DISABLE_KERNELS names {name}, which is no operator: "
                "write it as routes() does, such as aten::add.Tensor."
            ) from None
    return qualified


def install(name: str, module: ModuleType) -> None:
    """The irreversible step."""
    torch.utils.rename_privateuse1_backend(name)
    private.register_device_module(name, module)
    _bridge.install(decompositions.find)
    decompositions.install()
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    setattr(streams.Stream, f"{name}_stream", streams.Stream.native_handle)
    distributed.register_backends(name)
    # A seed from before activation holds for the cards too. torch's own is drawn from 64 bits.
    if torch.initial_seed() < 2**32:
        _bridge.seed_all(torch.initial_seed())
    patches.install(name)
    if _bridge.can_capture():
        graphs.guard_optimizers()
    # Handing a backward to a card's thread costs two wake-ups, and a second pool of CPU threads.
    torch.autograd.set_multithreading_enabled(False)
    # It may have been asked before there was an accelerator.
    torch.get_device_module.cache_clear()
    atexit.register(_bridge.prepare_for_exit)
    # After a fork torch rebuilds a thread pool on first use, without a lock. Left to autograd's
    # threads, one for each card and all starting at once, that aborts the process.
    os.register_at_fork(after_in_child=torch.init_num_threads)
