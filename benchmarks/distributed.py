"""Collectives on a device, as ratios of the time that torch's Gloo takes for CPU tensors.

Usage: devicehub run -d DEVICE -- torchrun --nproc-per-node 2 benchmarks/distributed.py
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

SIZES = {"1 KiB": (1 << 8, 20), "16 MiB": (1 << 22, 1)}  # elements, and calls in a round
ROUNDS = 9


def collectives(count: int, device: torch.device | str) -> dict[str, Callable[[], object]]:
    whole, other = torch.zeros(2, count, device=device)
    part = torch.zeros(count // dist.get_world_size(), device=device)
    return {
        "all_reduce": lambda: dist.all_reduce(whole),
        "broadcast": lambda: dist.broadcast(whole, 0),
        "all_gather": lambda: dist.all_gather_into_tensor(whole, part),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole),
        "all_to_all": lambda: dist.all_to_all_single(other, whole),
    }


def seconds(call: Callable[[], object], repeats: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.accelerator.synchronize()
    return time.perf_counter() - start


def main() -> None:
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    device = torch.accelerator.current_accelerator()
    assert device
    dist.init_process_group(f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}")
    rows: dict[str, list[str]] = {}
    for count, repeats in SIZES.values():
        on_cpu = collectives(count, "cpu")
        for name, call in collectives(count, device).items():
            times = [
                (seconds(call, repeats), seconds(on_cpu[name], repeats)) for _ in range(ROUNDS)
            ]
            ours, gloo = map(min, zip(*times, strict=True))
            rows.setdefault(name, []).append(f"{ours / gloo:.2f}")
    if dist.get_rank() == 0:
        table = Table(f"{device.type} / Gloo, best of {ROUNDS}", *SIZES)
        for name, ratios in rows.items():
            table.add_row(name, *ratios)
        Console().print(table)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
