"""torch_npu's ``ProcessGroupHCCL`` and its options, on the core's process group."""

from __future__ import annotations

import warnings
from datetime import timedelta
from typing import Any

import torch

_Group: Any = torch.get_device_module("npu").ProcessGroup
_UINT32 = range(2**32)

#: The numbers that each key of ``hccl_config`` takes. ``csrc/collectives/`` hands them on.
NUMBERS = {
    "hccl_buffer_size": _UINT32,
    "hccl_exec_timeout": range(-(2**31), 2**31),
    "hccl_job_id": range(2**64),
    "hccl_op_expansion_mode": _UINT32,
    "hccl_sdma_qos": _UINT32,
    "hccl_world_rank_id": _UINT32,
    "qos_service_level": _UINT32,
    "qos_traffic_class": _UINT32,
}
#: The bytes that HCCL keeps of each text.
TEXTS = {
    "group_name": 127,
    "hccl_algo": 1599,
    "hccl_buffer_name": 127,
    "hccl_retry_enable": 49,
    "hccl_retry_params": 127,
}


def _check(key: str, value: object) -> None:
    if key in NUMBERS:
        if type(value) is not int or value not in NUMBERS[key]:
            raise TypeError(f"{key} must be an int in {NUMBERS[key]}, but is {value!r}.")
    elif key not in TEXTS:
        warnings.warn(f"hccl_config has no key {key!r}, so it is ignored.", stacklevel=1)
    elif not isinstance(value, str):
        raise TypeError(f"{key} must be a string, but is {value!r}.")
    elif len(value.encode()) > TEXTS[key]:
        warnings.warn(f"HCCL keeps only the first {TEXTS[key]} bytes of {key}.", stacklevel=1)


def _get_config(options: Any) -> dict[str, int | str]:
    return {key: int(text) if key in NUMBERS else text for key, text in options.settings.items()}


def _set_config(options: Any, config: dict[str, int | str]) -> None:
    for key, value in config.items():
        _check(key, value)
    options.settings = {key: str(value) for key, value in config.items()}


def _get_hccl_comm_name(group: Any, rank: int, init_comm: bool = True) -> str:
    if rank < 0:
        raise ValueError(f"Invalid rank {rank}.")
    return group.communicator_name(init_comm)


# Programs use these on what torch.distributed gives them, so activation imports this module.
_Group.get_hccl_comm_name = _get_hccl_comm_name
_Group.Options.hccl_config = property(_get_config, _set_config)


class _GroupType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _Group) and instance.name() == "hccl"


class ProcessGroupHCCL(metaclass=_GroupType):
    class Options(_Group.Options):
        # Kept, but not used: HCCL names the communicator, and its stream has the usual priority.
        group_id = ""
        is_high_priority_stream = False

        def __init__(self) -> None:
            super().__init__("hccl", torch.distributed.default_pg_timeout)

    def __new__(
        cls, store: Any, rank: int, size: int, timeout: Options | timedelta | None = None
    ) -> Any:
        options = timeout
        if timeout is None or isinstance(timeout, timedelta):
            options = _Group.Options("hccl", timeout or torch.distributed.default_pg_timeout)
        return _Group.create(store, rank, size, options)
