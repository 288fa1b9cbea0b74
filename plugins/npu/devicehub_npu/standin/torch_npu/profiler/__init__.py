"""torch_npu's profiler, on torch.profiler. It times operators, and reads no hardware counters."""

from __future__ import annotations

import enum
from typing import Any

import torch
from devicehub_npu import names
from torch.profiler import ProfilerAction, schedule, supported_activities

from . import dynamic_profile
from .profiler import profile, tensorboard_trace_handler

__all__ = [
    "AiCMetrics",
    "ExportType",
    "HostSystem",
    "ProfilerAction",
    "ProfilerActivity",
    "ProfilerLevel",
    "dynamic_profile",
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
