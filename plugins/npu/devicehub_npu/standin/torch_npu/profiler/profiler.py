"""Taking profiles, and writing their traces."""

import os
from collections.abc import Callable
from typing import Any

import torch
from devicehub_npu import names

__all__ = ["analyse", "profile", "tensorboard_trace_handler"]
__getattr__ = names.getattr_for(__name__)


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


def analyse(profiler_path: str, max_process_number: int = 1, export_type: Any = None) -> None:
    """torch_npu turns CANN's raw records into traces here. The stand-in has written traces."""
    if not os.path.isdir(profiler_path):
        raise NotADirectoryError(f"There is no folder of profiles at {profiler_path}.")
