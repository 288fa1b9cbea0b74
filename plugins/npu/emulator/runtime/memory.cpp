#include "runtime/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "runtime/pages.h"
#include "runtime/sanitizer.h"

namespace emulator {
namespace {

constexpr size_t kAlignment = 64, kHugePage = 2 << 20;
constexpr size_t kMostQuarantined = 1024, kMostQuarantinedBytes = size_t{4} << 30;

struct Allocation {
  size_t bytes;
  int owner;
  // In quarantine: the sanitizer keeps its addresses from being handed out again.
  bool freed = false;
  bool exported = false, imported = false;
  bool registered = false;  // the client's own memory, which it has had pinned
};

struct Writer {
  size_t bytes;
  const char* name;
};

// Device and pinned memory, by the address that the client knows.
auto& allocations = *new std::map<const char*, Allocation>;
auto& writers = *new std::map<const char*, Writer>;
auto& quarantine = *new std::deque<const char*>;
size_t quarantined_bytes = 0;

size_t roundUp(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// The entry whose range holds the address, or null.
template <class Range>
const std::pair<const char* const, Range>* find(const std::map<const char*, Range>& ranges,
                                                const void* address) {
  auto found = ranges.upper_bound(static_cast<const char*>(address));
  if (found == ranges.begin()) return nullptr;
  --found;
  const size_t offset = static_cast<const char*>(address) - found->first;
  return offset < found->second.bytes ? &*found : nullptr;
}

void forgetWriters(const char* start, size_t bytes) {
  writers.erase(writers.lower_bound(start), writers.lower_bound(start + bytes));
}

bool isLarge(size_t bytes, int owner) { return owner != kPinned && bytes >= kLargeAllocation; }

void giveToHost(const char* address) {
  const Allocation allocation = allocations.at(address);
  forget(address);
  if (isLarge(allocation.bytes, allocation.owner)) {
    munmap(untagged(address), allocation.bytes);
  } else {
    std::free(untagged(address));
  }
}

// Only the addresses are kept: the pages go back to the system.
void putInQuarantine(const char* address, Allocation& allocation) {
  const size_t page = getpagesize();
  const auto start = reinterpret_cast<uintptr_t>(untagged(address));
  const uintptr_t first = roundUp(start, page), last = (start + allocation.bytes) / page * page;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
  allocation.freed = true;
  quarantine.push_back(address);
  quarantined_bytes += allocation.bytes;
  while (quarantine.size() > kMostQuarantined || quarantined_bytes > kMostQuarantinedBytes) {
    quarantined_bytes -= allocations.at(quarantine.front()).bytes;
    giveToHost(quarantine.front());
    quarantine.pop_front();
  }
}

void* takeFromHeap(size_t bytes, int owner) {
  void* memory = nullptr;
  const bool huge = bytes >= kHugePage;
  // Device memory has its pages to itself, so that they can be exported.
  const size_t unit = owner == kPinned ? kAlignment : getpagesize();
  require(
      posix_memalign(&memory, huge ? kHugePage : unit, std::max(bytes, roundUp(bytes, unit))) == 0,
      kOutOfMemory, "the host has no room for ", bytes, " bytes");
  if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
  if (settings.computes()) std::memset(memory, kPoison, bytes);
  return memory;
}

void* allocate(size_t bytes, int owner) {
  require(bytes > 0, kBadArgument, "the size is 0");
  void* memory = isLarge(bytes, owner) ? mapPoisoned(bytes) : takeFromHeap(bytes, owner);
  char* address = static_cast<char*>(memory) + (owner == kPinned ? 0 : kDeviceTag);
  allocations[address] = {bytes, owner};
  if (tracing()) traceMembers(text("\"bytes\":", bytes));
  return address;
}

void* allocateOnCard(size_t bytes, size_t padding) {
  const auto lock = lockRuntime();
  Device& card = currentDevice();
  require(bytes > 0, kBadArgument, "the size is 0");
  const size_t left = settings.memory - card.allocated, padded = roundUp(bytes, 32) + padding;
  require(bytes <= left && padded <= left, kOutOfMemory, "card ", card.id, " has ", left,
          " bytes free, not ", bytes);
  void* address = allocate(padded, card.id);
  card.allocated += padded;
  return address;
}

// Waits for no stream: queued work that still uses the memory faults when it runs.
void release(void* address, bool from_device) {
  const auto lock = lockRuntime();
  const auto found = allocations.find(static_cast<char*>(address));
  require(found != allocations.end() && !found->second.freed && !found->second.registered &&
              onDevice(address) == from_device,
          kBadArgument, address, " is not the start of a live ", from_device ? "device" : "pinned",
          " allocation");
  auto& [start, allocation] = *found;
  require(!allocation.exported && !allocation.imported, kBadArgument, address,
          " is shared between processes, which aclrtIpcMemClose ends");
  sanitizeOnHost(from_device ? "aclrtFree" : "aclrtFreeHost", {{start, allocation.bytes, true}});
  if (from_device) device(allocation.owner).allocated -= allocation.bytes;
  settings.sanitize ? putInQuarantine(start, allocation) : giveToHost(start);
}

}  // namespace

std::optional<Misuse> misuseOf(const void* address, size_t bytes) {
  if (bytes == 0) return {};
  const auto* found = find(allocations, address);
  if (!found && !onDevice(address)) return {};
  const size_t offset = found ? static_cast<const char*>(address) - found->first : 0;
  if (found && !found->second.freed && bytes <= found->second.bytes - offset) return {};

  const std::string memory = text("the ", bytes, " bytes at ", address);
  if (!found) return Misuse{"bad address", text(memory, ", which no live allocation holds")};
  const auto* writer = find(writers, address);
  const std::string history = writer ? text("; ", writer->second.name, " wrote there last") : "";
  if (found->second.freed) {
    return Misuse{"use after free", text(memory, ", which have been freed", history)};
  }
  return Misuse{"out of bounds", text(memory, ", but their allocation ends after ",
                                      found->second.bytes - offset, history)};
}

int ownerOf(const char* user, const void* address, size_t bytes) {
  if (const auto misuse = misuseOf(address, bytes)) {
    const std::string finding = text(misuse->kind, ": ", user, " uses ", misuse->memory);
    if (settings.sanitize) reportFinding(finding, kBadArgument);
    fail(kBadArgument, finding);
  }
  const auto* found = find(allocations, address);
  return found ? found->second.owner : kPageable;
}

char* reach(const char* user, const Device& card, const void* address, size_t bytes) {
  const int owner = ownerOf(user, address, bytes);
  require(owner == card.id || (owner >= 0 && card.peers[owner]), kBadArgument, address,
          " is not memory of card ", card.id);
  return untagged(address);
}

bool zeroLazily(void* host_address, size_t bytes) {
  if (bytes < kLargeAllocation) return false;
  auto* start = static_cast<char*>(host_address);
  const auto* found = find(allocations, start + kDeviceTag);
  if (!found || found->second.exported || found->second.imported) return false;
  discard(start, bytes);
  return true;
}

void noteWriter(const void* address, size_t bytes, const char* name) {
  if (bytes == 0 || !find(allocations, address)) return;
  forgetWriters(static_cast<const char*>(address), bytes);
  writers[static_cast<const char*>(address)] = {bytes, name};
}

std::span<char> setExported(const void* address, bool exported) {
  const char* start = find(allocations, address)->first;
  Allocation& allocation = allocations.at(start);
  require(!allocation.imported, kBadArgument, "imported memory cannot be exported");
  require(allocation.exported != exported, kInternal,
          "a second export of one allocation is not emulated");
  allocation.exported = exported;
  return {untagged(start), roundUp(allocation.bytes, getpagesize())};
}

void* addImport(char* memory, size_t bytes, int card) {
  allocations[memory + kDeviceTag] = {.bytes = bytes, .owner = card, .imported = true};
  return memory + kDeviceTag;
}

void forget(const void* address) {
  const auto* start = static_cast<const char*>(address);
  forgetWriters(start, allocations.extract(start).mapped().bytes);
}

Usage usage(bool on_device) {
  Usage total;
  for (const auto& [address, allocation] : allocations) {
    if (allocation.freed || onDevice(address) != on_device) continue;
    ++total.allocations;
    total.bytes += allocation.bytes;
  }
  return total;
}

ACL_API int aclrtMalloc(void** address, size_t bytes, int /*policy*/) {
  return api(__func__, [&] { pointee(address) = nullptr, *address = allocateOnCard(bytes, 32); });
}

ACL_API int aclrtMallocAlign32(void** address, size_t bytes, int /*policy*/) {
  return api(__func__, [&] { pointee(address) = nullptr, *address = allocateOnCard(bytes, 0); });
}

ACL_API int aclrtMallocHost(void** address, size_t bytes) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    currentDevice();
    pointee(address) = nullptr, *address = allocate(bytes, kPinned);
  });
}

