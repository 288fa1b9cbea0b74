// A stream that waits for failed work on another carries on with whatever the memory holds. So
// whoever queues such work gets to raise each time the host has waited, before it reads a result.
#pragma once

#include <atomic>

namespace devicehub {

inline std::atomic<void (*)()> host_wait_check = nullptr;

inline void after_host_wait() {
  if (const auto check = host_wait_check.load(std::memory_order_relaxed)) check();
}

}  // namespace devicehub
