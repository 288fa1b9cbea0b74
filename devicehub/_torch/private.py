"""Every private name of torch that devicehub uses, by the feature that needs it.

torch may drop any of them. That disables the one feature, which then raises ``UnsupportedTorch``,
and ``devicehub doctor`` lists it. Code outside this folder reaches a name through this module, by
its last part without the underscore: ``private.set_conj`` is ``torch._C._set_conj``.
"""

from __future__ import annotations

import functools
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

#: For each feature, modules under ``torch`` and the names in them. "?" marks a module that older
#: releases lack, together with the feature.
NEEDS: dict[str, dict[str, str]] = {
    "devicehub.use": {
        "": "_register_device_module ops.aten.add.Tensor._schema",
        "._C": "_get_privateuse1_backend_name _dispatch_find_schema_or_throw DisableTorchFunction "
        "_dispatch_has_kernel_for_dispatch_key",
        "._ops": "OpOverload",
        ".utils._pytree": "",
    },
    "Suggesting an operator's name": {"._C": "_dispatch_get_all_op_names"},
    "set_device": {"._C": "_accelerator_setDeviceIndex"},
    "synchronize": {"._C": "_accelerator_synchronizeDevice"},
    "make_graphed_callables": {
        ".nn": "Module()._forward_hooks Module()._forward_pre_hooks Module()._backward_hooks"
    },
    "Casting to a format": {"._C": "_TorchDispatchModeKey _get_dispatch_mode"},
    "Calling torch's composite kernels": {"": "ops.aten.add.Tensor._op_dk"},
    "Borrowing decompositions": {"._decomp": "decomposition_table"},
    "Sparse arithmetic": {"": "Tensor._indices Tensor._values"},
    "A vendor's operator": {
        "": "ops.aten.add.Tensor._op",
        "._C": "_AutoDispatchBelowAutograd _DisableAutocast _any_requires_grad "
        "_are_functorch_transforms_active",
        "._library.simple_registry": "singleton",
        ".autograd.forward_ad": "_current_level",
    },
    "Saving and loading device tensors": {
        "": "UntypedStorage._write_file Tensor._reduce_ex_internal Tensor._indices Tensor._values",
        ".serialization": "_deserialize",
        "._utils": "_rebuild_sparse_tensor _rebuild_device_tensor_from_cpu_tensor "
        "_validate_loaded_sparse_tensors",
    },
    "DLPack": {"._C": "_has_storage _to_dlpack _to_dlpack_versioned"},
    "byteswap": {"": "UntypedStorage._byteswap"},
    "torch.cond under autocast": {
        "._ops": "_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS _higher_order_ops"
    },
    "flex_attention": {
        "._C": "_ExcludeDispatchKeyGuard DispatchKeySet",
        "._higher_order_ops.flex_attention": "flex_attention",
        ".amp.autocast_mode": "_cast",
        ".nn.attention.flex_attention": "_validate_device",
    },
    "linear_cross_entropy": {
        "?.nn.modules.linear_cross_entropy_options": (
            "LinearCrossEntropyOptions._resolve_auto_acc_dtype"
        )
    },
    "Attention on DTensors": {
        ".distributed.tensor": "DTensor._op_dispatcher._custom_op_handlers "
        "DTensor._op_dispatcher.unwrap_to_op_info",
    },
    "Context parallelism": {
        "?.distributed.tensor.experimental._context_parallel._attention": (
            "_templated_ring_attention _templated_ring_attention_backward"
        )
    },
    "torch.compile": {
        "": "_TorchCompileInductorWrapper UntypedStorage()._cdata Tensor._version",
        "._C": "_storage_Use_Count _set_grad_enabled",
        "._dispatch.python": "enable_python_dispatcher",
        "._dynamo.backends.common": "aot_autograd",
        "._inductor.config": "triton.cudagraphs",
        "._ops": "HigherOrderOperator OpOverloadPacket",
        "._prims.rng_prims": "run_and_save_rng_state run_with_rng_state",
        "._subclasses": "FakeTensor",
    },
    "A plugin's compiler": {
        "": "ops.aten.add.Tensor._op_dk",
        "._C": "_DisableAutocast _should_allow_numbers_as_tensors _only_lift_cpu_tensors "
        "_set_only_lift_cpu_tensors",
        "._ops": "HigherOrderOperator",
        ".utils._python_dispatch": "TorchDispatchMode _disable_current_modes",
    },
    "varlen_attn": {"?.nn.attention.varlen": "_varlen_attn _varlen_attn_backward"},
    "DDP's bfloat16 hooks": {".nn.parallel": "DistributedDataParallel._check_comm_hook"},
    "Gradients through gathering": {".distributed.nn.functional": "_AllGatherBase"},
    "opcheck": {".testing._internal.optests.autograd_registration": "autograd_registration_check"},
    "Memory budgets": {
        "._functorch.config": "activation_memory_budget",
        "._functorch.partitioners": "default_partition get_default_op_list "
        "min_cut_rematerialization_partition",
    },
    "Dynamo's device interface": {
        "._dynamo": "eval_frame.skip_code",
        "._dynamo.device_interface": "DeviceInterface register_interface_for_device",
    },
    "Tracing streams": {
        "._dynamo": "trace_rules.get_torch_obj_rule_map variables.streams.get_current_stream "
        "variables.UserDefinedClassVariable._in_graph_classes variables.builder.wrap_fx_proxy "
        "variables.streams.StreamContextVariable "
        "graph_bytecode_inputs.get_external_object_by_index",
        "._dynamo.comptime": "comptime "
        "ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator",
        "._dynamo.variables.ctx_manager": "_device_context_manager_map "
        "AcceleratorDeviceIndexVariable._get_device_index_fn register_device_context_manager",
    },
    "devicehub.alias_cuda": {
        ".jit._builtins": "_find_builtin _register_builtin",
        ".utils._device": "DeviceContext _device_constructors",
    },
    "The judge": {
        "": "Tensor._base Tensor._is_zerotensor",
        "._C": "_set_conj _set_neg _dispatch_has_kernel _jit_get_schemas_for_operator",
        ".utils._python_dispatch": "TorchDispatchMode",
    },
    "Parity": {
        "._C": "DispatchKeySet _ForceDispatchKeyGuard _dispatch_tls_local_include_set "
        "_dispatch_tls_local_exclude_set _TorchDispatchModeKey _get_dispatch_mode "
        "_dispatch_key_for_device _current_autograd_node _current_graph_task_id "
        "_is_fwd_grad_enabled _functions.AccumulateGrad._sequence_nr",
        "._decomp": "decomposition_table",
        ".autograd": "_get_sequence_nr",
        ".utils._python_dispatch": "_get_current_dispatch_mode",
    },
    "Starting parity without importing Dynamo": {
        "._C": "_dynamo.eval_frame._FrameAction _dynamo.eval_frame._FrameExecStrategy "
        "_dynamo.eval_frame.set_code_exec_strategy"
    },
    "The suite": {
        ".testing._internal.common_methods_invocations": "",
        ".testing._internal.common_modules": "",
    },
}
#: Features that older releases go without, though they have the modules.
SINCE = {"Tracing streams": (2, 13)}


