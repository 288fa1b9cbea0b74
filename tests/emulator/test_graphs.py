"""Graph capture and replay."""

from ctypes import byref, c_void_p

import pytest
from emulator import client
from emulator.client import CannError, Tensor, ask, call, launch, make, new_event, new_stream, order


@pytest.fixture
def stream():
    return new_stream()


def end(stream):
    model = c_void_p()
    call("aclmdlRICaptureEnd", stream, byref(model))
    return model


def test_captured_work_runs_at_each_replay_and_not_before(stream):
    x, side = Tensor.of([1]), new_stream()
    call("aclmdlRICaptureBegin", stream, 0)
    launch("aclnnInplaceMuls", x, 2, stream=stream)
    order(stream, side)
    launch("aclnnInplaceAdds", x, 1, 1, stream=side)
    order(side, stream)
    model = end(stream)
    assert x.read() == 1
    for _ in range(2):
        call("aclmdlRIExecuteAsync", model, None)
    assert x.read() == 7
    call("aclmdlRIDestroy", model)
    with pytest.raises(CannError, match="destroyed"):
        call("aclmdlRIExecuteAsync", model, None)


def test_a_stream_must_join_back(stream):
    x, side = Tensor([1]), new_stream()
    call("aclmdlRICaptureBegin", stream, 0)
    order(stream, side)
    launch("aclnnInplaceZero", x, stream=side)
    with pytest.raises(CannError, match=r"^107025"):
        end(stream)


@pytest.mark.parametrize("illegal", [Tensor.read, Tensor.peek], ids=["wait", "blocking copy"])
def test_an_illegal_call_is_refused_and_the_capture_goes_on(stream, illegal):
    x = Tensor.of([1])
    call("aclmdlRICaptureBegin", stream, 0)
    with pytest.raises(CannError, match="capture"):
        illegal(x)
    launch("aclnnInplaceMuls", x, 2, stream=stream)
    call("aclmdlRIExecuteAsync", end(stream), None)
    assert x.read() == 2


def test_the_default_stream_cannot_be_captured():
    with pytest.raises(CannError, match="default stream"):
        call("aclmdlRICaptureBegin", None, 0)


def test_a_stream_must_end_on_an_event_that_is_waited_for(stream):
    side = new_stream()
    call("aclmdlRICaptureBegin", stream, 0)
    order(stream, side), order(side, stream)
    call("aclrtRecordEvent", new_event(), side)
    with pytest.raises(CannError, match=r"^107025"):
        end(stream)


def test_a_wait_across_captures_spoils_both(stream):
    other = new_stream()
    for each in (stream, other):
        call("aclmdlRICaptureBegin", each, 2)
    with pytest.raises(CannError, match=r"^107032"):
        order(stream, other)
    for each in (stream, other):
        with pytest.raises(CannError, match="spoilt"):
            end(each)


def test_events_in_a_capture(stream):
    event = new_event()
    call("aclmdlRICaptureBegin", stream, 0)
    with pytest.raises(CannError, match="Ex kind"):
        call("aclrtRecordEvent", make("aclrtCreateEvent"), stream)
    call("aclrtRecordEvent", event, stream)
    with pytest.raises(CannError, match=r"^107028"):
        ask("aclrtQueryEventStatus", event)
    with pytest.raises(CannError, match=r"^107027"):
        call("aclrtDestroyStream", stream)
    end(stream)
    assert ask("aclrtQueryEventStatus", event) == 1


def test_graphs_use_up_the_cards_streams_and_plain_events_run_out():
    code = """
        start()
        stream, graphs, events = new_stream(), [], []
        try:
            while True:
                call("aclmdlRICaptureBegin", stream, 0)
                graphs.append(c_void_p())
                call("aclmdlRICaptureEnd", stream, byref(graphs[-1]))
        except CannError as error:
            print(len(graphs), str(error)[:6])
        call("aclmdlRIDestroy", graphs[0]), new_stream()
        try:
            while True:
                events.append(make("aclrtCreateEvent"))
        except CannError as error:
            print(len(events), str(error)[:6])
        new_event()
    """
    assert client.in_fresh_process(code).stdout.split() == ["1982", "207008", "65536", "207007"]
