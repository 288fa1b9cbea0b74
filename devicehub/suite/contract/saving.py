"""``torch.save``, ``torch.load`` and ``copy.deepcopy``."""

from __future__ import annotations

import copy
import io
from typing import Any

import torch

from devicehub.suite.contract.asserts import clause, numbers, require, require_equal
from devicehub.suite.contract.formats import packed_tensors


def _reloaded(saved: Any, **options: Any) -> Any:
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


@clause
def tensors_come_back_where_they_were(device: torch.device) -> None:
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64):
        values = numbers(5, 7, dtype=dtype)
        tensor = values.to(device)
        loaded = _reloaded(tensor)
        require(loaded.device == tensor.device, f"it was loaded on {loaded.device}")
        require_equal(loaded, values, f"a loaded {dtype} tensor")


@clause
def map_location_moves_them(device: torch.device) -> None:
    values = numbers(5, 7)
    for start, end in ((device, torch.device("cpu")), (torch.device("cpu"), device)):
        loaded = _reloaded(values.to(start), map_location=end)
        require(loaded.device.type == end.type, f"it was loaded on {loaded.device}, not {end}")
        require_equal(loaded, values, f"a tensor mapped to {end}")


@clause
def views_stay_views(device: torch.device) -> None:
    values = numbers(6, 8)
    tensor = values.to(device)
    for duplicate in (_reloaded, copy.deepcopy):
        base, view = duplicate([tensor, tensor[2:, ::2].T])
        base += 1
        require_equal(view, values[2:, ::2].T + 1, f"a view after {duplicate.__name__}")
        require_equal(tensor, values, f"the original after {duplicate.__name__}")


@clause
def modules_come_back(device: torch.device) -> None:
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    moved = copy.deepcopy(model).to(device)
    for name, loaded in _reloaded(moved.state_dict()).items():
        require_equal(loaded, model.state_dict()[name], name)


@clause
def files_hold_the_base_format(device: torch.device) -> None:
    for what, values, packed in packed_tensors(device):
        require_equal(_reloaded(packed, map_location="cpu"), values, f"{what}, loaded on the CPU")
        require_equal(copy.deepcopy(packed), values, f"a deep copy of {what}")
