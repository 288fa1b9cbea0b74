#include "runtime/faults.h"

#include <cstdlib>
#include <mutex>

#include "runtime/api.h"

namespace emulator {
namespace {

std::mutex fault_mutex;
char kind[64];
uint64_t remaining = 0;

std::string_view kindOf(std::string_view event) {
  if (event.starts_with("aclrtMalloc")) return "allocation";
  if (event.starts_with("aclrtMemcpy")) return "copy";
  if (event.starts_with("aclrtSynchronize")) return "sync";
  if (event == "aclnnInit" || event == "aclnnFinalize" || event.ends_with("GetWorkspaceSize") ||
      event.ends_with("SizeAndFormat")) {
    return {};
  }
  return event.starts_with("aclnn") ? "launch" : "";
}

}  // namespace

std::atomic<bool> fault_armed = false;

void armFault(std::string_view fault) {
  const std::string name(fault.substr(0, fault.find(':')));
  const std::string count(fault.substr(std::min(fault.size(), name.size() + 1)));
  bool known = name.starts_with("acl") || name.starts_with("Hccl");
  for (const char* each : {"call", "allocation", "copy", "launch", "sync", "kernel", "card"}) {
    known |= name == each;
  }
  const uint64_t nth =
      count.find_first_not_of("0123456789") == count.npos ? std::atoll(count.c_str()) : 0;
  require(known && name.size() < sizeof kind && nth > 0, kBadArgument,
          "expected KIND:N, with N from 1 and a KIND of call, allocation, copy, launch, sync, "
          "kernel, card or a function's name");
  const std::lock_guard lock(fault_mutex);
  kind[name.copy(kind, name.size())] = 0;
  remaining = nth;
  fault_armed = true;
}

void countTowardsFault(std::string_view event) {
  const std::lock_guard lock(fault_mutex);
  const std::string_view wanted = kind;
  if (wanted == "card") {
    // It is lost at the Nth launch, and stays lost.
    if (remaining > 0 && kindOf(event) == "launch") --remaining;
    require(remaining > 0 || !(event.starts_with("aclrt") || kindOf(event) == "launch"), kInternal,
            "injected fault: the card is lost");
    return;
  }
  const bool counts =
      wanted == event || wanted == kindOf(event) || (wanted == "call" && event != "kernel");
  if (!counts || --remaining > 0) return;
  fault_armed = false;
  fail(kindOf(event) == "allocation" ? kOutOfMemory : kInternal, "injected fault");
}

// Not CANN's: lets a test arm one fault after another in a process. Null disarms, and tells
// whether a fault was still to come.
ACL_API int devicehubEmulatorFail(const char* fault) {
  const bool pending = fault_armed.exchange(false);
  if (!fault) return pending;
  return api(__func__, [&] { armFault(fault); });
}

}  // namespace emulator
