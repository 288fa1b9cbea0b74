// The caching allocator for pinned host memory.
#pragma once

#include <c10/core/Allocator.h>

#include "runtime/streams.h"

namespace devicehub {

c10::Allocator* pinned_allocator();
void install_pinned_allocator();

struct PinnedStats {
  c10::CachingAllocator::Stat blocks, bytes;                // that the plugin has given
  c10::CachingAllocator::Stat active_blocks, active_bytes;  // those that are not cached
  c10::CachingAllocator::DurationStat allocating, freeing;  // in microseconds
};
PinnedStats pinned_stats();
void reset_pinned_stats(bool peaks);
void empty_pinned_cache();

bool is_pinned(const void* address);

// If the device can copy asynchronously at `address`, keeps that memory from being reused until
// the stream has done all that is queued when it is freed, and returns true.
bool hold_pinned(const void* address, Stream stream);

}  // namespace devicehub
