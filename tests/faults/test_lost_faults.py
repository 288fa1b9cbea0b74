"""No read of a card succeeds past a fault that has not been reported."""

import gc
import itertools

import pytest
import torch
from on_device import captured
from processes import run_on

pytestmark = pytest.mark.devices("npu")


@pytest.fixture
def failing(device):
    from devicehub_npu.faults import failing

    torch.npu.synchronize()
    yield failing
    torch.npu.synchronize()  # and it is reported only once


def downloaded_without_blocking(x, done):
    host = x.to("cpu", non_blocking=True)
    done(torch.npu.current_stream())
    return host


def poll(subject):
    while not subject.query():
        pass


READS = {
    "cpu": lambda x: x.cpu(),
    "item": lambda x: x[0].item(),
    "equal": lambda x: x.equal(x + 0),
    "nonzero": lambda x: x.nonzero(),
    "other card": lambda x: x.to("npu:1"),
    "stream wait": lambda x: downloaded_without_blocking(x, lambda s: s.synchronize()),
    "stream query": lambda x: downloaded_without_blocking(x, poll),
    "event wait": lambda x: downloaded_without_blocking(
        x, lambda s: s.record_event().synchronize()
    ),
    "event query": lambda x: downloaded_without_blocking(x, lambda s: poll(s.record_event())),
}


@pytest.mark.parametrize("hops", [0, 1, 3])
@pytest.mark.parametrize("read", READS)
def test_a_fault_on_a_stream_that_was_waited_for(device, failing, read, hops):
    x, event = torch.ones(4, device=device), torch.npu.Event()
    streams = [*(torch.npu.Stream() for _ in range(hops)), torch.npu.current_stream()]
    torch.npu.synchronize()
    with failing("kernel:1"), pytest.raises(torch.AcceleratorError, match="aclnnNeg"):
        with torch.npu.stream(streams[0]):
            y = x.neg()
        for earlier, later in itertools.pairwise(streams):
            event.record(earlier)  # one event, recorded again and again
            later.wait_event(event)
        READS[read](y)


@pytest.mark.parametrize("read", READS)
def test_a_fault_in_a_graph_that_has_been_deleted(device, failing, read):
    graph, y = captured(torch.ones(4, device=device).neg)
    with failing("kernel:1"), pytest.raises(torch.AcceleratorError, match="aclnnNeg"):
        graph.replay()
        del graph
        gc.collect()
        READS[read](y)


def test_a_fault_that_the_profiler_meets():
    """Alone: if its last wait raises, torch's profiler runs on, and crashes the exit."""
    code = """
        import os
        from devicehub_npu.faults import failing

        x, side = torch.ones(4, device=device), torch.npu.Stream()
        torch.npu.synchronize()
        with failing("kernel:1"), pytest.raises(torch.AcceleratorError, match="aclnnNeg"):
            with torch.profiler.profile(), torch.npu.stream(side):
                y = x.neg()
            torch.npu.current_stream().wait_stream(side)
            y.cpu()
        os._exit(0)
    """
    run_on("npu", code)
