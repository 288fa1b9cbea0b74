// The edge of the library: what happens around every call that a client makes.
#pragma once

#include <chrono>

#include "runtime/error.h"
#include "runtime/faults.h"
#include "runtime/settings.h"

#define ACL_API extern "C" __attribute__((visibility("default")))

namespace emulator {

// Turns the exception in flight into a status, and its text into this thread's recent error.
Status report(const char* call) noexcept;

inline bool tracing() { return !settings.trace.empty(); }
// Adds JSON members to the trace line of the call that this thread is in.
void traceMembers(const std::string& members);
void traceCall(const char* call, Status status) noexcept;
int traceFile();
std::string jsonString(std::string_view raw);

// As `api`, but no fault is injected.
template <class Body>
Status reported(const char* call, Body body) noexcept {
  Status status = kSuccess;
  try {
    body();
  } catch (...) {
    status = report(call);
  }
  if (tracing()) [[unlikely]] {
    traceCall(call, status);
  }
  return status;
}

template <class Body>
Status api(const char* call, Body body) noexcept {
  return reported(call, [&] { mayFail(call), body(); });
}

// For the calls that return a handle, or null.
template <class Body>
auto apiHandle(const char* call, Body body) noexcept {
  decltype(body()) handle = nullptr;
  api(call, [&] { handle = body(); });
  return handle;
}

// The model behind kernels=costed.
constexpr std::chrono::microseconds kPlanCost{25}, kLaunchCost{5}, kBlockingCopyCost{20};
// Measured in CANN's own libnnopbase: a hit in its cache, with fresh descriptors, and what a
// repeatable executor's launch takes more when it has no launch record.
constexpr std::chrono::nanoseconds kCachedPlanCost{770}, kRebuildCost{460};
// A third of what it takes there to rebind an addition's three tensors and launch it.
constexpr std::chrono::nanoseconds kRebindCost{40};

inline void spend(std::chrono::nanoseconds cost) {
  if (settings.kernels != Kernels::kCosted) return;
  const auto end = std::chrono::steady_clock::now() + cost;
  while (std::chrono::steady_clock::now() < end) {
  }
}

}  // namespace emulator
