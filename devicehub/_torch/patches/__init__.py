"""What torch decides by a device's name, or by a bare address, and offers no interface for.

docs/patches.md lists each patch. None changes the result of a call that does not touch the device.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from devicehub._torch import imports, private
from devicehub._torch.compiling import default_backend, tracing
from devicehub._torch.patches import (
    addresses,
    attention,
    checkpoints,
    data_parallel,
    default_type,
    device_names,
    lightning,
    parallelism,
    processes,
    varlen_attention,
)

Patch = Callable[[str, ModuleType], None]
Disable = Callable[[str, Callable[..., Any]], None]


def _guard(module: str, path: str) -> Disable:
    """Makes a public function refuse the device's tensors and storages."""

    def disable(device_type: str, refuse: Callable[..., Any]) -> None:
        def replace(owner: Any) -> None:
            *classes, name = path.split(".")
            owner = functools.reduce(getattr, classes, owner)
            function = getattr(owner, name)

            @functools.wraps(function)
            def guarded(*args: Any, **kwargs: Any) -> Any:
                leaves = private.pytree.tree_leaves((args, kwargs))
                if any(getattr(getattr(x, "device", 0), "type", 0) == device_type for x in leaves):
                    refuse()
                return function(*args, **kwargs)

            setattr(owner, name, guarded)

        imports.after_import(module, replace)

    return disable


def _leave_to_torch(device_type: str, refuse: Callable[..., Any]) -> None:
    """For a feature that torch itself refuses clearly without the patch."""


#: By feature of ``private.NEEDS``: what disables it, and its patches by the module they wait for.
PATCHES: dict[str, tuple[Disable, dict[str, Patch]]] = {
    "Saving and loading device tensors": (checkpoints.disable, {"torch": checkpoints.install}),
    "DLPack": (_guard("torch", "Tensor.__dlpack__"), {"torch": addresses.patch_dlpack}),
    "byteswap": (_guard("torch", "UntypedStorage.byteswap"), {"torch": addresses.patch_byteswap}),
    "torch.cond under autocast": (
        _guard("torch", "cond"),
        {"torch": device_names.let_autocast_through},
    ),
    "flex_attention": (
        _guard("torch.nn.attention.flex_attention", "flex_attention"),
        {
            "torch.nn.attention.flex_attention": device_names.accept_for_flex_attention,
            "torch._higher_order_ops.flex_attention": device_names.autocast_flex_attention,
        },
    ),
    "linear_cross_entropy": (
        _guard("torch.nn.functional", "linear_cross_entropy"),
        {"torch.nn.modules.linear_cross_entropy_options": device_names.accumulate_as_the_cpu_does},
    ),
    "Attention on DTensors": (
        _leave_to_torch,
        {"torch.distributed.tensor": attention.shard},
    ),
    "varlen_attn": (_leave_to_torch, {"torch.nn.attention.varlen": varlen_attention.install}),
    "DDP's bfloat16 hooks": (
        _leave_to_torch,
        {"torch.nn.parallel.distributed": parallelism.allow_bfloat16_hooks},
    ),
    "Gradients through gathering": (
        _leave_to_torch,
        {"torch.distributed.nn.functional": parallelism.differentiate_gathering},
    ),
    "opcheck": (
        _leave_to_torch,
        {"torch.testing._internal.optests.autograd_registration": device_names.check_autograd},
    ),
    "Memory budgets": (_leave_to_torch, {"torch._functorch.partitioners": attention.keep_results}),
    "Dynamo's device interface": (_leave_to_torch, {"torch._dynamo": tracing.register_interface}),
    "Tracing streams": (_leave_to_torch, {"torch._dynamo": tracing.trace_streams}),
    "torch.compile": (
        default_backend.disable,
        {"torch": default_backend.install, "torch._prims.rng_prims": device_names.recompute_random},
    ),
}


def install(device_type: str) -> None:
    for needs_no_private_name in (
        addresses.patch_deepcopy,
        addresses.patch_slices,
        attention.install,
        data_parallel.install,
        default_type.install,
        lightning.install,
        parallelism.accept_name_for_meshes,
        processes.install,
        device_names.pin_saved_tensors,
    ):
        needs_no_private_name(device_type)
    for feature, (disable, patches) in PATCHES.items():
        for module, patch in patches.items():
            apply = functools.partial(_apply, device_type, feature, patch, disable)
            imports.after_import(module, apply)


def _apply(device_type: str, feature: str, patch: Patch, disable: Disable, module: Any) -> None:
    if private.problem(feature, importing=False):
        disable(device_type, private.refusal(feature))
    elif not private.is_too_new(feature):
        patch(device_type, module)
