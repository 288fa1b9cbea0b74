// The part of CANN's C interface that the plugin calls, bound at run time.
#pragma once

#include <cstddef>
#include <cstdint>

namespace npu::acl {

using Status = int32_t;
constexpr Status kSuccess = 0;
constexpr Status kRepeatedInit = 100002;
constexpr Status kNotSupported = 207000;
constexpr Status kAllocationFailed = 207001;

// How phase one says that it does not take a call. Its own checks give 161002, and shape inference
// 561001. A kernel's tiling gives 561002 in a generated operator, 161001 in attention, 361001 in
// convolution and 561103 in the rest. 561003 is for a combination that no kernel was built for.
constexpr bool is_refusal(Status code) {
  return code == 161001 || code == 161002 || code == 361001 || (code >= 561001 && code <= 561003) ||
         code == 561103;
}

enum class DataType : int32_t {
  kUndefined = -1,
  kFloat = 0,
  kFloat16 = 1,
  kInt8 = 2,
  kInt32 = 3,
  kUint8 = 4,
  kInt16 = 6,
  kUint16 = 7,
  kUint32 = 8,
  kInt64 = 9,
  kUint64 = 10,
  kDouble = 11,
  kBool = 12,
  kComplex64 = 16,
  kComplex128 = 17,
  kBfloat16 = 27,
};

enum class Format : int32_t {
  kUndefined = -1,
  kNchw = 0,
  kNhwc = 1,
  kNd = 2,
  kNc1hwc0 = 3,
  kFractalZ = 4,
  kFractalNz = 29,
  kNcdhw = 30,
  kNdc1hwc0 = 32,
  kFractalZ3d = 33,
  kNcl = 47,
};

enum class CopyKind : int32_t { kHostToDevice = 1, kDeviceToHost = 2, kDeviceToDevice = 3 };
enum class AllocationPolicy : int32_t { kHugeFirst = 0, kNormalOnly = 2 };
enum class MemoryKind : int32_t { kHbm = 1 };
enum class DeviceAttribute : int32_t {
  kCubeCores = 102,
  kVectorCores = 201,
  kTotalMemory = 301,
  kL2Bytes = 302
};
enum class StreamStatus : int32_t { kComplete = 0 };
enum class EventStatus : int32_t { kComplete = 1 };
enum class CaptureMode : int32_t { kRelaxed = 2 };
enum class SystemOption : int32_t { kDeterministic = 0 };
enum class Package : int32_t { kCann = 0 };

constexpr uint32_t kEventSync = 1;
constexpr uint32_t kEventTimeLine = 8;
constexpr uint32_t kEventIpc = 0x40;
constexpr uint32_t kWaitUntilEqual = 1;
constexpr uint64_t kExportToAnyProcess = 1;
constexpr uint64_t kImportWithPeerAccess = 1;
constexpr size_t kMemoryKeyBytes = 65;

struct EventKey {
  char bytes[64];
};

struct Uuid {
  char bytes[16];
};

struct PackageVersion {
  char text[128];
  char major[64];
  char minor[64];
  char release[64];
  char patch[64];
  char reserved[128];
};

using Context = void*;
using Stream = void*;
using Event = void*;
using Model = void*;
using TaskGroup = void*;
struct Executor;
struct Tensor;
struct TensorList;
struct Scalar;
struct ScalarList;
struct IntArray;
struct BoolArray;

// An address from dlsym, which takes the type of the pointer that it initializes.
struct Symbol {
  void* address;
  template <class Function>
  operator Function*() const {
    return reinterpret_cast<Function*>(address);
  }
};

struct Library {
  void* handle;
  Symbol find(const char* name) const;
  Symbol need(const char* name) const;  // throws if it is missing
};

struct Runtime : Library {
  Status (*aclInit)(const char*) = need("aclInit");
  Status (*aclFinalize)() = need("aclFinalize");
  const char* (*aclGetRecentErrMsg)() = need("aclGetRecentErrMsg");
  Status (*aclsysGetCANNVersion)(Package, PackageVersion*) = find("aclsysGetCANNVersion");

