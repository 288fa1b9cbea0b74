"""What the plugin declares about CANN, against CANN's own signatures and headers."""

import re

from devicehub_npu import library
from processes import ROOT
from witness import evidence

SOURCE = ROOT / "plugins/npu/csrc"

# As the compiler spells them, on the 64-bit Linux that CANN runs on.
C_TYPES = {
    "int64_t": "long",
    "uint64_t": "unsigned long",
    "int32_t": "int",
    "int8_t": "signed char",
}
DTYPES = {"float32": "FLOAT", "float64": "DOUBLE"}


def documented():
    return [(operator, evidence.documents()[operator.name]) for operator in library.operators()]


def without_const(c_type):
    return re.sub(r"\bconst\b", "", c_type).strip().replace(" *", "*")


def test_each_operator_is_declared_once():
    names = [operator.name for operator in library.operators()]
    assert len(names) > 300
    assert sorted(names) == sorted(set(names))


@evidence.needs_shared
def test_parameter_types_are_canns_in_every_release():
    wrong = {}
    for operator, entry in documented():
        inside = re.fullmatch(r"int \((.*)\)", operator.c_type.replace("npu::acl::", "acl"))[1]
        ours = [without_const(c_type) for c_type in inside.split(",")]
        for parameters in [entry["params"], *entry.get("params_in", {}).values()]:
            theirs = [without_const(c_type) for c_type, _ in parameters]
            theirs = [C_TYPES.get(c_type, c_type) for c_type in theirs]
            if ours != [*theirs, "unsigned long*", "aclExecutor**"]:
                wrong[operator.name] = (ours, theirs)
    assert not wrong


@evidence.needs_shared
def test_limits_are_within_what_an_a2_takes():
    wrong = {}
    for operator, entry in documented():
        _, parameter = entry["params"][operator.limited_parameter]
        ours = {DTYPES.get(dtype, dtype.upper()) for dtype in operator.dtypes}
        theirs = set(entry.get("dtypes", {}).get(parameter, ours))
        theirs -= set(entry.get("disputed_dtypes", ()))
        ranks = entry.get("max_dims", {})
        if entry.get("a2") is False or ours - theirs:
            wrong[operator.name] = ours - theirs or "not on an A2"
        elif operator.max_rank > ranks.get(parameter, operator.max_rank):
            wrong[operator.name] = ranks
    assert not wrong


CONSTANTS = {
    "kSuccess": "ACL_SUCCESS",
    "kRepeatedInit": "ACL_ERROR_REPEAT_INITIALIZE",
    "kAllocationFailed": "ACL_ERROR_RT_MEMORY_ALLOCATION",
    "kNotSupported": "ACL_ERROR_RT_FEATURE_NOT_SUPPORT",
    "kEventIpc": "ACL_EVENT_IPC",
    "kExportToAnyProcess": "ACL_RT_IPC_MEM_EXPORT_FLAG_DISABLE_PID_VALIDATION",
    "kImportWithPeerAccess": "ACL_RT_IPC_MEM_IMPORT_FLAG_ENABLE_PEER_ACCESS",
    "DeviceAttribute::kCubeCores": "ACL_DEV_ATTR_CUBE_CORE_NUM",
    "DeviceAttribute::kVectorCores": "ACL_DEV_ATTR_VECTOR_CORE_NUM",
    "DeviceAttribute::kL2Bytes": "ACL_DEV_ATTR_L2_CACHE_SIZE",
    "kWaitUntilEqual": "ACL_STREAM_WAIT_VALUE_EQ",
    "AllocationPolicy::kNormalOnly": "ACL_MEM_MALLOC_NORMAL_ONLY",
    "kEventSync": "ACL_EVENT_SYNC",
    "kEventTimeLine": "ACL_EVENT_TIME_LINE",
    "DataType::kUndefined": "ACL_DT_UNDEFINED",
    "DataType::kBfloat16": "ACL_BF16",
    "Format::kFractalZ3d": "ACL_FRACTAL_Z_3D",
    "AllocationPolicy::kHugeFirst": "ACL_MEM_MALLOC_HUGE_FIRST",
    "MemoryKind::kHbm": "ACL_HBM_MEM",
    "DeviceAttribute::kTotalMemory": "ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE",
    "StreamStatus::kComplete": "ACL_STREAM_STATUS_COMPLETE",
    "EventStatus::kComplete": "ACL_EVENT_RECORDED_STATUS_COMPLETE",
    "CaptureMode::kRelaxed": "ACL_MODEL_RI_CAPTURE_MODE_RELAXED",
    "Package::kCann": "ACL_PKG_NAME_CANN",
}
PREFIXES = {
    "DataType": "ACL_",
    "Format": "ACL_FORMAT_",
    "CopyKind": "ACL_MEMCPY_",
    "SystemOption": "ACL_OPT_",
}

SAME_ABI = """
#include <acl/acl.h>
#include <type_traits>
#include "acl.h"

// Our enums, structs and unions are our own types, so those are compared by size.
template <class A, class B>
constexpr bool alike() {
  if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>) {
    return alike<std::remove_pointer_t<A>, std::remove_pointer_t<B>>();
  } else if constexpr ((std::is_enum_v<A> && std::is_enum_v<B>) ||
                       (std::is_class_v<A> && std::is_class_v<B>) ||
                       (std::is_union_v<A> && std::is_union_v<B>)) {
    return sizeof(A) == sizeof(B);
  } else {
    return std::is_same_v<A, B>;
  }
}

// Among C++ overloads, this picks the one with our number of parameters.
template <class Ours> struct Against;
template <class Result, class... P>
struct Against<Result (*)(P...)> {
  template <class R, class... Q> requires(sizeof...(Q) == sizeof...(P))
  static constexpr bool same(R (*)(Q...)) { return alike<Result, R>() && (alike<P, Q>() && ...); }
};
"""


def compile_errors(checks, preamble=""):
    source = SAME_ABI + preamble + "".join(f"static_assert({check});\n" for check in checks)
    return evidence.compile_errors(source, "-iquote", SOURCE)


@evidence.needs_wheel
def test_runtime_prototypes_and_constants_match_canns_headers():
    header = (SOURCE / "acl.h").read_text()
    runtime = re.search(r"struct Runtime .*?\n};", header, re.S)[0]
    functions = re.findall(r'\(\*(\w+)\)\([^;]*?"\1"\);', runtime)
    assert len(functions) == runtime.count("(*") > 25

    constants = {}
    for enum, body in re.findall(r"enum class (\w+) : int32_t {(.*?)}", header, re.S):
        for name in re.findall(r"k(\w+) =", body):
            words = re.sub(r"(?<=.)(?=[A-Z])", "_", name).upper()
            constants[f"{enum}::k{name}"] = PREFIXES.get(enum, "") + words
    constants |= CONSTANTS

    assert not compile_errors(
        [f"Against<decltype(npu::acl::Runtime::{name})>::same({name})" for name in functions]
        + [f"int(npu::acl::{ours}) == int({theirs})" for ours, theirs in constants.items()]
    )


@evidence.needs_wheel
def test_the_header_check_notices_a_wrong_parameter():
    assert "static assertion failed" in compile_errors(
        ["Against<int32_t (*)(int64_t)>::same(aclrtSetDevice)"]
    )
