"""Device memory: blocks stay apart, are counted, and come back."""

from __future__ import annotations

import gc
import itertools

import torch

from devicehub.suite.contract.asserts import clause, numbers, require, require_equal, require_error


@clause
def live_blocks_do_not_overlap(device: torch.device) -> None:
    sizes = (1, 3, 511, 512, 513, 4096, 100_001, 1 << 20, (1 << 21) + 1, 11 << 20)
    live = {}
    for mark, size in enumerate(itertools.chain(sizes, sizes[::-1], sizes)):
        live[mark] = torch.full((size,), mark, dtype=torch.uint8).to(device)
        if mark % 3 == 2:
            del live[mark - 1]
    for mark, block in live.items():
        require((block.cpu() == mark).all(), f"a block of {len(block)} bytes was overwritten")


@clause
def statistics_follow_tensors(device: torch.device) -> None:
    module = torch.get_device_module(device)
    gc.collect()
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    block = torch.empty(1 << 20, device=device)
    during = module.memory_allocated()
    require(during >= before + block.nbytes, "memory_allocated missed a tensor")
    require(module.memory_reserved() >= during, "less is reserved than allocated")
    del block
    require(module.memory_allocated() == before, "memory_allocated missed a release")
    require(module.max_memory_allocated() >= during, "the peak was forgotten")


@clause
def freed_memory_is_reused_and_returned(device: torch.device) -> None:
    module = torch.get_device_module(device)
    module.empty_cache()
    before = module.memory_reserved()
    torch.empty(32 << 20, dtype=torch.uint8, device=device)
    cached = module.memory_reserved()
    for _ in range(8):
        torch.empty(32 << 20, dtype=torch.uint8, device=device)
    require(module.memory_reserved() == cached, "a freed block was not reused")
    module.empty_cache()
    require(module.memory_reserved() <= before, "empty_cache kept a freed block")


@clause
def running_out_is_survivable(device: torch.device) -> None:
    values = numbers(100)
    kept = values.to(device)
    with require_error(torch.OutOfMemoryError, "allocating a pebibyte"):
        torch.empty(1 << 50, dtype=torch.uint8, device=device)
    require_equal(kept + 1, values + 1, "a tensor after running out of memory")


@clause
def resizing_keeps_values(device: torch.device) -> None:
    values = numbers(1000)
    tensor = values.to(device)
    view = tensor[10:20]
    tensor.resize_(100_000)
    require_equal(tensor[:1000], values, "a grown tensor")
    require_equal(view, values[10:20], "a view of a grown tensor")


@clause
def free_memory_is_within_the_total(device: torch.device) -> None:
    free, total = torch.get_device_module(device).mem_get_info()
    require(0 <= free <= total and total > 0, f"{free} of {total} bytes are free")
