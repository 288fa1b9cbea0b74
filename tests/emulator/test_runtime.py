"""The emulated runtime is as strict as a card's."""

import ctypes
import signal
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import numpy as np
import pytest
from emulator import client
from emulator.client import CannError, Tensor, ask, call, in_fresh_process, launch, new_stream


def test_the_host_faults_on_device_memory():
    done = in_fresh_process("start(); ctypes.string_at(Tensor([1]).address, 4)", check=False)
    assert done.returncode == -signal.SIGSEGV


def test_fresh_memory_is_poisoned():
    assert np.isnan(Tensor([100]).peek()).all()


def test_work_is_not_done_until_it_is_waited_for():
    x, stream = Tensor.of([1]), new_stream()
    launch("aclnnInplaceMuls", x, 2, stream=stream)
    call("aclrtSynchronizeStream", None)
    assert x.peek() == 1
    call("aclrtSynchronizeStream", stream)
    assert x.peek() == 2


@pytest.mark.parametrize(("ordered", "expected"), [(True, -2), (False, -1)])
def test_only_events_order_streams(ordered, expected):
    x, y, writer, reader = Tensor.of([1]), Tensor([1]), new_stream(), None
    launch("aclnnInplaceMuls", x, 2, stream=writer)
    if ordered:
        client.order(writer, reader)
    launch("aclnnNeg", x, y, stream=reader)
    call("aclrtSynchronizeStream", reader)
    assert y.peek() == expected


def test_a_wait_binds_to_the_latest_record():
    x, other, event = (
        Tensor.of([1]),
        new_stream(),
        client.new_event(),
    )
    for waits in (True, False):
        launch("aclnnInplaceMuls", x, 2, stream=other)
        call("aclrtRecordEvent", event, other)
        if waits:
            call("aclrtStreamWaitEvent", None, event)
    call("aclrtSynchronizeStream", None)
    assert x.peek() == 2


def test_polling_sees_pending_work_and_comes_to_an_end():
    x, event = Tensor.of([1]), client.new_event()
    assert ask("aclrtQueryEventStatus", event) == 1
    launch("aclnnInplaceMuls", x, 2)
    call("aclrtRecordEvent", event, None)
    assert [ask("aclrtQueryEventStatus", event) for _ in range(2)] == [0, 1]
    launch("aclnnInplaceMuls", x, 2)
    assert [ask("aclrtStreamQuery", None) for _ in range(2)] == [1, 0]
    assert x.peek() == 4


def test_a_queue_is_bounded():
    x = Tensor.of([0])
    for _ in range(5000):
        launch("aclnnInplaceAdds", x, 1, 1)
    assert 0 < x.peek() < 5000
    assert x.read() == 5000


def test_events_need_their_flags():
    timed, plain = (client.new_event(flags) for flags in (client.TIME_LINE, client.SYNC))
    for event in (timed, plain):
        call("aclrtRecordEvent", event, None)
    call("aclrtSynchronizeDevice")
    call("aclrtEventElapsedTime", byref(ctypes.c_float()), timed, timed)
    with pytest.raises(CannError, match="TIME_LINE"):
        call("aclrtEventElapsedTime", byref(ctypes.c_float()), timed, plain)
    with pytest.raises(CannError, match="SYNC"):
        call("aclrtStreamWaitEvent", None, timed)


def test_only_a_pinned_copy_is_asynchronous():
    x, pinned, pageable = Tensor.of([7]), client.make("aclrtMallocHost", 4), ctypes.c_float()
    call("aclrtMemcpyAsync", pinned, 4, x.address, 4, 2, None)
    assert np.isnan(ctypes.c_float.from_address(pinned.value).value)
    call("aclrtMemcpyAsync", byref(pageable), 4, x.address, 4, 2, None)
    assert pageable.value == ctypes.c_float.from_address(pinned.value).value == 7


