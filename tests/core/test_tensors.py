"""Factories, views, resizing and storages."""

import copy
import pickle

import pytest
import torch
from on_device import saved
from torch.testing import assert_close

import devicehub


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int32])
@pytest.mark.parametrize("shape", [(), (0,), (18,), (5, 256), (4, 3, 7, 7)])
def test_zeros(device, shape, dtype):
    expected = torch.zeros(shape, dtype=dtype)
    assert_close(torch.zeros(shape, dtype=dtype, device=device).cpu(), expected)
    out = torch.ones(shape, dtype=dtype).to(device)
    assert torch.zeros(shape, out=out) is out
    assert_close(out.cpu(), expected)


@pytest.mark.filterwarnings("ignore:torch.range is deprecated")
@pytest.mark.parametrize("function", [torch.range, torch.arange])
@pytest.mark.parametrize(
    ("limits", "dtype"),
    [((-10, 10, 0.5), torch.float32), ((1, 100, 3), torch.int32), ((100, 0, -2), torch.int64)],
)
def test_ranges(device, function, limits, dtype):
    expected = function(*limits, dtype=dtype)
    assert_close(function(*limits, dtype=dtype, device=device).cpu(), expected)
    out = torch.empty(0, dtype=dtype, device=device)
    assert_close(function(*limits, out=out).cpu(), expected)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32])
@pytest.mark.parametrize("out_shape", [(0,), (3, 4), (3, 5), (4, 3), (3, 4, 1), (2,)])
def test_cumsum_resizes_its_out(device, out_shape, dtype):
    x = torch.arange(12).reshape(3, 4).to(dtype)
    out = torch.ones(out_shape, dtype=dtype).to(device)
    assert torch.cumsum(x.to(device), 0, out=out) is out
    assert_close(out.cpu(), x.cumsum(0, dtype=dtype))


def test_resizing_an_out_with_elements_warns_as_on_the_cpu(device):
    x = torch.ones(3, device=device)
    with pytest.warns(UserWarning, match="was resized"):
        torch.add(x, x, out=torch.empty(5, device=device))


def test_views_are_aliases(device):
    def change(base):
        base[1].fill_(-1)
        base.t()[2, 1:].mul_(10)
        base.view(-1).unfold(0, 2, 5).add_(0.5)
        base.diagonal().zero_()
        return base

    x = torch.arange(12.0).reshape(3, 4)
    assert_close(change(x.to(device)).cpu(), change(x))


def test_a_lazy_clone_is_a_copy_of_the_whole_storage(device):
    x = torch.arange(6.0).to(device)
    clone = torch._lazy_clone(x[1::2])
    x.zero_()
    assert (clone.tolist(), clone.stride(), clone.storage_offset()) == ([1, 3, 5], (2,), 1)


def test_resize_keeps_the_data_and_its_views(device):
    x = torch.arange(4.0).to(device)
    view = x[1:]
    x.resize_(100_000)
    x[3] = 9
    assert view.tolist() == [1, 2, 9]


def test_set_shares_or_drops_the_storage(device):
    source, x = torch.arange(6.0).to(device), torch.empty(0, device=device)
    x.set_(source.untyped_storage(), 1, (2,), (3,))
    assert x.tolist() == [1, 4]
    assert x.set_(source).is_set_to(source)
    assert x.set_().untyped_storage().nbytes() == 0
    with pytest.raises(RuntimeError, match="different device"):
        x.set_(torch.ones(2).untyped_storage())


def test_a_tensor_whose_storage_was_freed_raises(device):
    x = torch.ones(100, device=device)
    for _ in range(3):
        x + x
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="resized to 0"):
        x + x
    with pytest.raises(RuntimeError, match="resized to 0"):
        x.cpu()


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        ("float", torch.float32),
        ("double", torch.float64),
        ("half", torch.float16),
        ("long", torch.int64),
        ("short", torch.int16),
        ("char", torch.int8),
    ],
)
def test_typed_storage_casts(device, cast, dtype):
    values = [-1, 0, 1, 2, 3, 4]
    storage = torch.tensor(values, dtype=torch.int32, device=device).storage()
    result = getattr(storage, cast)()
    assert torch.is_storage(result)
    assert (result.dtype, result.device.type, result.size()) == (dtype, device.type, 6)
    assert result.tolist() == result.int().tolist() == values


def saved_and_loaded(value, **options):
    return torch.load(saved(value), **options)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_duplicates_keep_values_and_card(device, duplicate):
    x = torch.arange(12.0).reshape(3, 4)
    result = duplicate(x.to(f"{device}:1").t()[1:])
    assert result.device == torch.device(device.type, 1)
    assert_close(result.cpu(), x.t()[1:])


def test_the_devices_own_tensor_methods(device):
    x = getattr(torch.ones(2), device.type)()
    assert getattr(x, f"is_{device.type}")
    assert repr(x.long()) == f"tensor([1, 1], device='{device}:0')"
    assert getattr(torch.nn.Linear(1, 1), device.type)(1).weight.device.index == 1


def test_set_default(device):
    try:
        devicehub.use(device.type, set_default=True)
        assert torch.ones(1).device.type == device.type
    finally:
        torch.set_default_device(None)


def test_moving_a_module_keeps_its_parameters_and_their_ties(device):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    for place in (device, "cpu"):
        model.to(place)
        assert model[0].weight is model[1].weight is weight
        model(torch.ones(2, device=place)).sum().backward()
        assert weight.device.type == weight.grad.device.type == torch.device(place).type
