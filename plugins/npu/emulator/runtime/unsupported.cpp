// Functions that torch_npu binds when it loads, and that are not emulated. Each is an error.
#include "runtime/api.h"

// They read no argument, so one prototype serves them all.
#define NOT_EMULATED(name) \
  ACL_API int name() { return refuse(#name); }

namespace emulator {

static Status refuse(const char* call) {
  // torch_npu only warns of kUnsupported, and would go on as if its kernel had run.
  const std::string_view name = call;
  const bool is_for_kernels = name.starts_with("rt") || name.starts_with("aclrtBinary");
  return api(call, [&] {
    fail(is_for_kernels ? kInternal : kUnsupported, "the emulator does not have this function");
  });
}

NOT_EMULATED(MsprofGetHashId)
NOT_EMULATED(MsprofRegisterCallback)
NOT_EMULATED(MsprofReportAdditionalInfo)
NOT_EMULATED(MsprofReportApi)
NOT_EMULATED(MsprofReportCompactInfo)
NOT_EMULATED(MsprofSysCycleTime)
NOT_EMULATED(aclmdlFinalizeDump)
NOT_EMULATED(aclmdlInitDump)
NOT_EMULATED(aclmdlSetDump)
NOT_EMULATED(aclrtBinaryGetFunction)
NOT_EMULATED(aclrtBinaryLoadFromData)
NOT_EMULATED(aclrtFreePhysical)
NOT_EMULATED(aclrtGetFunctionAddr)
NOT_EMULATED(aclrtMallocPhysical)
NOT_EMULATED(aclrtMapMem)
NOT_EMULATED(aclrtMemExportToShareableHandle)
NOT_EMULATED(aclrtMemImportFromShareableHandle)
NOT_EMULATED(aclrtMemSetPidToShareableHandle)
NOT_EMULATED(aclrtProcessReport)
NOT_EMULATED(aclrtReleaseMemAddress)
NOT_EMULATED(aclrtReserveMemAddress)
NOT_EMULATED(aclrtUnmapMem)
NOT_EMULATED(rtDevBinaryRegister)
NOT_EMULATED(rtFunctionRegister)
NOT_EMULATED(rtGetC2cCtrlAddr)
NOT_EMULATED(rtKernelLaunch)

}  // namespace emulator
