// Asking torch's CPU kernels whether a call is valid, where only they know.
#pragma once

#include "calls/call.h"

namespace devicehub {

// For asking the CPU a question that the program has not asked.
class WithoutWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

// For a call that has nothing to compute, such as one with an index into nothing.
bool cpu_refuses_empty_call(const Call& call);

// For an elementwise call with a destination of another dtype, which most operators cast to and
// some refuse, or with a number outside a tensor's range, which some wrap and some refuse.
bool cpu_refuses_dtypes(const Call& call, const Results& results);

}  // namespace devicehub