  Status (*aclrtGetDeviceCount)(uint32_t*) = need("aclrtGetDeviceCount");
  const char* (*aclrtGetSocName)() = need("aclrtGetSocName");
  Status (*aclrtGetDeviceInfo)(uint32_t, DeviceAttribute, int64_t*) = need("aclrtGetDeviceInfo");
  Status (*aclrtDeviceGetUuid)(int32_t, Uuid*) = find("aclrtDeviceGetUuid");
  Status (*aclrtSetDevice)(int32_t) = need("aclrtSetDevice");
  Status (*aclrtResetDevice)(int32_t) = need("aclrtResetDevice");
  Status (*aclrtGetCurrentContext)(Context*) = need("aclrtGetCurrentContext");
  Status (*aclrtSetCurrentContext)(Context) = need("aclrtSetCurrentContext");
  Status (*aclrtDeviceCanAccessPeer)(int32_t*, int32_t, int32_t) = need("aclrtDeviceCanAccessPeer");
  Status (*aclrtDeviceEnablePeerAccess)(int32_t, uint32_t) = need("aclrtDeviceEnablePeerAccess");
  Status (*aclrtSetSysParamOpt)(SystemOption, int64_t) = need("aclrtSetSysParamOpt");
  Status (*aclrtCtxSetSysParamOpt)(SystemOption, int64_t) = need("aclrtCtxSetSysParamOpt");

  Status (*aclrtCreateStream)(Stream*) = need("aclrtCreateStream");
  Status (*aclrtCreateStreamWithConfig)(Stream*, uint32_t,
                                        uint32_t) = need("aclrtCreateStreamWithConfig");
  Status (*aclrtDeviceGetStreamPriorityRange)(int32_t*,
                                              int32_t*) = find("aclrtDeviceGetStreamPriorityRange");
  Status (*aclrtDestroyStream)(Stream) = need("aclrtDestroyStream");
  Status (*aclrtSynchronizeStream)(Stream) = need("aclrtSynchronizeStream");
  Status (*aclrtStreamQuery)(Stream, StreamStatus*) = need("aclrtStreamQuery");
  Status (*aclrtStreamWaitEvent)(Stream, Event) = need("aclrtStreamWaitEvent");

  Status (*aclrtCreateEventExWithFlag)(Event*, uint32_t) = need("aclrtCreateEventExWithFlag");
  Status (*aclrtDestroyEvent)(Event) = need("aclrtDestroyEvent");
  Status (*aclrtRecordEvent)(Event, Stream) = need("aclrtRecordEvent");
  Status (*aclrtSynchronizeEvent)(Event) = need("aclrtSynchronizeEvent");
  Status (*aclrtQueryEventStatus)(Event, EventStatus*) = need("aclrtQueryEventStatus");
  Status (*aclrtEventElapsedTime)(float*, Event, Event) = need("aclrtEventElapsedTime");
  Status (*aclrtIpcGetEventHandle)(Event, EventKey*) = find("aclrtIpcGetEventHandle");
  Status (*aclrtIpcOpenEventHandle)(EventKey, Event*) = find("aclrtIpcOpenEventHandle");

  Status (*aclmdlRICaptureBegin)(Stream, CaptureMode) = need("aclmdlRICaptureBegin");
  Status (*aclmdlRICaptureEnd)(Stream, Model*) = need("aclmdlRICaptureEnd");
  Status (*aclmdlRIExecuteAsync)(Model, Stream) = need("aclmdlRIExecuteAsync");
  Status (*aclmdlRIDestroy)(Model) = need("aclmdlRIDestroy");
  Status (*aclmdlRICaptureTaskGrpBegin)(Stream) = need("aclmdlRICaptureTaskGrpBegin");
  Status (*aclmdlRICaptureTaskGrpEnd)(Stream, TaskGroup*) = need("aclmdlRICaptureTaskGrpEnd");
  Status (*aclmdlRICaptureTaskUpdateBegin)(Stream,
                                           TaskGroup) = need("aclmdlRICaptureTaskUpdateBegin");
  Status (*aclmdlRICaptureTaskUpdateEnd)(Stream) = need("aclmdlRICaptureTaskUpdateEnd");
  Status (*aclrtValueWrite)(void*, uint64_t, uint32_t, Stream) = need("aclrtValueWrite");
  Status (*aclrtValueWait)(void*, uint64_t, uint32_t, Stream) = need("aclrtValueWait");

