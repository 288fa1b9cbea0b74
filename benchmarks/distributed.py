"""Collectives between two ranks, beside torch's Gloo on CPU tensors."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

SIZES = {"1 KiB": (1 << 8, 20), "16 MiB": (1 << 22, 1)}  # elements, and calls in a round


def _collectives(count: int, device: str) -> dict[str, Callable[[], object]]:
    whole, other = torch.zeros(2, count, device=device)
    part = torch.zeros(count // dist.get_world_size(), device=device)
    return {
        "all_reduce": lambda: dist.all_reduce(whole),
        "broadcast": lambda: dist.broadcast(whole, 0),
        "all_gather": lambda: dist.all_gather_into_tensor(whole, part),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole),
        "all_to_all": lambda: dist.all_to_all_single(other, whole),
    }


def _seconds(call: Callable[[], object], repeats: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.accelerator.synchronize()
    return time.perf_counter() - start


def measure(device: str, rank: int, folder: str, rounds: int) -> dict[str, dict[str, float]]:
    """The device's time over Gloo's, by size and collective. The ranks meet in ``folder``."""
    torch.set_num_threads(1)  # as under torchrun
    torch.accelerator.set_device_index(rank)
    backends = f"cpu:gloo,{device}:{dist.get_default_backend_for_device(device)}"
    dist.init_process_group(backends, f"file://{folder}/store", world_size=2, rank=rank)
    ratios: dict[str, dict[str, float]] = {}
    for size, (count, repeats) in SIZES.items():
        on_cpu = _collectives(count, "cpu")
        for name, call in _collectives(count, device).items():
            times = [[_seconds(c, repeats) for c in (call, on_cpu[name])] for _ in range(rounds)]
            ours, gloo = map(min, zip(*times, strict=True))
            ratios.setdefault(f"{device}, {size}", {})[name] = ours / gloo
    dist.destroy_process_group()
    return ratios
