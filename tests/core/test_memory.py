"""Snapshots, pools, settings and the statistics of pinned memory."""

import gc
import pickle
import threading

import pytest
import torch
from processes import run_on
from torch.cuda import _memory_viz

MIB = 1 << 20


@pytest.fixture
def module(device):
    module = torch.get_device_module(device)
    gc.collect()
    module.empty_cache()
    yield module
    module.memory._record_memory_history(None)
    module.memory._set_allocator_settings("large_segment_size_mb:20")
    module.caching_allocator_enable(True)


def empty(size, device):
    return torch.empty(size, dtype=torch.uint8, device=device)


def block_of(segments, tensor):
    blocks = (block for segment in segments for block in segment["blocks"])
    return next((block for block in blocks if block["address"] == tensor.data_ptr()), None)


def test_a_snapshot_agrees_with_the_statistics(device, module):
    tensors = [torch.ones(size, device=device) + 1 for size in (1, 999, MIB, 3 * MIB) * 2]
    del tensors[::3]
    segments = [each for each in module.memory_snapshot() if each["device"] == 0]
    stats = module.memory_stats()
    assert len(segments) == stats["segment.all.current"]
    for ours, theirs in [("total", "reserved"), ("allocated",) * 2, ("requested",) * 2]:
        assert (
            sum(each[f"{ours}_size"] for each in segments) == stats[f"{theirs}_bytes.all.current"]
        )
    assert all(block_of(segments, x)["requested_size"] == x.nbytes for x in tensors)


def test_torchs_viewer_reads_a_dump(device, module, tmp_path):
    def make_the_tensor():
        return empty(30 * MIB, f"{device}:1")

    module.memory._record_memory_history(stacks="python")
    make_the_tensor()
    module.empty_cache()
    kept = make_the_tensor()
    with pytest.raises(torch.OutOfMemoryError):
        empty(1 << 50, kept.device)
    module.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())

    trace = snapshot["device_traces"][1]
    actions = "segment_alloc alloc free_requested free_completed segment_free segment_alloc alloc"
    assert [entry["action"] for entry in trace] == [*actions.split(), "oom", "snapshot"]
    assert (trace[6]["addr"], trace[6]["size"]) == (kept.data_ptr(), 30 * MIB)
    for made in (trace[1], block_of(snapshot["segments"], kept)):
        assert [frame["name"] for frame in made["frames"][:2]] == ["empty", "make_the_tensor"]
    assert "30.0MiB" in _memory_viz.trace(snapshot)
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert "make_the_tensor" in _memory_viz.memory(snapshot, format_flamegraph=str)
    assert "MemoryViz" in _memory_viz.trace_plot(snapshot)


def test_what_is_recorded_can_be_limited(device, module):
    def record(*args, **options):
        module.memory._record_memory_history(None)
        module.memory._record_memory_history(*args, **options)
        x = empty(8, device)
        empty(8, device), empty(8, device)
        snapshot = module.memory._snapshot()
        trace = snapshot["device_traces"][0]
        with_frames = {entry["action"] for entry in trace if entry["frames"]} - {"segment_alloc"}
        return len(trace), with_frames, bool(block_of(snapshot["segments"], x)["frames"])

    kept = empty(8, device)
    assert record(None) == (0, set(), False)
    assert record("state", stacks="python") == (0, set(), True)
    assert record(context=None) == (8, set(), False)
    assert record(context="alloc", stacks="python") == (8, {"alloc"}, True)
    assert record(stacks="python", max_entries=2) == (2, {"free_completed"}, True)
    assert record(context="state", stacks="python", skip_actions=["alloc"]) == (5, set(), True)
    assert record(True) == (1, set(), True)
    with pytest.raises(ValueError, match="no action 'allocate'"):
        record(skip_actions=["allocate"])
    del kept


