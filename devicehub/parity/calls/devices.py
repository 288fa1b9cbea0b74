"""What parity needs to know of a device, whether a plugin, torch or another package provides it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from devicehub import registry
from devicehub._core import activation
from devicehub.parity.report.findings import ParityError

if TYPE_CHECKING:
    import torch

    from devicehub.verdict.operators import Operator

#: Before a name, asks for torch's own device of that name although a plugin has it too.
NOT_A_PLUGIN = "torch:"

#: Mantissa bits by the values of torch's ``fp32_precision`` settings.
BITS = {"tf32": 10, "bf16": 7}


def device_type(name: str) -> str:
    return name.removeprefix(NOT_A_PLUGIN).partition(":")[0]


def open_device(name: str) -> torch.device:
    """Activate the plugin of that name, or find the device in torch."""
    if not name.startswith(NOT_A_PLUGIN) and device_type(name) in registry.installed():
        activation.use(device_type(name))
    import torch

    try:
        device = torch.device(name.removeprefix(NOT_A_PLUGIN))
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ParityError(
            f"Cannot use the device {name!r}: {str(error).splitlines()[0]}. "
            f"The installed plugins are {', '.join(registry.installed())}."
        ) from error
    return device


def is_plugin(device: torch.device) -> bool:
    plugin = activation.active()
    return bool(plugin and plugin.name == device.type)


def current_stream(device: torch.device) -> Any:
    """None for a device that has no streams."""
    import torch

    find = getattr(getattr(torch, device.type, None), "current_stream", None)
    return find(device) if find and device.type != "cpu" else None


def is_capturing(device: torch.device) -> bool:
    """Work that is captured into a graph has no results yet, and must not be waited for."""
    import torch

    asks = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return bool(asks and device.type != "cpu" and asks())


def wait_for(device: torch.device) -> None:
    """A download should do this itself. If it did not, a sound kernel would get the blame."""
    if (stream := current_stream(device)) is not None:
        stream.synchronize()


@functools.cache
def label(device: torch.device) -> str:
    """A plugin also knows when another package's device of its name runs on its emulator."""
    emulated = device.type in registry.installed() and registry.status(device.type).emulated
    return f"{device.type} (emulated)" if emulated else device.type


@functools.cache
def dispatch_key(kind: str) -> str:
    from devicehub._torch import private

    return str(private.dispatch_key_for_device(kind))


@functools.cache
def registered_route(operator: Operator, device: torch.device) -> tuple[str, str]:
    """Without a plugin's own account of a call, go by what is registered with the dispatcher."""
    key = dispatch_key(device.type)
    if is_plugin(device) or operator.has_kernel(key):
        return "native", ""
    # A structured operator goes on to its out= form.
    structured = operator.has_kernel("CompositeExplicitAutogradNonFunctional")
    forms = operator.out_forms() if structured else []
    if any(form.has_kernel(key) for form in forms):
        return "native", ""
    composite = structured or operator.has_kernel("CompositeExplicitAutograd")
    if composite and not any(form.has_kernel("CPU") for form in forms):
        return "decomposed", ""
    return "fallback", f"{device.type} has no kernel for it"


def declared_precision(device: torch.device) -> Mapping[str, int]:
    plugin = activation.active()
    return plugin.conformance.precision if plugin and is_plugin(device) else {}


@functools.cache
def _vendors_switches(kind: str) -> Callable[[str], int | None] | None:
    """A plugin knows them also where another package's device has its name."""
    hooks = registry.load(kind) if kind in registry.installed() else None
    conformance = hooks and hooks.devicehub_conformance()
    return conformance.current_precision if conformance else None


def bits_now(device: torch.device) -> dict[str, int]:
    """All reduced precision as it stands now, by operator and by switch."""
    switches = {
        "matmul": switched_bits(device, "aten::mm"),
        "conv": switched_bits(device, "aten::conv2d"),
    }
    return {**declared_precision(device), **{name: bits for name, bits in switches.items() if bits}}


def generator_state(device: torch.device, generator: torch.Generator | None) -> bytes:
    import torch

    if generator is None and device.type != "cpu":
        return bytes(torch.get_device_module(device).get_rng_state(device).numpy())
    return bytes((generator or torch.default_generator).get_state().numpy())


def switched_bits(device: torch.device, operator: str) -> int | None:
    """The mantissa bits that torch's switches, as they stand now, leave to float32 inputs."""
    import torch

    from devicehub.verdict import traits

    if (family := traits.PRECISION_SWITCH.get(operator)) is None:
        return None
    if device.type == "cuda":
        backend = torch.backends.cuda if family == "matmul" else torch.backends.cudnn
        return BITS.get(getattr(backend, family).fp32_precision)
    if device.type in ("cpu", "xpu"):
        return BITS.get(getattr(torch.backends.mkldnn, family).fp32_precision)
    if vendors := _vendors_switches(device.type):
        return vendors(family)
    switches = getattr(getattr(torch, device.type, None), family, None)
    return BITS["tf32"] if getattr(switches, "allow_tf32", False) else None
