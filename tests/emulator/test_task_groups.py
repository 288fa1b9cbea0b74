"""Task groups and their updates, and waits that are launched before what ends them."""

import threading
from ctypes import byref, c_void_p

import pytest
from emulator import client
from emulator.client import CannError, Tensor, ask, call, launch, make, new_event, new_stream, order

EXTERNAL, EQUAL = 0x20, 1


def result_of(name, stream):
    handle = c_void_p()
    call(name, stream, byref(handle))
    return handle


def begin_group():
    stream = new_stream()
    call("aclmdlRICaptureBegin", stream, 2)
    call("aclmdlRICaptureTaskGrpBegin", stream)
    return stream


def doubling(x):
    stream = begin_group()
    launch("aclnnInplaceMuls", x, 2, stream=stream)
    group = result_of("aclmdlRICaptureTaskGrpEnd", stream)
    return result_of("aclmdlRICaptureEnd", stream), group


def refused(status, function, *arguments, **options):
    with pytest.raises(CannError, match=f"^{status}"):
        function(*arguments, **options)


@pytest.mark.parametrize(("ordered", "expected"), [(True, [1, 5]), (False, [2, 1])])
def test_an_update_is_work_on_its_own_stream(ordered, expected):
    x, y, updating, replaying = Tensor.of([1]), Tensor.of([1]), new_stream(), new_stream()
    model, group = doubling(x)
    call("aclmdlRICaptureTaskUpdateBegin", updating, group)
    launch("aclnnInplaceMuls", y, 5, stream=updating)
    call("aclmdlRICaptureTaskUpdateEnd", updating)
    if ordered:
        order(updating, replaying)
    call("aclmdlRIExecuteAsync", model, replaying)
    call("aclrtSynchronizeStream", replaying)
    assert [x.read(), y.read()] == expected


def test_an_update_takes_as_many_kernels_as_the_group_and_nothing_else():
    x, stream = Tensor.of([1]), new_stream()
    model, group = doubling(x)
    refused(107033, call, "aclmdlRICaptureTaskUpdateEnd", stream)
    call("aclmdlRICaptureTaskUpdateBegin", stream, group)
    refused(507899, call, "aclmdlRICaptureTaskUpdateEnd", stream)
    call("aclmdlRICaptureTaskUpdateBegin", stream, group)
    refused(107033, call, "aclmdlRICaptureTaskUpdateBegin", stream, group)
    refused(107033, call, "aclmdlRICaptureTaskUpdateBegin", new_stream(), group)
    refused(507009, call, "aclrtRecordEvent", new_event(), stream)
    refused(507009, call, "aclrtMemsetAsync", x.address, 4, 0, 4, stream)
    refused(507009, call, "aclmdlRIExecuteAsync", model, stream)
    refused(107000, launch, "aclnnInplaceZero", x, stream=stream)
    launch("aclnnInplaceMuls", x, 3, stream=stream)
    refused(507899, launch, "aclnnInplaceMuls", x, 4, stream=stream)
    call("aclmdlRICaptureTaskUpdateEnd", stream)
    call("aclmdlRIExecuteAsync", model, stream)
    assert x.read() == 3
    call("aclmdlRIDestroy", model)
    with pytest.raises(CannError, match="destroyed"):
        call("aclmdlRICaptureTaskUpdateBegin", stream, group)


def test_groups_belong_to_captures_and_updates_do_not():
    _, group = doubling(Tensor([1]))
    refused(107029, call, "aclmdlRICaptureTaskGrpBegin", new_stream())
    stream = begin_group()
    refused(107033, call, "aclmdlRICaptureTaskGrpBegin", stream)
    refused(107027, call, "aclmdlRICaptureTaskUpdateBegin", stream, group)
    refused(107033, result_of, "aclmdlRICaptureEnd", stream)


def test_a_group_holds_only_kernels():
    x, stream = Tensor([1]), begin_group()
    refused(507009, call, "aclrtMemsetAsync", x.address, 4, 0, 4, stream)
    refused(507009, call, "aclrtRecordEvent", new_event(), stream)
    refused(507009, result_of, "aclmdlRICaptureTaskGrpEnd", stream)
    result_of("aclmdlRICaptureEnd", stream)


def test_no_other_stream_of_the_capture_may_interrupt_a_group():
    x, stream, side = Tensor([1]), new_stream(), new_stream()
    call("aclmdlRICaptureBegin", stream, 2)
    order(stream, side)
    call("aclmdlRICaptureTaskGrpBegin", stream)
    refused(107034, launch, "aclnnInplaceZero", x, stream=side)
    refused(107034, result_of, "aclmdlRICaptureTaskGrpEnd", stream)
    order(side, stream)
    result_of("aclmdlRICaptureEnd", stream)


@pytest.mark.parametrize(
    ("comparison", "value", "too_little", "enough"),
    [(0, 5, 4, 6), (1, 5, 6, 5), (2, 6, 1, 2), (3, -2, 1, 2)],
)
def test_a_wait_for_a_value_holds_all_that_is_behind_it(comparison, value, too_little, enough):
    word, x = Tensor.of([too_little], "int64"), Tensor.of([1])
    waiting, behind, writing, done = new_stream(), new_stream(), new_stream(), new_event()
    call("aclrtValueWait", word.address, value, comparison, waiting)
    order(waiting, behind)
    launch("aclnnInplaceMuls", x, 2, stream=behind)
    call("aclrtRecordEvent", done, behind)
    launch("aclnnInplaceAdds", x, 2, 1, stream=writing)
    for _ in range(2):
        assert (ask("aclrtStreamQuery", behind), ask("aclrtQueryEventStatus", done)) == (1, 0)
    call("aclrtValueWrite", word.address, enough, 0, writing)
    call("aclrtSynchronizeEvent", done)
    assert x.peek() == 6


def test_another_thread_can_end_a_wait():
    word, stream = Tensor.of([0], "int64"), new_stream()
    call("aclrtValueWait", word.address, 1, EQUAL, stream)

    def write():
        client.start()
        call("aclrtValueWrite", word.address, 1, 0, new_stream())

    threading.Timer(0.05, write).start()
    call("aclrtSynchronizeStream", stream)
    assert word.peek() == 1


def test_a_wait_that_nothing_ends_fails_at_last():
    stream = new_stream()
    call("aclrtValueWait", Tensor.of([0], "int64").address, 1, EQUAL, stream)
    with pytest.raises(CannError, match="would wait for ever"):
        call("aclrtSynchronizeStream", stream)


def test_an_external_event_crosses_the_edge_of_a_graph():
    x, stream, other = Tensor.of([1]), new_stream(), new_stream()
    event = make("aclrtCreateEventWithFlag", EXTERNAL)
    call("aclmdlRICaptureBegin", stream, 2)
    call("aclrtStreamWaitEvent", stream, event)
    call("aclrtResetEvent", event, stream)
    launch("aclnnInplaceMuls", x, 2, stream=stream)
    model = result_of("aclmdlRICaptureEnd", stream)
    for expected in (4, 10):
        call("aclmdlRIExecuteAsync", model, stream)
        launch("aclnnInplaceAdds", x, 1, 1, stream=other)
        call("aclrtRecordEvent", event, other)
        call("aclrtSynchronizeStream", stream)
        assert x.peek() == expected
    refused(207000, call, "aclrtSynchronizeEvent", event)
    refused(107000, make, "aclrtCreateEventWithFlag", EXTERNAL | client.SYNC)
    refused(107000, new_event, EXTERNAL)
