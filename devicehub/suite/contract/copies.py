"""Transfers: of every layout and dtype, and in order with the stream's other work."""

from __future__ import annotations

import itertools

import torch

from devicehub.suite.contract.asserts import clause, keep_busy, numbers, require, require_equal

DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)
VIEWS = {
    "whole": lambda t: t[:4, :6].contiguous(),
    "rows": lambda t: t.view(-1)[7:31].view(4, 6),
    "transposed": lambda t: t[1:7, 2:6].T,
    "stepped": lambda t: t[::2, 1::2],
}


@clause
def bytes_survive_a_round_trip(device: torch.device) -> None:
    for size in (0, 1, 31, 4097, (1 << 16) + 1, (5 << 20) + 3):
        data = torch.randint(256, (size,), dtype=torch.uint8)
        there = data.to(device)
        require_equal(there, data, f"{size} bytes")
        require_equal(there[size // 3 :], data[size // 3 :], f"the end of {size} bytes")
        require_equal(there[size // 3 :].clone(), data[size // 3 :], f"a clone of {size} bytes")


@clause
def wide_values_are_not_narrowed(device: torch.device) -> None:
    for values in (
        torch.tensor([1 + 2.0**-40, 1e300], dtype=torch.float64),
        torch.tensor([2**62 + 1, -(2**53) - 1]),
    ):
        require_equal(values.to(device).clone(), values, f"{values.dtype}")
        require_equal(values.to(device) - 1, values - 1, f"arithmetic in {values.dtype}")


@clause
def dtypes_convert(device: torch.device) -> None:
    for old, new in itertools.product(DTYPES, DTYPES):
        values = numbers(37).abs().to(old)
        require_equal(values.to(device).to(new), values.to(new), f"{old} to {new} on the device")
        require_equal(values.to(device, new), values.to(new), f"{old} to {new} on upload")
        require_equal(values.to(device).to("cpu", new), values.to(new), f"{old} down to {new}")


@clause
def views_copy_to_views(device: torch.device) -> None:
    ways = (("cpu", device), (device, "cpu"), (device, device))
    for (start, end), read, write in itertools.product(ways, VIEWS, VIEWS):
        source, target = numbers(8, 12), numbers(8, 12)
        there = target.to(end, copy=True)
        VIEWS[write](there).copy_(VIEWS[read](source.to(start)))
        VIEWS[write](target).copy_(VIEWS[read](source))
        require_equal(there, target, f"{read} on {start} into {write} on {end}")


@clause
def sources_broadcast_and_conjugate(device: torch.device) -> None:
    row = torch.complex(numbers(6), numbers(6))
    for start in ("cpu", device):
        target = torch.zeros(4, 6, dtype=row.dtype, device=device).copy_(row.to(start).conj())
        require_equal(target, row.conj().expand(4, 6), f"a conjugate row from {start}")


@clause
def an_upload_outlives_its_source(device: torch.device) -> None:
    values = numbers(1 << 16)
    pageable, pinned = values.clone(), values.pin_memory()
    require(pinned.is_pinned() and not pageable.is_pinned(), "is_pinned is wrong")
    keep_busy(device)
    uploads = [source.to(device, non_blocking=True) for source in (pageable, pinned)]
    pageable.zero_()
    del pinned
    successors = [torch.zeros(1 << 16).pin_memory() for _ in range(4)]
    require_equal(uploads[0], values, "an upload whose source was then overwritten")
    require_equal(uploads[1], values, "an upload whose pinned source was then freed")
    del successors


@clause
def an_upload_waits_for_earlier_readers(device: torch.device) -> None:
    old, new = numbers(1000), numbers(1000)
    tensor = old.to(device)
    keep_busy(device)
    doubled = tensor + tensor
    tensor.copy_(new)
    require_equal(doubled, old + old, "a result whose input was later uploaded to")


@clause
def a_download_waits_for_earlier_work(device: torch.device) -> None:
    values = numbers(1000)
    tensor = values.to(device)
    keep_busy(device)
    require_equal((tensor + tensor).cpu(), values + values, "a download")
    keep_busy(device)
    require((tensor + tensor)[7].item() == 2 * values[7].item(), "item() did not wait")


@clause
def a_queued_download_is_complete_after_its_event(device: torch.device) -> None:
    values = numbers(1 << 16)
    tensor = values.to(device)
    keep_busy(device)
    landed = (tensor + tensor).to("cpu", non_blocking=True)
    torch.get_device_module(device).current_stream().record_event().synchronize()
    require_equal(landed, values + values, "a non-blocking download")


@clause
def an_error_blames_its_own_call(device: torch.device) -> None:
    values = numbers(3, 4)
    tensor = values.to(device)
    try:
        tensor @ tensor
    except RuntimeError as error:
        require(any(c.isalpha() for c in str(error)), f"the error says only {error}")
    else:
        require(False, "mismatched matrices were multiplied")
    require_equal(tensor + tensor, values + values, "the call after an error")
