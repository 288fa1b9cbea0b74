"""A bare client of CANN's C interface, which uses neither torch nor the NPU plugin."""

import ctypes
import functools
import json
import textwrap
from ctypes import byref, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np
import processes
import pytest
from devicehub_npu import emulate

DTYPES = {
    "float32": 0,
    "float16": 1,
    "int8": 2,
    "int32": 3,
    "uint8": 4,
    "uint16": 7,
    "int64": 9,
    "float64": 11,
    "bool": 12,
    "complex64": 16,
    "bfloat16": 27,
}
NCHW, ND, NC1HWC0, FRACTAL_Z, FRACTAL_NZ, NCDHW, NDC1HWC0, FRACTAL_Z_3D = 0, 2, 3, 4, 29, 30, 32, 33
SYNC, TIME_LINE = 1, 8

BY_VALUE = {
    "int64_t": c_int64,
    "uint64_t": c_uint64,
    "int32_t": ctypes.c_int32,
    "aclDataType": ctypes.c_int32,
    "int8_t": ctypes.c_int8,
    "bool": ctypes.c_bool,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "char*": ctypes.c_char_p,
}


class CannError(Exception):
    pass


@functools.cache
def library():
    cann = ctypes.CDLL(str(emulate.installation() / "lib64" / "libacl_op_compiler.so"))
    cann.aclGetRecentErrMsg.restype = cann.devicehubEmulatorOperators.restype = ctypes.c_char_p
    return cann


@functools.cache
def operators():
    return {op["name"]: op for op in json.loads(library().devicehubEmulatorOperators())}


def call(name, *arguments):
    """Plain integers go as 64 bits, which also suits a narrower parameter."""
    words = [c_int64(value) if type(value) is int else value for value in arguments]
    if status := library()[name](*words):
        raise CannError(f"{status}: {(library().aclGetRecentErrMsg() or b'').decode()}")


def make(name, *arguments):
    """For the functions that give a handle through their first parameter."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def ask(name, *arguments):
    """For the functions that give a 32-bit number through their last parameter."""
    answer = ctypes.c_int32()
    call(name, *arguments, byref(answer))
    return answer.value


def create(name, *arguments):
    function = library()[name]
    function.restype = c_void_p
    return c_void_p(function(*(c_int64(v) if type(v) is int else v for v in arguments)))


def start(card=0):
    library().aclInit(None)
    library().aclGetRecentErrMsg()
    call("aclrtSetDevice", card)


def integers(values):
    return (c_int64 * len(values))(*values)


class Tensor:
    """Device memory and a description of it."""

    def __init__(self, shape, dtype="float32", format=ND, storage=None, **view):
        self.shape, self.format = tuple(shape), format
        # NumPy has no bfloat16, so such a tensor is read as its bits.
        self.dtype = np.dtype("uint16" if str(dtype) == "bfloat16" else dtype)
        self.storage = tuple(storage or shape)
        self.bytes = int(np.prod(self.storage)) * self.dtype.itemsize
        self.address = view.get("address") or make("aclrtMalloc", max(self.bytes, 1), 0)
        strides = integers(view["strides"]) if "strides" in view else None
        self._as_parameter_ = create(
            "aclCreateTensor",
            *(integers(shape), len(shape), DTYPES[str(dtype)], strides, view.get("offset", 0)),
            *(format, integers(self.storage), len(self.storage), self.address),
        )

    @classmethod
    def of(cls, values, dtype="float32", **options):
        array = np.array(values, dtype, order="C")
        tensor = cls(array.shape, dtype, **options)
        source = c_void_p(array.ctypes.data)
        call("aclrtMemcpy", tensor.address, tensor.bytes, source, array.nbytes, 1)
        return tensor

    def peek(self):
        """The storage as it is now, whatever is still queued."""
        array = np.empty(self.storage, self.dtype)
        call("aclrtMemcpy", c_void_p(array.ctypes.data), array.nbytes, self.address, self.bytes, 2)
        return array

    def read(self):
        call("aclrtSynchronizeDevice")
        return self.peek()


def longs(*shape):
    return Tensor(shape, "int64")


def bfloats(*shape):
    return Tensor(shape, "bfloat16")


def convert(ctype, value):
    if ctype in BY_VALUE:
        return BY_VALUE[ctype](value)
    if value is None or ctype == "aclTensor*":
        return value
    if ctype == "aclScalar*":
        number = np.array(value)
        return create("aclCreateScalar", c_void_p(number.ctypes.data), DTYPES[number.dtype.name])
    if ctype == "aclIntArray*":
        return create("aclCreateIntArray", integers(value), len(value))
    if ctype == "aclBoolArray*":
        return create("aclCreateBoolArray", (ctypes.c_bool * len(value))(*value), len(value))
    if isinstance(value, c_void_p):
        return value
    if ctype == "aclScalarList*":
        numbers = (c_void_p * len(value))(*(convert("aclScalar*", each) for each in value))
        return create("aclCreateScalarList", numbers, len(value))
    members = (c_void_p * len(value))(*(member._as_parameter_ for member in value))
    return create("aclCreateTensorList", members, len(value))


class Plan:
    """Phase one of an operator."""

    def __init__(self, name, *arguments):
        self.name, self._as_parameter_, size = name, c_void_p(), c_size_t()
        parameters = operators()[name]["parameters"]
        words = [convert(p["type"], value) for p, value in zip(parameters, arguments, strict=True)]
        call(f"{name}GetWorkspaceSize", *words, byref(size), byref(self._as_parameter_))
        self.size = size.value
        self.workspace = make("aclrtMalloc", self.size, 0) if self.size else None

    def launch(self, stream=None):
        call(self.name, self.workspace, self.size, self, stream)


def launch(name, *arguments, stream=None):
    Plan(name, *arguments).launch(stream)


def check_refusal(message, name, *arguments):
    with pytest.raises(CannError, match=message):
        Plan(name, *arguments)


def check_repeating(plan, repeats):
    """CANN must make the plan repeatable, or refuse to, as `repeats` says."""
    if repeats:
        call("aclSetAclOpExecutorRepeatable", plan)
    else:
        with pytest.raises(CannError, match=r"^561000"):
            call("aclSetAclOpExecutorRepeatable", plan)
    call("aclDestroyAclOpExecutor", plan)


def new_stream():
    return make("aclrtCreateStream")


def new_event(flags=SYNC):
    return make("aclrtCreateEventExWithFlag", flags)


def order(before, after):
    """Makes one stream wait for what the other has been given so far."""
    event = new_event()
    call("aclrtRecordEvent", event, before)
    call("aclrtStreamWaitEvent", after, event)


def in_fresh_process(code, settings="", check=True, **variables):
    """Runs code with this module's names, under other settings."""
    env = processes.environment(processes.ROOT / "tests", **variables)
    env[emulate.SETTINGS_VARIABLE] = f"order=late,{settings}"
    prelude = "from emulator.client import *\n"
    return processes.run("-c", prelude + textwrap.dedent(code), env=env, check=check)
