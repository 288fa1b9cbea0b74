// Large allocations take host memory only where they are written. Serving software gives most of a
// card to a cache, zeroes that, and uses little of it.
#pragma once

#include <cstddef>

namespace emulator {

constexpr size_t kLargeAllocation = 64 << 20;

// Pages that read as poison, for munmap to free.
void* mapPoisoned(size_t bytes);
// Zeroes at least a page's worth of them, and gives back to the host those that the bytes cover.
void discard(char* start, size_t bytes);
// For a kernel: does that if the bytes are many and no other process maps them, and tells whether.
bool zeroLazily(void* host_address, size_t bytes);

}  // namespace emulator
