// Fault injection: the Nth event of one kind fails.
#pragma once

#include <atomic>
#include <string_view>

namespace emulator {

extern std::atomic<bool> fault_armed;

// "KIND:N", or "KIND:N+" for the Nth and all that follow.
void armFault(std::string_view fault);

// Counts a call of this function, or a run of its kernel, and throws if that is to fail.
void countTowardsFault(const char* function, bool as_kernel);

inline void mayFail(const char* function, bool as_kernel = false) {
  if (fault_armed.load(std::memory_order_relaxed)) [[unlikely]]
    countTowardsFault(function, as_kernel);
}

}  // namespace emulator
