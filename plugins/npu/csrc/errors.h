// The C boundary. Inside the plugin a refusal or a fault is an exception; there, a status.
#pragma once

#include <devicehub/plugin.h>

#include <exception>

#include "acl.h"

// Marks what devicehub_npu/library.py looks up.
#define NPU_EXPORT extern "C" __attribute__((visibility("default")))

namespace npu {

// Its reason is the thread's message, unless the core itself reported the status.
struct Stop {
  dh_status status;
};

const char* message(void* context = nullptr);

[[noreturn, gnu::format(printf, 2, 3)]] void stop(dh_status status, const char* format, ...);

// Gives the failed call's name with CANN's own account of it.
[[noreturn]] void stop_for_cann(dh_status status, acl::Status code, const char* call,
                                const char* phase = "");

// CANN piles up the texts of failures until they are read.
void forget_cann_message();

inline void check(acl::Status code, const char* call) {
  if (code != acl::kSuccess) [[unlikely]] {
    stop_for_cann(code == acl::kAllocationFailed ? DH_OUT_OF_MEMORY : DH_FAILED, code, call);
  }
}

inline void check_core(dh_status status) {
  if (status != DH_OK) [[unlikely]] {
    throw Stop{status};
  }
}

inline void decline_if(bool condition, const char* reason) {
  if (condition) [[unlikely]] {
    stop(DH_DECLINED, "%s", reason);
  }
}

dh_status status_of_current_exception() noexcept;

template <class Body>
dh_status guarded(Body&& body) noexcept {
  try {
    body();
    return DH_OK;
  } catch (...) {
    return status_of_current_exception();
  }
}

}  // namespace npu
