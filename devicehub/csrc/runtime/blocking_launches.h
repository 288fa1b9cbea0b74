// A mode for debugging, in which the host waits for each kernel and copy, so that a failure is
// raised by the call that caused it.
#pragma once

#include "runtime/streams.h"

namespace devicehub {

[[gnu::always_inline]] inline void wait_if_blocking(const char* name, Stream stream) {
  if (!backend.blocking_launches.load(std::memory_order_relaxed) || stream.capture()) [[likely]] {
    return;
  }
  try {
    stream.synchronize();
  } catch (c10::Error& error) {
    TORCH_RETHROW(error, "in ", name);
  }
}

}  // namespace devicehub
