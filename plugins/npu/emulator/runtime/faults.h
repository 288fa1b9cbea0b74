// Fault injection: the Nth event of one kind fails.
#pragma once

#include <atomic>

namespace emulator {

extern std::atomic<bool> fault_armed;

// Arms the fault that the settings ask for, if any, once.
void armFaultOfSettings();

// Counts a call of this function, or a run of its kernel, and throws if that is to fail.
void countTowardsFault(const char* function, bool as_kernel);

inline void mayFail(const char* function, bool as_kernel = false) {
  if (fault_armed.load(std::memory_order_relaxed)) [[unlikely]]
    countTowardsFault(function, as_kernel);
}

}  // namespace emulator
