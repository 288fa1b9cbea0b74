// The caching allocator for pinned host memory.
#pragma once

#include "runtime/streams.h"

namespace c10 {
struct Allocator;
}

namespace devicehub {

c10::Allocator* pinned_allocator();
void install_pinned_allocator();

bool is_pinned(const void* address);

// If the device can copy asynchronously at `address`, keeps that memory from being reused until
// the stream has done all that is queued when it is freed, and returns true.
bool hold_pinned(const void* address, Stream stream);

}  // namespace devicehub
