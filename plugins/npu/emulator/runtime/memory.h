// Device memory is host memory whose addresses carry a tag bit, so that the host faults on them.
#pragma once

#include "runtime/device.h"

namespace emulator {

constexpr uintptr_t kDeviceTag = uintptr_t{1} << 54;
// NaN in every floating-point type, and out of range as an unsigned index.
constexpr int kPoison = 0xff;

inline bool onDevice(const void* address) {
  return reinterpret_cast<uintptr_t>(address) & kDeviceTag;
}

// Where work on `card` finds these bytes. They must lie in one live allocation of that card or of
// an enabled peer. The caller holds the runtime's lock.
char* reach(const Device& card, const void* address, size_t bytes);

struct Usage {
  int64_t allocations = 0, bytes = 0;
};
// Of all cards' memory, or of pinned memory. The caller holds the runtime's lock.
Usage usage(bool on_device);

}  // namespace emulator
