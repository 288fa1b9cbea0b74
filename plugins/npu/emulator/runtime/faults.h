// Fault injection: the Nth event of one kind fails.
#pragma once

#include <atomic>
#include <string_view>

namespace emulator {

extern std::atomic<bool> fault_armed;

// "KIND:N". The kinds are call, allocation, copy, launch, sync, kernel, card, and functions' names.
void armFault(std::string_view fault);

// Counts a call of this function, or with "kernel" a kernel that runs, and throws if it is the Nth.
void countTowardsFault(std::string_view event);

inline void mayFail(const char* event) {
  if (fault_armed.load(std::memory_order_relaxed)) [[unlikely]]
    countTowardsFault(event);
}

}  // namespace emulator