@pytest.mark.devices("npu")
def test_a_block_that_awaits_a_stream_is_shown_so(device, module):
    x = empty(5 * MIB, device)
    x.record_stream(module.Stream())
    address = x.data_ptr()
    del x
    (segment,) = (each for each in module.memory_snapshot() if each["address"] == address)
    assert segment["blocks"][0]["state"] == "active_pending_free"
    assert (segment["allocated_size"], segment["active_size"] >= 5 * MIB) == (0, True)


def test_a_pool_keeps_its_memory_apart_until_it_is_deleted(device, module):
    before, pool, inner = module.memory_reserved(), module.MemPool(), module.MemPool()
    elsewhere = []
    with module.use_mem_pool(pool):
        x = torch.ones(MIB, device=device) + 1
        with module.use_mem_pool(inner):
            elsewhere.append(empty(8, device))
        thread = threading.Thread(target=lambda: elsewhere.append(empty(8, device)))
        thread.start(), thread.join()
        elsewhere.append(empty(8, f"{device}:1"))
        assert pool.use_count() == 2
    assert block_of(pool.snapshot(), x) and pool.use_count() == 1
    assert not any(block_of(pool.snapshot(), other) for other in elsewhere)
    del x, inner
    elsewhere.clear()
    module.empty_cache()
    assert module.memory_reserved() == before + 20 * MIB
    assert not block_of(pool.snapshot(), empty(4 * MIB, device))
    module.empty_cache()
    del pool
    assert module.memory_reserved() == before


def test_a_tensor_outlives_its_pool(device, module):
    before = module.memory_reserved()
    with module.use_mem_pool(module.MemPool(no_split=True)):
        x, y = (torch.ones(3).to(device) for _ in range(2))
    assert module.memory_reserved() == before + 4 * MIB
    assert (x + y).tolist() == [2] * 3
    del x, y
    module.empty_cache()
    assert module.memory_reserved() == before


@pytest.mark.parametrize("lends", [False, True])
def test_a_pool_can_serve_when_the_card_is_full(device, module, lends):
    pool = module.MemPool(use_on_oom=lends)
    with module.use_mem_pool(pool):
        empty(40 * MIB, device)
    module.set_per_process_memory_fraction(module.memory_reserved() / module.mem_get_info()[1])
    try:
        x = empty(30 * MIB, device)
        served = block_of(pool.snapshot(), x)["state"] == "active_allocated"
    except torch.OutOfMemoryError:
        served = False
    finally:
        module.set_per_process_memory_fraction(1.0)
    assert served == lends


@pytest.mark.devices("npu")
def test_a_graph_can_have_a_pool(device, module):
    pool, graph, x = module.MemPool(), module.NPUGraph(), torch.ones(3, device=device)
    with module.graph(graph, pool=pool.id):
        y = x * 2
        with pytest.raises(RuntimeError, match="A capture has one pool"), module.use_mem_pool(pool):
            pass
    assert pool.use_count() == 2 and block_of(pool.snapshot(), y)
    del pool
    graph.replay()
    assert y.tolist() == [2] * 3


def test_settings_have_their_effects(device, module):
    def cost(settings, size, cached=0):
        """What is then allocated and reserved, in MiB."""
        module.empty_cache()
        module.memory._set_allocator_settings(settings)
        before = module.memory_allocated(), module.memory_reserved()
        empty(max(cached * MIB - 512, 0), device)
        kept = empty(size * MIB - 512, device)
        after = module.memory_allocated(), module.memory_reserved()
        del kept
        return tuple(round((now - then) / MIB) for now, then in zip(after, before, strict=True))

    assert cost("", 21, cached=100) == (21, 100)
    assert cost("max_split_size_mb:40", 22, cached=100) == (22, 122)
    assert cost("max_split_size_mb:40", 90, cached=100) == (100, 100)
    assert cost("max_split_size_mb:40", 50, cached=100) == (50, 150)
    assert cost("roundup_power2_divisions:4", 21) == (24, 24)
    assert cost("roundup_power2_divisions:[16:2, 32:8, >:1]", 17) == (24, 24)
    assert cost("roundup_power2_divisions:[16:2, 32:8, >:1]", 33) == (36, 36)
    assert cost("large_segment_size_mb:64", 3) == (3, 64)
    module.memory._set_allocator_settings("garbage_collection_threshold:0.000001")
    empty(100 * MIB, device)
    with module.stream(module.Stream()):
        empty(3 * MIB, device)
    assert all(each["total_size"] < 100 * MIB for each in module.memory_snapshot())


