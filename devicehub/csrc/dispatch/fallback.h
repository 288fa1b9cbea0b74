// The third route: torch's CPU kernel, on aliases of device memory or on copies of it.
#pragma once

#include "dispatch/call.h"

namespace devicehub {

// For asking the CPU a question that the program has not asked.
class WithoutWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

// Whether the CPU's kernel raises for tensors of zeros in the call's shapes.
bool cpu_refuses_zeros(const Call& call);

// For a plugin whose own kernels are torch's CPU kernels.
void run_cpu_kernel(Call& call);

// Subject to the user's fallback policy.
void fall_back(Call& call, const std::string& reason);

}  // namespace devicehub
