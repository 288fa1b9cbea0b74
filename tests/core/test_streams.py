"""Streams' handles and priorities, cards' properties, generators' states, and hidden waits."""

import ctypes
import warnings

import pytest
import torch
from processes import run_on

npu_only = pytest.mark.devices("npu")


def cann():
    from devicehub_npu import emulate

    return ctypes.CDLL(str(emulate.installation() / "lib64" / "libascendcl.so"))


@npu_only
def test_a_handle_is_canns_stream_with_its_priority(device):
    assert torch.npu.Stream.priority_range() == (7, 0)
    for asked, due in [(-1, 0), (3, 3), (99, 7)]:
        stream, found = torch.npu.Stream(1, priority=asked), ctypes.c_uint32()
        assert cann().aclrtStreamGetPriority(stream, ctypes.byref(found)) == 0
        assert stream.priority == found.value == due
        assert torch.npu.ExternalStream(stream.npu_stream, 1) == stream
    assert len({torch.npu.Stream(priority=2).npu_stream for _ in range(100)}) == 4


@npu_only
def test_work_goes_to_an_external_stream(device):
    x, handle = torch.ones(3).to(device), ctypes.c_void_p()
    assert cann().aclrtCreateStream(ctypes.byref(handle)) == 0
    external = torch.npu.ExternalStream(handle.value)
    with torch.npu.stream(external):
        assert torch.npu.current_stream().npu_stream == handle.value
        x.add_(1)
    assert x.tolist() == [1] * 3  # in the emulator's late order, nothing has waited for it
    assert cann().aclrtSynchronizeStream(handle) == 0
    assert x.tolist() == [2] * 3


@pytest.mark.devices("cpu_ref")
def test_a_plugin_without_streams_has_no_handles(device):
    stream = torch.cpu_ref.Stream(priority=-1)
    assert (stream.cpu_ref_stream, stream.priority, stream.priority_range()) == (0, 0, (0, 0))
    with pytest.raises(ValueError, match="not the handle of a stream"):
        torch.cpu_ref.ExternalStream(1234)


def test_properties_are_the_plugins(device):
    module = torch.get_device_module(device)
    first, second = map(module.get_device_properties, (0, 1))
    assert first.multi_processor_count > 0 and first.uuid != second.uuid
    if device.type == "npu":
        assert (first.cube_core_num, first.vector_core_num) == (20, 40)
        assert first.L2_cache_size == 192 << 20
    else:
        with pytest.warns(UserWarning, match="no compute capability"):
            assert module.get_device_capability() is None


def test_a_chosen_card_counts_as_initialised_and_queued_calls_keep_their_order():
    code = """
        import os
        torch.npu._lazy_call(lambda: torch.npu.default_generators[0].manual_seed(1))
        torch.npu.manual_seed_all(2)
        assert not torch.npu.is_initialized()
        torch.npu.set_device(1)
        assert torch.npu.is_initialized()
        assert torch.npu.default_generators[0].initial_seed() == 2
        if os.fork() == 0:
            os._exit(torch.ones(2, device=device).sum().item() != 2)
        assert os.wait()[1] == 0
    """
    run_on("npu", code)


def test_generators_can_share_a_state(device):
    generator = torch.Generator(device).manual_seed(1)
    twin, copy = generator.graphsafe_get_state(), generator.clone_state()

    def draw(source):
        return torch.rand(4, device=device, generator=source).tolist()

    first, second = draw(generator), draw(twin)
    generator.graphsafe_set_state(copy)
    assert first != second and [draw(generator), draw(copy)] == [first, second]
    with pytest.raises(RuntimeError, match="Expected a generator of"):
        generator.graphsafe_set_state(torch.Generator())


@npu_only
def test_a_graph_switches_between_states(device):
    def work():
        drawn = []
        for state in (usual, other, usual):
            default.graphsafe_set_state(state)
            drawn.append(torch.rand(4, device=device))
        return torch.stack(drawn)

    def twice(step):
        usual.manual_seed(1), other.manual_seed(2)
        return [step().tolist() for _ in range(2)], usual.get_offset(), other.get_offset()

    default = torch.npu.default_generators[0]
    usual, other = default.graphsafe_get_state(), default.clone_state()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = work()
    assert twice(lambda: graph.replay() or result) == twice(work)


WAITS = {
    "item": lambda x: x[0].item(),
    "download": lambda x: x.cpu(),
    "upload": lambda x: x.copy_(torch.ones(4)),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "stream": lambda x: torch.accelerator.current_stream().synchronize(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_sync_debug_mode_finds_a_wait(device, wait):
    module, x = torch.get_device_module(device), torch.ones(4, device=device)
    try:
        module.set_sync_debug_mode("error")
        (x + 1)[x.long()].sum().repeat(2), module.current_stream().query()
        with pytest.raises(RuntimeError, match=f"called a synchronizing {device.type} operation"):
            WAITS[wait](x)
        module.set_sync_debug_mode(1)
        with pytest.warns(UserWarning, match="called a synchronizing"):
            WAITS[wait](x)
        assert module.get_sync_debug_mode() == 1
    finally:
        module.set_sync_debug_mode("default")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        WAITS[wait](x)


@pytest.mark.devices("ranked")
def test_a_python_plugin_gets_priorities_and_gives_a_capability(device):
    import ranked

    assert torch.ranked.get_device_capability() == (3, 1)
    assert not hasattr(torch.ranked.get_device_properties(), "uuid")
    stream = torch.ranked.Stream(priority=-5)
    assert torch.ranked.ExternalStream(stream.native_handle) == stream
    assert stream.priority == ranked.made[-1] == -2
    with pytest.raises(ValueError, match="not the handle of a stream"):
        torch.ranked.ExternalStream(1234)
    with pytest.raises(NotImplementedError, match="cannot be shared between processes"):
        torch.ranked.Event(interprocess=True)
