// The one way by which bytes move to, from and within a card.
#pragma once

#include <cstring>

#include "runtime/blocking_launches.h"
#include "runtime/host_wait.h"
#include "runtime/timeline.h"

namespace devicehub {

// The running total of bytes copied to the host.
inline std::atomic<uint64_t> downloaded_bytes = 0;

inline void copy_bytes(void* to, const void* from, size_t bytes, dh_direction direction,
                       Stream stream, bool blocking) {
  if (bytes == 0) return;
  if (stream.capture_for_work() && blocking)
    stream.forbid_in_capture("A copy that the host waits for, as in .item() or .to(device),");
  if (direction == DH_TO_HOST) {
    downloaded_bytes += bytes;
    ++thread_state.observations;
  }
  if (Recorder* recorder = thread_state.recorder) [[unlikely]] {
    recorder->copied(to, from, bytes, direction, stream);
  }
  const auto& api = backend.allocator;
  constexpr const char* kNames[] = {"copy to the card", "copy to the host", "copy on the card"};
  if (blocking) note_sync(kNames[direction]);
  SpanTimer timer(kNames[direction], stream, true);
  if (api.host_addressable && !backend.asynchronous()) {
    std::memmove(to, from, bytes);
  } else {
    if (blocking) stream.poll();
    check(api.copy(api.table.context, stream.card, to, from, bytes, direction, stream.handle(),
                   blocking),
          api.table, "a copy");
    if (blocking && direction == DH_TO_HOST) stream.after_wait();
  }
  timer.launched();
  wait_if_blocking(kNames[direction], stream);
}

}  // namespace devicehub
