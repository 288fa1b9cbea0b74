// Asking torch's CPU kernels whether a call is valid, where only they know.
#pragma once

#include "calls/call.h"

namespace devicehub {

// For asking the CPU a question that the program has not asked.
class WithoutWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

// Whether the CPU's kernel raises for tensors of zeros in the call's shapes.
bool cpu_refuses_zeros(const Call& call);

}  // namespace devicehub
