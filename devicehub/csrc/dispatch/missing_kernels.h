// What the calls that no kernel takes cost, for the report of missing kernels.
#pragma once

#include <map>

#include "calls/call.h"

namespace devicehub {

// All the calls that one kernel would have served.
struct MissingKernel {
  uint64_t decomposed = 0;
  uint64_t fallback = 0;
  double seconds = 0;
  double longest = 0;
  std::string longest_call;
  std::string reason;           // of the longest call
  bool shapes_unknown = false;  // to the core, so the kernel must make its own outputs
};

void start_measuring_missing_kernels();
// By the operator to write the kernel for.
std::map<std::string, MissingKernel> stop_measuring_missing_kernels();

// Times an attempt to decompose a call, or its fallback, with the work that it queues. The calls
// inside it count towards this one. It does nothing unless missing kernels are being measured.
class MissingKernelTimer {
 public:
  MissingKernelTimer(const Call& call, const std::string& reason);
  ~MissingKernelTimer() noexcept(false);

 private:
  struct Running;
  Running* running_ = nullptr;
};

}  // namespace devicehub
