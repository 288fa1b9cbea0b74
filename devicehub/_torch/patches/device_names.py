"""Where torch's Python has a list of device names, and a plugin's is not on it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import DispatchKey

from devicehub._torch import imports, private

_AUTOCAST = DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]


def let_autocast_through(*_: object) -> None:
    """Or ``torch.cond`` and its like find no kernel under the device's autocast."""
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_AUTOCAST)
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(_AUTOCAST)


def recompute_random(device_type: str, module: ModuleType) -> None:
    """A compiled checkpoint saves the generator's state around each, to draw the same again."""

    def device_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device | None:
        devices = [kwargs.get("device"), *(x.device for x in args if isinstance(x, torch.Tensor))]
        device = torch.device(next(filter(None, devices), "cpu"))
        return device if device.type == device_type else None

    def run_and_save(torchs: Callable[..., Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (device := device_of(args, kwargs)):
            return torchs(op, *args, **kwargs)
        return torch.get_device_module(device).get_rng_state(device), op(*args, **kwargs)

    def run_with(
        torchs: Callable[..., Any], state: torch.Tensor, op: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not (device := device_of(args, kwargs)):
            return torchs(state, op, *args, **kwargs)
        cards = torch.get_device_module(device)
        current = cards.get_rng_state(device)
        cards.set_rng_state(state, device)
        try:
            return op(*args, **kwargs)
        finally:
            cards.set_rng_state(current, device)

    key = DispatchKey.BackendSelect
    saving, restoring = (
        module.run_and_save_rng_state.py_kernels,
        module.run_with_rng_state.py_kernels,
    )
    saving[key] = functools.partial(run_and_save, saving[key])
    restoring[key] = functools.partial(run_with, restoring[key])


def accept_for_flex_attention(device_type: str, module: ModuleType) -> None:
    validate = module._validate_device

    def validate_others(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != device_type:
            validate(query, key, value)

    vars(module)["_validate_device"] = validate_others


def autocast_flex_attention(device_type: str, module: ModuleType) -> None:
    operator, key = module.flex_attention, _AUTOCAST
    if cudas := operator.py_kernels.get(DispatchKey.AutocastCUDA):

        @operator.py_impl(key)
        def cast(*args: Any, **kwargs: Any) -> Any:
            dtype = torch.get_autocast_dtype(device_type)
            inputs = torch.amp.autocast_mode._cast(args[:3], device_type, dtype)
            with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
                return (operator if args[0].device.type == device_type else cudas)(
                    *inputs, *args[3:], **kwargs
                )


def accumulate_as_the_cpu_does(device_type: str, module: ModuleType) -> None:
    """On a device that it does not know, chunked linear_cross_entropy sums in half precision."""
    options, names = module.LinearCrossEntropyOptions, vars(module)
    # torch 2.13 has a table of policies, and later releases a function.
    defaults, choose = names.get("_AUTO_DEFAULTS", {}), names.get("_auto_acc_policy")
    if choose:
        names["_auto_acc_policy"] = lambda kind, dtype: choose(
            "cpu" if kind == device_type else kind, dtype
        )
    for (kind, dtype), policy in list(defaults.items()):
        if kind == "cpu":
            defaults[device_type, dtype] = policy
    resolve = options._resolve_auto_acc_dtype

    def resolve_as_cpu(dtype: torch.dtype, device: torch.device | None) -> torch.dtype | None:
        is_ours = device is not None and device.type == device_type
        return resolve(dtype, torch.device("cpu") if is_ours else device)

    options._resolve_auto_acc_dtype = staticmethod(resolve_as_cpu)


def pin_saved_tensors(device_type: str) -> None:
    """``save_on_cpu(pin_memory=True)`` pins only if its ``device_type``, CUDA, is available."""
    make = torch.autograd.graph.save_on_cpu.__init__
    make.__defaults__ = tuple(device_type if x == "cuda" else x for x in make.__defaults__ or ())


def check_autograd(device_type: str, module: ModuleType) -> None:
    """This part of ``opcheck`` refuses the device. Its autograd kernels are mostly the CPU's."""
    torchs = module.autograd_registration_check

    def check(op: Any, *arguments: Any) -> None:
        def is_ours(x: object) -> bool:
            return isinstance(x, torch.Tensor) and x.device.type == device_type

        has_own = private.dispatch_has_kernel_for_dispatch_key(op.name(), "AutogradPrivateUse1")
        if not (has_own and private.pytree.tree_any(is_ours, arguments)):
            torchs(op, *private.pytree.tree_map_only(is_ours, torch.Tensor.cpu, arguments))

    imports.replace_everywhere(torchs, check, "autograd_registration_check")
