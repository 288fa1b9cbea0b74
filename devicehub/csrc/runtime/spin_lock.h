#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace devicehub {

// For a lock that is taken for every tensor and held for nanoseconds: it costs one atomic
// operation.
class SpinLock {
 public:
  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      wait();
    }
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  // Its holder may have lost its core, or be taking a snapshot.
  [[gnu::noinline]] void wait() {
    constexpr int kYields = 64;
    for (int tries = 0; held_.exchange(true, std::memory_order_acquire); ++tries)
      tries < kYields ? std::this_thread::yield()
                      : std::this_thread::sleep_for(std::chrono::microseconds(50));
  }

  std::atomic<bool> held_ = false;
};

}  // namespace devicehub
