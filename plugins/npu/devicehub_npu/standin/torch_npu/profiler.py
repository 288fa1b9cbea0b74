"""torch_npu's profiler, on torch.profiler. It times operators, and reads no hardware counters."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable
from typing import Any

import torch
from devicehub_npu import names
from torch.profiler import ProfilerAction, schedule, supported_activities

__all__ = [
    "AiCMetrics",
    "ExportType",
    "HostSystem",
    "ProfilerAction",
    "ProfilerActivity",
    "ProfilerLevel",
    "profile",
    "schedule",
    "supported_activities",
    "tensorboard_trace_handler",
]
__getattr__ = names.getattr_for(__name__)


class ProfilerActivity:
    CPU = torch.profiler.ProfilerActivity.CPU
    NPU = torch.profiler.ProfilerActivity.PrivateUse1


ProfilerLevel = enum.Enum("ProfilerLevel", "Level0 Level1 Level2 Level_none")
ExportType = enum.Enum("ExportType", "Db Text")
HostSystem = enum.Enum("HostSystem", "CPU MEM DISK NETWORK OSRT NUMA")
AiCMetrics = enum.Enum(
    "AiCMetrics",
    "AiCoreNone PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB"
    " ResourceConflictRatio L2Cache MemoryAccess",
)


class _ExperimentalConfig:
    """Accepted without effect: its options choose what CANN's own profiler collects."""

    def __init__(self, *options: Any, **named_options: Any) -> None:
        pass


class profile(torch.profiler.profile):
    def __init__(self, *, experimental_config: Any = None, **options: Any) -> None:
        super().__init__(**options)


def tensorboard_trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[..., None]:
    """Writes a Chrome trace for each cycle, by default where torch_npu puts its data."""
    work = os.environ.get("ASCEND_WORK_PATH")
    default = os.path.join(work, "profiling_data") if work else os.getcwd()
    return torch.profiler.tensorboard_trace_handler(dir_name or default, worker_name)
