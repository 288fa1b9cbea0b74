// The rest of HCCL that torch_npu calls. Each is an error. Those that it first looks for, such as
// the ones for rank tables, are left out, so that it takes its other way.
#include "hccl/communicator.h"

// They read no argument, so one prototype serves them all.
#define NOT_EMULATED(name) \
  ACL_API int name() { return refuse(#name); }

namespace emulator::hccl {

static int refuse(const char* call) {
  return hcclApi(call, [] { fail(kNotSupported, "the emulator does not have this function"); });
}

NOT_EMULATED(HcclAlltoAllVC)
NOT_EMULATED(HcclCommActivateCommMemory)
NOT_EMULATED(HcclCommDeactivateCommMemory)
NOT_EMULATED(HcclCommDeregister)
NOT_EMULATED(HcclCommExchangeMem)
NOT_EMULATED(HcclCommInitRootInfoScalable)
NOT_EMULATED(HcclCommRegister)
NOT_EMULATED(HcclCommResume)
NOT_EMULATED(HcclCommSetMemoryRange)
NOT_EMULATED(HcclCommSymWinDeregister)
NOT_EMULATED(HcclCommSymWinRegister)
NOT_EMULATED(HcclCommUnsetMemoryRange)
NOT_EMULATED(HcclGetRootInfoScalable)

}  // namespace emulator::hccl