def test_other_settings_say_why_not(device, module):
    module.memory._set_allocator_settings("expandable_segments:False")
    with pytest.warns(UserWarning, match="expandable_segments:True has no effect: a plugin"):
        module.memory._set_allocator_settings("expandable_segments:True")
    for text in ("colour:red", "max_split_size_mb:2", "roundup_power2_divisions:3"):
        with pytest.raises(ValueError, match=text):
            module.memory._set_allocator_settings(f"max_split_size_mb:64,{text}")
    assert module.memory_stats()["max_split_size"] == -1


def test_without_caching_memory_goes_back_at_once(device, module):
    before = module.memory_reserved()
    module.caching_allocator_enable(False)
    x = torch.ones(1000).to(device)
    assert before < module.memory_reserved() < before + 5000
    x = (x + 1) * 2
    assert x.sum().item() == 4000
    del x
    assert module.memory_reserved() == before


def test_memory_for_another_library(device, module):
    stream, before = module.Stream(1), module.memory_allocated(1)
    address = module.caching_allocator_alloc(5 * MIB, 1, stream)
    (segment,) = (each for each in module.memory_snapshot() if each["address"] == address)
    assert (segment["device"], segment["stream"]) == (1, stream.stream_id)
    assert module.memory_allocated(1) >= before + 5 * MIB
    module.caching_allocator_delete(address)
    assert module.memory_allocated(1) == before
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        module.caching_allocator_delete(address)


def test_pinned_memory_is_counted(device, module):
    def counts(when):
        stats = module.host_memory_stats()
        names = "allocations allocated_bytes active_requests active_bytes"
        return [stats[f"{name}.{when}"] - start.get(f"{name}.current", 0) for name in names.split()]

    module.host_empty_cache()
    module.reset_peak_host_memory_stats()
    module.reset_accumulated_host_memory_stats()
    start = module.host_memory_stats()
    for _ in range(3):
        x = torch.zeros(1000).pin_memory()
        assert counts("current") == [1, 4096, 1, 4096]
        del x
    assert counts("current") == [1, 4096, 0, 0]
    module.host_empty_cache()
    assert (counts("current"), counts("peak")) == ([0] * 4, [1, 4096, 1, 4096])
    stats = module.host_memory_stats()
    assert (stats["num_host_alloc"], stats["num_host_free"]) == (1, 1)
    assert stats["active_requests.allocated"] == 3
    module.reset_peak_host_memory_stats()
    assert counts("peak") == [0] * 4


def test_what_lasts_for_the_process():
    code = """
        calls, seen = [], []
        torch.npu._lazy_call(lambda: calls.append(1))
        assert torch.npu.device_count() and not calls and not torch.npu.is_initialized()
        torch.npu.memory._set_allocator_settings("segment_size_mb:128")
        x = torch.empty(2 << 20, device=device)
        torch.npu._lazy_call(lambda: calls.append(2))
        assert calls == [1, 2] and torch.npu.memory_reserved() == 128 << 20

        torch.npu.memory.attach_out_of_memory_observer(lambda *numbers: seen.append(numbers))
        torch.npu.memory._set_allocator_settings("per_process_memory_fraction:0.03125")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 29, device="npu:1")
        assert seen == [(1, (2 << 30) + 512, 1 << 30, 32 << 30)], seen
    """
    run_on("npu", code)
