"""Cards, streams, events, the allocator and the generator."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

MIB = 2**20


@pytest.fixture
def module(device):
    gc.collect()
    torch.accelerator.empty_cache()
    return torch.get_device_module(device)


def test_it_is_the_accelerator(device, module):
    assert torch.accelerator.current_accelerator() == device
    assert module is getattr(torch, device.type) is torch.get_device_module()
    assert module.is_available() and module.device_count() == 2
    free, total = module.mem_get_info()
    assert 0 < free <= total == module.get_device_properties(0).total_memory


def test_the_current_card_is_per_thread_and_restored(device, module):
    with module.device(1):
        assert torch.ones(1, device=device).device.index == 1
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: torch.ones(1, device=device).device.index).result() == 0
    assert module.current_device() == 0


def test_a_backward_runs_on_the_calling_thread_unless_asked(device):
    x, threads = torch.ones(1, device=f"{device}:1", requires_grad=True), []
    x.register_hook(lambda gradient: threads.append(threading.get_ident()))
    (x * 2).backward()
    with torch.autograd.set_multithreading_enabled(True):
        (x * 2).backward()
    assert threads[0] == threading.get_ident() != threads[1]
    assert x.grad.tolist() == [4]


def test_operators_follow_their_arguments_to_another_card(device):
    x = torch.ones(3, device=f"{device}:1", requires_grad=True)
    (x.to(f"{device}:0") * 2).to(f"{device}:1").exp().sum().backward()
    assert x.grad.device.index == 1
    assert_close(x.grad.cpu(), 2 * torch.full((3,), 2.0).exp())


@pytest.mark.parametrize("card", [2, 100])
def test_a_bad_card_is_named(device, module, card):
    for use in (
        lambda: torch.ones(1, device=f"{device}:{card}"),
        lambda: torch.ones(1).to(f"{device}:{card}"),
        lambda: module.set_device(card),
        lambda: module.get_device_name(card),
        lambda: module.Stream(card),
        lambda: torch.Generator(f"{device}:{card}"),
    ):
        with pytest.raises(RuntimeError, match=rf"no {device}:{card}.* 2 card.*device_count"):
            use()
    assert module.current_device() == 0


@pytest.mark.parametrize("other", ["cpu", "{}:1"])
@pytest.mark.parametrize("function", [torch.add, torch.dot, lambda a, b: torch.cat([a, b])])
def test_mixed_devices_are_named(device, function, other):
    here, there = torch.ones(2, device=device), torch.ones(2, device=other.format(device))
    for _ in range(3):
        function(here, here)
    with pytest.raises(RuntimeError, match=rf"{device}:0 and {there.device}.*\.to\("):
        function(here, there)


def test_cpu_scalars_and_indices_may_stay_there(device):
    x = torch.arange(4.0).to(device)
    assert (x * torch.tensor(2.0))[torch.tensor([3, 1])].tolist() == [6, 2]
    assert (torch.tensor(2.0) - x).tolist() == [2, 1, 0, -1]


def test_streams_are_ordered_by_events(device, module):
    side = module.Stream()
    x = torch.ones(1000, device=device)
    side.wait_stream(module.current_stream())
    with module.stream(side):
        assert module.current_stream() == side != module.default_stream()
        y = x * 3
        done = side.record_event()
    assert module.current_stream() == module.default_stream()
    module.current_stream().wait_event(done)
    assert (y + x).cpu().unique().tolist() == [4]
    assert done.query() and side.query()
    assert isinstance(module.Event(enable_timing=True), module.Event)


def test_a_stream_can_wait_for_another_cards_event(device, module):
    y = torch.ones(10, device=f"{device}:1") * 2
    done = module.current_stream(1).record_event()
    module.current_stream(0).wait_event(done)
    module.synchronize(0)
    assert done.query() and y.sum().item() == 20


def test_statistics_follow_tensors(device, module):
    allocated, reserved = module.memory_allocated(), module.memory_reserved()
    module.reset_peak_memory_stats()
    x = torch.empty(8 * MIB, dtype=torch.uint8, device=device).zero_()
    y = x + x
    assert 16 * MIB <= module.memory_allocated() - allocated < 17 * MIB
    del x, y
    assert module.memory_allocated() == allocated
    assert module.max_memory_allocated() >= allocated + 16 * MIB
    module.empty_cache()
    assert module.memory_reserved() == reserved


def test_freed_memory_is_reused(device, module):
    torch.empty(3 * MIB, device=device)
    segments = module.memory_stats()["num_device_alloc"]
    for size in range(1, 3 * MIB, MIB // 3):
        torch.empty(size + MIB // 2, dtype=torch.int16, device=device)
        torch.empty(3 * MIB, device=device)
    assert module.memory_stats()["num_device_alloc"] <= segments + 1


def test_growing_shapes_leave_no_trail_of_unused_segments(device, module):
    module.empty_cache()
    before = module.memory_reserved()
    for size in range(12, 100, 2):
        torch.empty(size * MIB, dtype=torch.uint8, device=device)
    assert module.memory_reserved() - before <= 200 * MIB


@pytest.mark.parametrize(
    "draw",
    [
        lambda device: torch.rand(100, device=device),
        lambda device: torch.randn(100, device=device),
        lambda device: torch.nn.functional.dropout(torch.ones(100, device=device)),
    ],
)
def test_random_numbers_follow_the_devices_generator_alone(device, module, draw):
    torch.manual_seed(1)
    cpu_state = torch.get_rng_state()
    first, state, second = draw(device).cpu(), module.get_rng_state(), draw(device).cpu()
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), cpu_state)
    module.set_rng_state(state)
    assert torch.equal(draw(device).cpu(), second)
    module.manual_seed(1)
    assert torch.equal(draw(device).cpu(), first)


def test_own_generators(device):
    generators = [torch.Generator(device).manual_seed(seed) for seed in (5, 5, 6)]
    a, b, c = (torch.rand(9, device=device, generator=g).tolist() for g in generators)
    assert a == b != c
    with pytest.raises(RuntimeError, match=rf"torch.Generator\(device='{device}'\)"):
        torch.rand(1, device=device, generator=torch.Generator())
    with pytest.raises(RuntimeError, match="another device"):
        generators[0].set_state(torch.get_rng_state())