def test_memory_freed_under_queued_work_is_a_fault_that_names_the_operator():
    x = Tensor([4])
    launch("aclnnInplaceZero", x)
    call("aclrtFree", x.address)
    with pytest.raises(CannError, match=r"^507015.*aclnnInplaceZero.*no live allocation"):
        call("aclrtSynchronizeStream", None)
    call("aclrtSynchronizeStream", None)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("aclrtMalloc", (byref(c_void_p()), 0, 0), "size is 0"),
        ("aclrtMalloc", (byref(c_void_p()), 1 << 40, 0), "^207001"),
        ("aclrtMalloc", (byref(c_void_p()), -1, 0), "^207001"),
        ("aclrtFree", (None,), "not the start"),
        ("aclrtSetDevice", (2,), "^107001"),
        ("aclrtMapMem", (), "^207000.*aclrtMapMem"),
    ],
)
def test_bad_calls_are_refused(name, arguments, message):
    with pytest.raises(CannError, match=message):
        call(name, *arguments)


@pytest.mark.parametrize("through_an_event", [False, True])
def test_a_query_works_only_for_a_moment_and_polling_ends(through_an_event):
    x, square = Tensor.of([0]), Tensor.of(np.zeros((512, 512)))
    product = Tensor(square.shape)
    for _ in range(100):
        launch("aclnnMm", square, square, product, 0)
    launch("aclnnInplaceOne", x)
    stream = new_stream() if through_an_event else None
    client.order(None, stream)
    assert ask("aclrtStreamQuery", stream)
    assert x.peek() == 0
    while ask("aclrtStreamQuery", stream):
        pass
    assert x.peek() == 1


def test_a_copy_stays_within_its_allocation():
    x = Tensor([8])
    with pytest.raises(CannError, match="out of bounds"):
        call("aclrtMemcpy", x.address, 65, bytes(65), 65, 1)


def test_a_new_thread_has_no_context():
    with ThreadPoolExecutor(1) as thread, pytest.raises(CannError, match=r"^107002"):
        thread.submit(Tensor, [1]).result()


def test_cards_keep_apart_until_they_are_peers():
    here, stream, event = (
        Tensor.of([5]),
        new_stream(),
        client.new_event(),
    )
    call("aclrtSetDevice", 1)
    there = Tensor([1])
    with pytest.raises(CannError, match=r"^107003"):
        launch("aclnnInplaceZero", there, stream=stream)
    with pytest.raises(CannError, match="event belongs to card 0"):
        call("aclrtRecordEvent", event, None)
    launch("aclnnNeg", here, there)
    with pytest.raises(CannError, match="not memory of card 1"):
        there.read()
    with pytest.raises(CannError, match="peer access"):
        call("aclrtMemcpy", there.address, 4, here.address, 4, 3)
    call("aclrtDeviceEnablePeerAccess", 0, 0)
    call("aclrtMemcpy", there.address, 4, here.address, 4, 3)
    assert there.peek() == 5


def test_a_forked_child_gets_an_error_and_exit_with_queued_work_is_clean():
    done = in_fresh_process("""
        import os
        start()
        x = Tensor.of([1, 2])
        launch("aclnnSin", x, x), x.read(), launch("aclnnCos", x, x)
        if os.fork() == 0:
            try:
                x.read()
            except CannError as error:
                print(error)
        else:
            assert os.wait()[1] == 0
    """)
    assert "start it with spawn" in done.stdout


def test_settings():
    code = """
        start()
        sizes = c_size_t(), c_size_t()
        call("aclrtGetMemInfo", 1, *map(byref, sizes))
        print(ask("aclrtGetDeviceCount"), sizes[1].value)
    """
    assert in_fresh_process(code, "cards=4,memory=4096").stdout.split() == ["4", "4096"]
    visible = in_fresh_process(code, "cards=4", ASCEND_RT_VISIBLE_DEVICES="1,3,4")
    assert visible.stdout.split()[0] == "2"
    wrong = in_fresh_process("call('aclInit', None)", "cards=many", check=False)
    assert "DEVICEHUB_EMULATOR has 'cards=many': expected a whole number" in wrong.stderr