ACL_API int aclrtFree(void* address) {
  return api(__func__, [&] { release(address, true); });
}

ACL_API int aclrtFreeHost(void* address) {
  return api(__func__, [&] { release(address, false); });
}

ACL_API int aclrtHostRegisterV2(void* address, uint64_t bytes, uint32_t flags) {
  return api(__func__, [&] {
    constexpr uint32_t kMapped = 2, kPin = 0x10000000;
    require(address && bytes > 0 && !onDevice(address), kBadArgument, "that is not host memory");
    require(flags && !(flags & ~(kMapped | kPin)), kUnsupported, "flags ", flags,
            " are not emulated");
    const auto lock = lockRuntime();
    currentDevice();
    const auto* start = static_cast<const char*>(address);
    const auto next = allocations.lower_bound(start);
    require(
        !find(allocations, start) && (next == allocations.end() || next->first >= start + bytes),
        kBadArgument, "some of the memory at ", address, " is pinned already");
    allocations[start] = {.bytes = bytes, .owner = kPinned, .registered = true};
  });
}

ACL_API int aclrtHostUnregister(void* address) {
  const char* call = __func__;
  return api(call, [&] {
    const auto lock = lockRuntime();
    const auto* found = find(allocations, address);
    require(found && found->first == address && found->second.registered, kBadArgument, address,
            " is not the start of registered memory");
    sanitizeOnHost(call, {{address, found->second.bytes, true}});
    forget(address);
  });
}

ACL_API int aclrtGetMemInfo(int /*kind*/, size_t* free, size_t* total) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    pointee(free) = settings.memory - currentDevice().allocated;
    pointee(total) = settings.memory;
  });
}

struct PointerAttributes {
  enum class Location : int { kPinned, kDevice, kPageable };
  uint32_t card;
  Location location;
  uint32_t page_size;
  uint32_t reserved[4];
};

ACL_API int aclrtPointerGetAttributes(const void* address, PointerAttributes* attributes) {
  return api(__func__, [&] {
    using Location = PointerAttributes::Location;
    const auto lock = lockRuntime();
    const auto* found = find(allocations, address);
    const int owner = found && !found->second.freed ? found->second.owner : kPageable;
    pointee(attributes) = {0, owner == kPinned ? Location::kPinned : Location::kPageable, 4096, {}};
    if (owner >= 0) *attributes = {static_cast<uint32_t>(owner), Location::kDevice, kHugePage, {}};
  });
}

}  // namespace emulator
