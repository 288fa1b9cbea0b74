// The third route: torch's CPU kernel, on aliases of device memory or on copies of it.
#pragma once

#include "calls/call.h"

namespace devicehub {

// For a plugin whose own kernels are torch's CPU kernels.
void run_cpu_kernel(Call& call);

// Subject to the user's fallback policy.
void fall_back(Call& call, const std::string& reason);

}  // namespace devicehub
