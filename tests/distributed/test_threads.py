"""HcclCommInitAll, whose ranks are the threads of one process, and what HCCL still lacks."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_int32, c_uint64, c_void_p

import processes
from devicehub_npu import emulate

FP32, INT64, SUM, PROD, PARAMETER, NOT_SUPPORTED = 4, 5, 0, 1, 1, 5
CARDS = (2, 0, 1)


def take_part(acl, hccl, rank, comm):
    stream, data, part = c_void_p(), c_void_p(), c_void_p()
    host = (c_float * 6)(*(10**rank * i for i in range(6)))
    assert acl.aclrtSetDevice(CARDS[rank]) == acl.aclrtCreateStream(byref(stream)) == 0
    assert acl.aclrtMalloc(byref(data), 24, 0) == acl.aclrtMalloc(byref(part), 24, 0) == 0
    assert acl.aclrtMemcpy(data, 24, host, 24, 1) == 0
    # The first rank waits for its stream before the last has launched anything.
    time.sleep(0.1 * rank)
    counts, offsets = (c_uint64 * 3)(1, 2, 3), (c_uint64 * 3)(0, 1, 3)

    def scatter(dtype, op):
        count = c_uint64(rank + 1)
        return hccl.HcclReduceScatterV(data, counts, offsets, part, count, dtype, op, comm, stream)

    assert scatter(INT64, SUM) == scatter(FP32, PROD) == NOT_SUPPORTED
    assert hccl.HcclAllReduce(data, data, c_uint64(6), FP32, SUM, comm, stream) == 0
    assert scatter(FP32, SUM) == acl.aclrtSynchronizeStream(stream) == 0
    assert acl.aclrtMemcpy(host, 24, part, 24, 2) == hccl.HcclCommDestroy(comm) == 0
    return host[: rank + 1]


def main():
    acl, hccl = ctypes.CDLL("libascendcl.so"), ctypes.CDLL("libhccl.so")
    acl.aclGetRecentErrMsg.restype = ctypes.c_char_p
    assert acl.aclInit(None) == 0
    comms = (c_void_p * 3)()
    assert hccl.HcclCommInitAll(2, (c_int32 * 2)(1, 1), comms) == PARAMETER
    assert hccl.HcclCommInitAll(2, (c_int32 * 2)(1, 3), comms) != 0
    assert hccl.HcclCommResume(None) == NOT_SUPPORTED
    errors = acl.aclGetRecentErrMsg()
    for cause in (b"card 1 is repeated", b"no card 3", b"Resume (emulated): the emulator does not"):
        assert cause in errors

    assert hccl.HcclCommInitAll(3, (c_int32 * 3)(*CARDS), comms) == 0
    with ThreadPoolExecutor(3) as threads:
        parts = threads.map(lambda i: take_part(acl, hccl, i, c_void_p(comms[i])), range(3))
    assert list(parts) == [[0], [333, 666], [999, 1332, 1665]]


def test_three_threads_reduce():
    environment = emulate.environment(cards=3, sanitize=1) | {"HCCL_EXEC_TIMEOUT": "20"}
    environment["PYTHONPATH"] = processes.environment(processes.ROOT / "tests")["PYTHONPATH"]
    processes.run(__file__, env=environment)


if __name__ == "__main__":
    main()
