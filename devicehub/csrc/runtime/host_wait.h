// What happens around each wait of the host for the device.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <exception>

namespace devicehub {

// Runs Python's signal handlers, and throws what they raise. Without it nothing is polled.
inline void (*check_signals)() = nullptr;

// Whether the latest wait was ended by a signal.
inline std::atomic<bool> wait_interrupted = false;

// No signal can end a plugin's own wait, so the main thread first polls until that will be short.
void poll_until(c10::function_ref<bool()> done);

// A stream that waits for failed work on another carries on with whatever the memory holds. So
// whoever queues such work gets to raise each time the host has waited, before it reads a result.
inline std::atomic<void (*)()> host_wait_check = nullptr;

// For a failure that a wait has found where it cannot be raised, as in a destructor.
void raise_at_next_wait(std::exception_ptr failure);

void after_host_wait();

// As CUDA's: 1 warns of each call that makes the host wait for a stream, and 2 refuses it.
inline std::atomic<int> sync_debug_mode = 0;
void report_sync(const char* what);
inline void note_sync(const char* what) {
  if (sync_debug_mode.load(std::memory_order_relaxed)) [[unlikely]] {
    report_sync(what);
  }
}

}  // namespace devicehub