class UnsupportedTorch(RuntimeError):
    """This release of torch lacks a private name that the feature needs."""


def _exists(module: str, name: str) -> bool:
    try:
        return _find(module, name) is not None if name else bool(importlib.util.find_spec(module))
    except (ImportError, AttributeError):
        return False


def _find(module: str, name: str) -> Any:
    found = pkgutil.resolve_name(f"{module}:")
    for part in filter(None, name.split(".")):
        found = getattr(found, part[:-2])() if part.endswith("()") else getattr(found, part)
    return found


def is_too_new(feature: str) -> bool:
    return tuple(map(int, torch.__version__.split(".")[:2])) < SINCE.get(feature, ())


def problem(feature: str, *, importing: bool = True) -> str | None:
    """Why the feature is disabled. Without ``importing``, only loaded modules are looked at."""
    missing = []
    for suffix, names in NEEDS[feature].items():
        module = "torch" + suffix.lstrip("?")
        if module in sys.modules or (importing and (suffix[:1] != "?" or _exists(module, ""))):
            gone = (name for name in names.split() or [""] if not _exists(module, name))
            missing += [f"{module}.{name}".rstrip(".") for name in gone]
    if not missing or is_too_new(feature):
        return None
    return (
        f"{feature} is disabled, because torch {torch.__version__} lacks {', '.join(missing)}. "
        "Upgrade devicehub, or go back to an earlier torch."
    )


@functools.cache
def require(*features: str) -> None:
    for reason in filter(None, map(problem, features)):
        raise UnsupportedTorch(reason)


def refusal(feature: str) -> Callable[..., NoReturn]:
    """A function to stand in for one of a disabled feature."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedTorch(problem(feature))

    return refuse


def __getattr__(short: str) -> Any:
    for feature, modules in NEEDS.items():
        for suffix, names in modules.items():
            for name in names.split() or [""]:
                if f"{suffix}.{name}".rstrip(".").rpartition(".")[2].lstrip("_") == short:
                    if not _exists(f"torch{suffix}", name):
                        refusal(feature)()
                    return globals().setdefault(short, _find(f"torch{suffix}", name))
    raise AttributeError(short)


# Attributes of objects, which a look-up by name cannot give.


def schema(op: Any) -> Any:
    return op._schema


def base(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def sequence_nr(node: Any) -> int:
    return int(node._sequence_nr())


def op_dk(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the operator's kernel for one dispatch key."""
    require("Calling torch's composite kernels")
    return op._op_dk(key, *args, **kwargs)
