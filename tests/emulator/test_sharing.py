"""Memory and events that processes share, and memory that the client has had pinned."""

import ctypes
from ctypes import byref, c_void_p

import numpy as np
import pytest
from emulator.client import CannError, Tensor, call, in_fresh_process, launch, make, new_stream

ANY_PROCESS = PEER_ACCESS = 1
IPC = 0x40


def export(x, flags, room=65):
    key = ctypes.create_string_buffer(room)
    call("aclrtIpcMemGetExportKey", x.address, x.bytes, key, room, flags)
    return key


def test_an_importer_needs_permission_and_peer_access():
    x = Tensor.of([1, 2])
    private, public = export(Tensor.of([0]), 0), export(x, ANY_PROCESS)
    code = f"""
        start(1)
        for key, flags, cause in [
            ({private.value}, 1, "has not named this process"),
            ({public.value}, 0, "peer access is not enabled"),
            ({public.value + b"0"}, 1, "no live process has exported"),
        ]:
            with pytest.raises(CannError, match=cause):
                make("aclrtIpcMemImportByKey", key, flags)
        address = make("aclrtIpcMemImportByKey", {public.value}, {PEER_ACCESS})
        x = Tensor([2], address=address)
        launch("aclnnInplaceMuls", x, 3)
        call("aclrtSynchronizeDevice")
        with pytest.raises(CannError, match="aclrtIpcMemClose ends"):
            call("aclrtFree", address)
        call("aclrtIpcMemClose", {public.value})
        with pytest.raises(CannError, match="no live allocation"):
            x.peek()
    """
    in_fresh_process(code)
    call("aclrtIpcMemClose", private), call("aclrtIpcMemClose", public)
    assert x.peek().tolist() == [3, 6]


def test_an_export_is_closed_once_before_it_is_freed():
    x = Tensor.of([1])
    with pytest.raises(CannError, match="a key takes 65 bytes"):
        export(x, 0, room=64)
    key = export(x, ANY_PROCESS)
    with pytest.raises(CannError, match="already has the memory"):
        make("aclrtIpcMemImportByKey", key, 0)
    with pytest.raises(CannError, match="aclrtIpcMemClose ends"):
        call("aclrtFree", x.address)
    call("aclrtIpcMemClose", key)
    with pytest.raises(CannError, match="has not exported or imported"):
        call("aclrtIpcMemClose", key)
    call("aclrtFree", x.address)


def test_an_ipc_event_is_of_a_kind_of_its_own():
    handle = ctypes.create_string_buffer(64)
    with pytest.raises(CannError, match="must stand alone"):
        make("aclrtCreateEventExWithFlag", IPC | 1)
    with pytest.raises(CannError, match="lacks the IPC flag"):
        call("aclrtIpcGetEventHandle", make("aclrtCreateEventExWithFlag", 1), handle)
    x, stream, event = Tensor.of([1]), new_stream(), make("aclrtCreateEventExWithFlag", IPC)
    launch("aclnnInplaceMuls", x, 2, stream=stream)
    call("aclrtRecordEvent", event, stream)
    assert x.peek() == 1
    call("aclrtIpcGetEventHandle", event, handle)
    assert x.peek() == 2


def test_registered_memory_is_copied_late_as_pinned_memory_is():
    x, host, stream = Tensor.of([5]), np.zeros(1, "float32"), new_stream()
    address = c_void_p(host.ctypes.data)
    call("aclrtHostRegisterV2", address, 4, 0x10000000)
    with pytest.raises(CannError, match="pinned already"):
        call("aclrtHostRegisterV2", address, 2, 0x10000000)
    call("aclrtMemcpyAsync", address, 4, x.address, 4, 2, stream)
    rates = (ctypes.c_int32 * 6)()
    call("aclrtGetDeviceUtilizationRate", 0, byref(rates))
    assert (host[0], rates[0]) == (0, 100)
    call("aclrtSynchronizeDevice")
    call("aclrtGetDeviceUtilizationRate", 0, byref(rates))
    assert (host[0], rates[0]) == (5, 0)
    call("aclrtHostUnregister", address)
    with pytest.raises(CannError, match="not the start of registered memory"):
        call("aclrtHostUnregister", address)


def test_in_launch_order_another_process_sees_work_that_nobody_waited_for():
    x = Tensor.of([1])
    key = export(x, ANY_PROCESS)
    code = f"""
        start()
        address = make("aclrtIpcMemImportByKey", {key.value}, 0)
        launch("aclnnInplaceMuls", Tensor([1], address=address), 2)
        import os; os._exit(0)
    """
    for order, due in [("late", 1), ("launch", 2)]:
        in_fresh_process(code, f"order={order}")
        assert x.peek() == due
    call("aclrtIpcMemClose", key)
