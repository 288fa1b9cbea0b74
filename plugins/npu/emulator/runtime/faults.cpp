#include "runtime/faults.h"

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "runtime/device.h"

namespace emulator {
namespace {

constexpr std::string_view kKinds[] = {"call", "allocation", "copy",   "launch",
                                       "sync", "release",    "kernel", "card"};

struct Fault {
  std::string kind;
  uint64_t remaining = 0;
  bool lasts = false;
  // The first function that it failed.
  const char* hit = nullptr;
};

std::mutex fault_mutex;
auto& fault = *new Fault;

std::string_view kindOf(std::string_view function) {
  if (function.starts_with("aclrtMalloc")) return "allocation";
  if (function.starts_with("aclrtMemcpy")) return "copy";
  if (function.starts_with("aclrtSynchronize")) return "sync";
  if (function.starts_with("aclrtFree") || function.find("Destroy") != function.npos) {
    return "release";
  }
  if (function == "aclnnInit" || function == "aclnnFinalize" ||
      function.ends_with("GetWorkspaceSize") || function.ends_with("SizeAndFormat")) {
    return {};
  }
  return function.starts_with("aclnn") || function == "aclmdlRIExecuteAsync" ? "launch" : "";
}

bool counts(std::string_view function, bool as_kernel) {
  if (as_kernel) return fault.kind == "kernel";
  const std::string_view kind = kindOf(function);
  // A client can do nothing about a release that fails, and would seem to leak.
  if (fault.kind == "call") return kind != "release";
  if (fault.kind == "card") return kind == "launch";
  return fault.kind == kind || fault.kind == function;
}

// "KIND:N", or "KIND:N+" for the Nth and all that follow.
void armFault(std::string_view wanted) {
  Fault next{.kind = std::string(wanted.substr(0, wanted.find(':'))),
             .lasts = wanted.ends_with('+')};
  const char* digits = wanted.data() + std::min(wanted.size(), next.kind.size() + 1);
  const char* end = std::max(digits, wanted.data() + wanted.size() - next.lasts);
  const bool known = std::ranges::count(kKinds, next.kind) || next.kind.starts_with("acl") ||
                     next.kind.starts_with("Hccl");
  if (!known || std::from_chars(digits, end, next.remaining).ptr != end || next.remaining == 0) {
    std::string kinds;
    for (const std::string_view kind : kKinds) kinds += text(kind, ", ");
    fail(kBadArgument, "'", wanted, "' is not KIND:N or KIND:N+, with N from 1 and a KIND of ",
         kinds, "or a function's name");
  }
  const std::lock_guard lock(fault_mutex);
  fault = std::move(next);
  fault_armed = true;
}

// Or a misspelt function would look like a fault that the program survived.
void warnIfUnmet() {
  if (fault.hit) return;
  std::fprintf(stderr, "emulator: the fault %s never happened in this process\n",
               settings.fail.c_str());
}

}  // namespace

std::atomic<bool> fault_armed = false;

void armFaultOfSettings() {
  // If this throws, the next call tries again.
  [[maybe_unused]] static const bool armed =
      !settings.fail.empty() && (armFault(settings.fail), std::atexit(warnIfUnmet) == 0);
}

void countTowardsFault(const char* function, bool as_kernel) {
  const std::lock_guard lock(fault_mutex);
  // Another thread may have met the fault since this one saw it armed.
  if (!fault_armed || !counts(function, as_kernel)) return;
  if (!fault.hit && --fault.remaining > 0) return;
  if (!fault.hit) fault.hit = function;
  fault_armed = fault.lasts;
  if (fault.kind == "card") loseCurrentCard();
  fail(kindOf(function) == "allocation" ? kOutOfMemory : kInternal, "injected fault");
}

// Not CANN's: lets a test arm one fault after another in a process. Null only disarms. Either way,
// lost cards come back.
ACL_API int devicehubEmulatorFail(const char* wanted) {
  return reported(__func__, [&] {
    fault_armed = false;
    recoverCards();
    if (wanted) armFault(wanted);
  });
}

// Not CANN's: the function that the last fault to be armed has failed, or null.
ACL_API const char* devicehubEmulatorFailed() {
  const std::lock_guard lock(fault_mutex);
  return fault.hit;
}

}  // namespace emulator
