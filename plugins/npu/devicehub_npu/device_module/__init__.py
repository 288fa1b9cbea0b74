"""What ``torch.npu`` has beyond the module that the core gives every device."""

from __future__ import annotations

import importlib
import os
import sys
from types import ModuleType
from typing import Any

import torch

from devicehub.plugin import block_launches
from devicehub_npu import library, names, settings
from devicehub_npu.device_module import allocator, determinism, driver, mstx, options, overflow


def _add_submodule(parent: ModuleType, path: str, contents: dict[str, Any]) -> None:
    """Programs import from these by name, also as ``torch_npu.npu.<path>``."""
    module = sys.modules[f"torch.npu.{path}"] = ModuleType(f"torch.npu.{path}")
    vars(module).update(contents, __getattr__=names.getattr_for(module.__name__))
    setattr(parent, path.rpartition(".")[2], module)


def add_to(module: ModuleType) -> None:
    importlib.import_module("devicehub_npu.process_group")  # it extends torch.npu.ProcessGroup
    # These build on the core's module, which must be in place first.
    from devicehub_npu.device_module import graph_handlers, graphs, task_groups

    for_graphs = (graph_handlers, graphs, task_groups)
    for part in (determinism, driver, options, overflow, *for_graphs):
        vars(module).update({name: getattr(part, name) for name in part.__all__})
    vars(module).update(
        __getattr__=names.getattr_for(module.__name__),
        config=settings.config,
        conv=settings.conv,
        matmul=settings.matmul,
        mstx=mstx.mstx,
    )
    utils = {"_is_gte_cann_version": driver.is_at_least, **vars(module)}
    _add_submodule(module, "utils", {k: v for k, v in utils.items() if not k.startswith("__")})
    graph_names = [name for part in (module.graphs, *for_graphs) for name in part.__all__]
    _add_submodule(module, "graphs", {name: getattr(module, name) for name in graph_names})
    backends = {name: getattr(module, name) for name in ("get_soc_version", *options.__all__)}
    _add_submodule(module, "_backends", backends)
    amp = module.amp
    amp.GradScaler = overflow.GradScaler
    _add_submodule(amp, "amp.grad_scaler", {"GradScaler": amp.GradScaler})
    autocasting = ("autocast", "custom_fwd", "custom_bwd")
    _add_submodule(amp, "amp.autocast_mode", {name: getattr(amp, name) for name in autocasting})
    _add_submodule(
        amp, "amp.common", {"amp_definitely_not_available": lambda: not module.is_available()}
    )
    allocator.add_to(module)
    vars(torch.version)["cann"] = library.cann_version()
    vars(torch.distributed)["is_hccl_available"] = torch.distributed.is_available
    block_launches(os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1")
