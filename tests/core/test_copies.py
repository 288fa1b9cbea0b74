import itertools

import pytest
import torch
from torch.testing import assert_close

import devicehub

pytestmark = pytest.mark.devices("cpu_ref", "npu", "opaque")

VIEWS = {
    "whole": lambda x: x.view(-1)[:24].view(4, 6),
    "offset": lambda x: x.view(-1)[7:31].view(4, 6),
    "transposed": lambda x: x.view(-1)[:24].view(6, 4).t(),
    "gaps": lambda x: x[::2, 1::2],
}
PLACES = {"up": (0, None), "down": (None, 0), "on_card": (1, 1), "between_cards": (1, 0)}


def place(tensor, device, card):
    return tensor.clone() if card is None else tensor.to(torch.device(device.type, card))


@pytest.fixture
def device(device):
    return devicehub.use(fallback="allow" if device.type == "opaque" else "error")


@pytest.mark.parametrize("cards", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool])
def test_any_strides_and_dtypes_and_nothing_outside_them(device, cards, dtype):
    source = torch.arange(96.0).reshape(8, 12) % 7
    sources = [
        *VIEWS.values(),
        lambda x: x[1, :6],
        lambda x: x[2, 3],
        lambda x: x[:4, :1].expand(4, 6),
    ]
    for write, read in itertools.product(VIEWS.values(), sources):
        expected = torch.full((8, 12), 100).to(dtype)
        target = place(expected, device, cards[0])
        write(target).copy_(read(place(source, device, cards[1])))
        write(expected).copy_(read(source))
        assert_close(target.cpu(), expected)


@pytest.mark.parametrize("cards", PLACES.values(), ids=PLACES)
def test_conjugate_and_negative_views(device, cards):
    devicehub.use(fallback="allow")
    source = torch.randn(4, dtype=torch.complex64)
    views = [lambda x: x, torch.conj, torch._neg_view, lambda x: torch._neg_view(x.conj())]
    for write, read in itertools.product(views, views):
        expected = torch.zeros_like(source)
        target = place(expected, device, cards[0])
        write(target).copy_(read(place(source, device, cards[1])))
        write(expected).copy_(read(source))
        assert_close(target.cpu(), expected)


def test_views_of_one_storage_whose_elements_interleave(device):
    x = torch.arange(12.0).reshape(3, 4)
    on_device = x.to(device)
    for each in (x, on_device):
        each[:, :1].copy_(each[:, 2:3])
    assert_close(on_device.cpu(), x)


def test_more_than_eight_dimensions(device):
    x = torch.randn([2] * 11)
    assert_close(x.to(device).transpose(0, 10).contiguous().cpu(), x.transpose(0, 10))
    assert_close((x.to(device) + x[0].to(device)).cpu(), x + x[0])


def test_invalid_copies_raise(device):
    x = torch.zeros(6, device=device)
    with pytest.raises(RuntimeError, match="must match"):
        x.copy_(torch.zeros(4))
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].copy_(x[:-1])
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:1].expand(3).copy_(torch.zeros(3))
    with pytest.raises(NotImplementedError, match="meta"):
        x.copy_(torch.zeros(6, device="meta"))


def test_a_non_blocking_upload_outlives_its_source(device):
    uploads = []
    for value in range(20):
        source = torch.full((1000,), float(value)).pin_memory()
        assert source.is_pinned()
        uploads.append(source.to(device, non_blocking=True))
        del source
    assert [upload.cpu().unique().item() for upload in uploads] == list(range(20))


def test_a_non_blocking_upload_from_pageable_memory_reads_it_at_once(device):
    source = torch.ones(1000)
    assert not source.is_pinned()
    upload = source.to(device, non_blocking=True)
    source.zero_()
    assert upload.cpu().sum() == 1000


def test_a_non_blocking_download_is_complete_after_synchronising(device):
    download = torch.arange(1000.0).to(device).to("cpu", non_blocking=True)
    torch.accelerator.synchronize()
    assert_close(download, torch.arange(1000.0))


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.devices("cpu_ref", "npu")
def test_a_data_loader_pins_batches_from_two_workers(device, start_method):
    torch.ones(1, device=device)
    data = torch.arange(50.0).view(10, 5)
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(data),
        batch_size=2,
        num_workers=2,
        pin_memory=True,
        multiprocessing_context=start_method,
    )
    batches = [batch for (batch,) in loader]
    assert all(batch.is_pinned() for batch in batches)
    assert_close(torch.cat([batch.to(device, non_blocking=True) for batch in batches]).cpu(), data)
