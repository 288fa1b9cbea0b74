"""Where ``torch.distributed`` asks for NCCL by name, or refuses a device's."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from devicehub._torch import imports


def allow_bfloat16_hooks(device_type: str, module: ModuleType) -> None:
    check = module.DistributedDataParallel._check_comm_hook

    def check_others(model: Any, hook: Any) -> None:
        name = getattr(hook, "__name__", "")
        if model.device_type != device_type or not name.startswith("bf16_compress"):
            check(model, hook)

    module.DistributedDataParallel._check_comm_hook = check_others


def differentiate_gathering(device_type: str, module: ModuleType) -> None:
    torchs = module._AllGatherBase.backward

    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if grad.device.type != device_type:
            return torchs(ctx, grad)
        parts = list(grad.chunk(dist.get_world_size(ctx.group)))
        dist.reduce_scatter(own := torch.empty_like(parts[0]), parts, group=ctx.group)
        return None, own, None

    module._AllGatherBase.backward = staticmethod(backward)


class _Letters(str):
    def isalpha(self) -> bool:
        return True


def accept_name_for_meshes(name: str) -> None:
    """``init_device_mesh`` takes an underscore for the start of an index."""
    if name.isalpha():
        return
    torchs = dist.device_mesh.init_device_mesh

    @functools.wraps(torchs)
    def init_device_mesh(device_type: str, *args: Any, **kwargs: Any) -> Any:
        mesh = torchs(_Letters(name) if device_type == name else device_type, *args, **kwargs)
        vars(mesh).update({key: name for key, x in vars(mesh).items() if isinstance(x, _Letters)})
        return mesh

    imports.replace_everywhere(torchs, init_device_mesh, "init_device_mesh")
