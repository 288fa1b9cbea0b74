#pragma once

#include <atomic>
#include <mutex>

namespace emulator {

// If set, it takes the runtime's lock for a thread that finds another holding it.
extern std::atomic<void (*)(std::mutex&)> take_contended_lock;

}  // namespace emulator