  Status (*aclrtMallocAlign32)(void**, size_t, AllocationPolicy) = need("aclrtMallocAlign32");
  Status (*aclrtFree)(void*) = need("aclrtFree");
  Status (*aclrtMallocHost)(void**, size_t) = need("aclrtMallocHost");
  Status (*aclrtFreeHost)(void*) = need("aclrtFreeHost");
  Status (*aclrtGetMemInfo)(MemoryKind, size_t*, size_t*) = need("aclrtGetMemInfo");
  Status (*aclrtMemcpy)(void*, size_t, const void*, size_t, CopyKind) = need("aclrtMemcpy");
  Status (*aclrtMemcpyAsync)(void*, size_t, const void*, size_t, CopyKind,
                             Stream) = need("aclrtMemcpyAsync");
  Status (*aclrtIpcMemGetExportKey)(void*, size_t, char*, size_t,
                                    uint64_t) = find("aclrtIpcMemGetExportKey");
  Status (*aclrtIpcMemImportByKey)(void**, const char*, uint64_t) = find("aclrtIpcMemImportByKey");
  Status (*aclrtIpcMemClose)(const char*) = find("aclrtIpcMemClose");
};

// Descriptors and executors, which all operators share.
struct OperatorBase : Library {
  Tensor* (*aclCreateTensor)(const int64_t* sizes, uint64_t rank, DataType, const int64_t* strides,
                             int64_t offset, Format, const int64_t* storage_sizes,
                             uint64_t storage_rank, void* storage) = need("aclCreateTensor");
  TensorList* (*aclCreateTensorList)(const Tensor* const*, uint64_t) = need("aclCreateTensorList");
  Scalar* (*aclCreateScalar)(void*, DataType) = need("aclCreateScalar");
  ScalarList* (*aclCreateScalarList)(const Scalar* const*, uint64_t) = need("aclCreateScalarList");
  IntArray* (*aclCreateIntArray)(const int64_t*, uint64_t) = need("aclCreateIntArray");
  BoolArray* (*aclCreateBoolArray)(const bool*, uint64_t) = need("aclCreateBoolArray");
  Status (*aclDestroyTensor)(const Tensor*) = need("aclDestroyTensor");
  Status (*aclDestroyTensorList)(const TensorList*) = need("aclDestroyTensorList");
  Status (*aclDestroyScalar)(const Scalar*) = need("aclDestroyScalar");
  Status (*aclDestroyScalarList)(const ScalarList*) = need("aclDestroyScalarList");
  Status (*aclDestroyIntArray)(const IntArray*) = need("aclDestroyIntArray");
  Status (*aclDestroyBoolArray)(const BoolArray*) = need("aclDestroyBoolArray");
  Status (*aclGetViewShape)(const Tensor*, int64_t**, uint64_t*) = need("aclGetViewShape");

  Status (*aclSetAclOpExecutorRepeatable)(Executor*) = need("aclSetAclOpExecutorRepeatable");
  Status (*aclDestroyAclOpExecutor)(Executor*) = need("aclDestroyAclOpExecutor");
  Status (*aclSetTensorAddr)(Executor*, size_t, Tensor*, void*) = need("aclSetTensorAddr");

  // Between these two, phase one bypasses CANN's own cache.
  // No header declares them; torch_npu uses them the same way.
  void (*InitPTACacheThreadLocal)() = find("InitPTACacheThreadLocal");
  void (*UnInitPTACacheThreadLocal)() = find("UnInitPTACacheThreadLocal");
};

}  // namespace npu::acl

namespace npu {

inline const acl::Runtime* runtime = nullptr;      // set when Python names the installation
inline const acl::OperatorBase* opbase = nullptr;  // set when the first card starts

}  // namespace npu
