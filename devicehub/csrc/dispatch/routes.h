// Counting the route of every call, and the user's policy on the CPU route.
#pragma once

#include <functional>

#include "calls/operator.h"
#include "runtime/thread_state.h"

namespace devicehub {

[[gnu::always_inline]] inline void count_route(Operator& op, Route route) {
  op.counts[static_cast<int>(route)].fetch_add(1, std::memory_order_relaxed);
  thread_state.worst_route = std::max(thread_state.worst_route, static_cast<int>(route));
  if (Recorder* recorder = thread_state.recorder) [[unlikely]] {
    recorder->routed(op, route);
  }
}

enum class FallbackPolicy { kWarn, kError, kAllow };

// `report(operator, reason)` warns or raises.
using FallbackReport = std::function<void(const std::string&, const std::string&)>;
void set_fallback_policy(FallbackPolicy policy, FallbackReport report);
FallbackPolicy fallback_policy();

// Raises if the policy forbids the CPU; otherwise counts the call.
void note_fallback(Operator& op, const std::string& reason);

std::string last_fallback_reason(const Operator& op);
const std::string& last_fallback_reason_on_thread();

}  // namespace devicehub
