// Device memory is host memory whose addresses carry a tag bit, so that the host faults on them.
#pragma once

#include <optional>
#include <span>

#include "runtime/device.h"

namespace emulator {

constexpr uintptr_t kDeviceTag = uintptr_t{1} << 54;
// NaN in every floating-point type, and out of range as an unsigned index.
constexpr int kPoison = 0xff;

inline bool onDevice(const void* address) {
  return reinterpret_cast<uintptr_t>(address) & kDeviceTag;
}

inline char* untagged(const void* address) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(address) & ~kDeviceTag);
}

// All that follows needs the runtime's lock.

struct Misuse {
  const char* kind;
  // Describes the bytes, and what is wrong with them.
  std::string memory;
};
// Set unless the bytes are pageable host memory or lie in one live allocation.
std::optional<Misuse> misuseOf(const void* address, size_t bytes);
// For misuseOf to name.
void noteWriter(const void* address, size_t bytes, const char* name);

constexpr int kPinned = -1, kPageable = -2;
// A card's id, or one of those two. Throws on a misuse by the function `user`.
int ownerOf(const char* user, const void* address, size_t bytes);

// Where work on `card` finds these bytes. They must lie in one live allocation of that card or of
// an enabled peer.
char* reach(const char* user, const Device& card, const void* address, size_t bytes);

// Gives the pages of the allocation that holds the address. It cannot be freed while exported.
std::span<char> setExported(const void* address, bool exported);
// Makes another process's memory usable on a card, and gives the address for the client.
void* addImport(char* memory, size_t bytes, int card);
// Of an allocation, without freeing it.
void forget(const void* address);

struct Usage {
  int64_t allocations = 0, bytes = 0;
};
// Of all cards' memory, or of pinned memory.
Usage usage(bool on_device);

}  // namespace emulator
