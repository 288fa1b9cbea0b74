// Finds memory that two streams, or a stream and the host, use with nothing to order them. It goes
// by what was waited for and not by what happened to run first, so it finds a race every time.
// All of this needs the runtime's lock, and does nothing unless the settings ask for it.
#pragma once

#include <map>

#include "runtime/stream.h"

namespace emulator {

struct Access {
  const void* address;
  size_t bytes;
  bool writes;
  // False for a view with gaps, which another may interleave with.
  bool dense = true;
};

// For each stream's id, how many of its tasks are known to have finished.
using Clock = std::map<int, uint64_t>;

// Notes what a task is about to touch, and throws if that races. A null stream is the host.
void checkRaces(const Stream* stream, const char* name, std::span<const Access> accesses);

// What has finished once the stream's work so far has.
Clock clockOf(const Stream& stream);
void orderAfter(const Stream* waiter, const Clock& clock);

}  // namespace emulator
