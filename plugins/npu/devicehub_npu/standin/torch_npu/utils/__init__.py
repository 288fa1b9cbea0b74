"""torch_npu's utilities: saving in the background, counting, affinity and joined tensors."""

from __future__ import annotations

import contextlib
import io
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch
from devicehub_npu import names
from devicehub_npu.device_module.driver import get_cann_version

__all__ = [
    "FlopsCounter",
    "get_cann_version",
    "get_part_combined_tensor",
    "is_combined_tensor_valid",
    "npu_combine_tensors",
    "reset_thread_affinity",
    "save_async",
    "set_thread_affinity",
]
__getattr__ = names.getattr_for(__name__)
_FIRST_CORES = os.sched_getaffinity(0)
_writers: list[threading.Thread] = []


def save_async(obj: object, f: Any, *args: Any, model: Any = None, **kwargs: Any) -> None:
    """``torch.save``, with the writing left to a thread. The data is taken at once, so there is no
    need to hold back the ``model``'s next step.
    """
    data = io.BytesIO()
    torch.save(obj, data, *args, **kwargs)
    while _writers:
        _writers.pop().join()
    # Opened here, so that a bad path is the caller's error.
    file: Any = open(f, "wb") if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f)  # noqa: SIM115

    def write() -> None:
        with file as opened:
            opened.write(data.getbuffer())

    _writers.append(threading.Thread(target=write, daemon=False))
    _writers[-1].start()


class FlopsCounter:
    def __init__(self) -> None:
        from torch.utils.flop_counter import FlopCounterMode

        self._mode, self._running = FlopCounterMode(display=False), contextlib.ExitStack()
        self._left_out, self._paused_at = 0, -1

    def start(self) -> None:
        self.stop()
        self._running.enter_context(self._mode)

    def stop(self) -> None:
        self._running.close()
        self._mode.flop_counts.clear()
        self._left_out, self._paused_at = 0, -1

    def pause(self) -> None:
        self.resume()
        self._paused_at = self._mode.get_total_flops()

    def resume(self) -> None:
        recorded, total = self.get_flops()
        self._left_out, self._paused_at = total - recorded, -1

    def get_flops(self) -> list[int]:
        """The count without the pauses, and with them."""
        total = self._mode.get_total_flops()
        return [(total if self._paused_at < 0 else self._paused_at) - self._left_out, total]


def set_thread_affinity(core_range: list[Any]) -> None:
    """Binds this thread to the cores ``[first, last]``, or to a list of such ranges."""
    ranges = core_range if isinstance(core_range[0], list) else [core_range]
    if not all(0 <= first <= last for first, last in ranges):
        raise ValueError(f"{core_range} is not a range of cores.")
    os.sched_setaffinity(0, {core for first, last in ranges for core in range(first, last + 1)})


def reset_thread_affinity() -> None:
    os.sched_setaffinity(0, _FIRST_CORES)


@torch.no_grad()
def npu_combine_tensors(
    list_of_tensor: Sequence[torch.Tensor], require_copy_value: bool = True
) -> torch.Tensor | None:
    """Moves the tensors into one flat tensor, and returns that."""
    if len({(tensor.dtype, tensor.device) for tensor in list_of_tensor}) > 1:
        raise RuntimeError("Tensors to combine must have the same dtype and device.")
    sizes = [tensor.numel() for tensor in list_of_tensor]
    if not any(sizes):
        return None
    combined = list_of_tensor[0].new_zeros(sum(sizes))
    for tensor, part in zip(list_of_tensor, combined.split(sizes), strict=True):
        place = part.view(tensor.shape)
        tensor.data = place.copy_(tensor) if require_copy_value else place
    return combined


def get_part_combined_tensor(
    combined_tensor: torch.Tensor | None, index: int, size: int
) -> torch.Tensor | None:
    return None if combined_tensor is None or size == 0 else combined_tensor.narrow(0, index, size)


def is_combined_tensor_valid(
    combined_tensor: torch.Tensor | None, list_of_tensor: Sequence[torch.Tensor | None]
) -> bool:
    """Whether the tensors still lie in it."""
    return all(
        tensor is not None
        and combined_tensor is not None
        and tensor.is_contiguous()
        and 0 <= tensor.data_ptr() - combined_tensor.data_ptr() < combined_tensor.nbytes
        for tensor in list_of_tensor
    )
