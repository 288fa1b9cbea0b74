#include "runtime/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "runtime/graph.h"
#include "runtime/sanitizer.h"

namespace emulator {
namespace {

constexpr int kHost = -1;
constexpr size_t kAlignment = 64, kHugePage = 2 << 20;

struct Allocation {
  size_t bytes;
  int card;
};

// Device and pinned memory, by the address that the client knows.
auto& allocations = *new std::map<const char*, Allocation>;

char* withTag(const void* address, bool tagged) {
  const uintptr_t plain = reinterpret_cast<uintptr_t>(address) & ~kDeviceTag;
  return reinterpret_cast<char*>(tagged ? plain | kDeviceTag : plain);
}

size_t roundUp(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

const Allocation* find(const void* address, size_t bytes) {
  const char* start = static_cast<const char*>(address);
  auto found = allocations.upper_bound(start);
  if (found == allocations.begin()) return nullptr;
  --found;
  const size_t offset = start - found->first, size = found->second.bytes;
  return offset < size && bytes <= size - offset ? &found->second : nullptr;
}

void* allocate(size_t bytes, int card) {
  require(bytes > 0, kBadArgument, "the size is 0");
  void* memory = nullptr;
  const bool huge = bytes >= kHugePage;
  require(posix_memalign(&memory, huge ? kHugePage : kAlignment, bytes) == 0, kOutOfMemory,
          "the host has no room for ", bytes, " bytes");
  if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
  if (settings.computes()) std::memset(memory, kPoison, bytes);
  char* address = withTag(memory, card != kHost);
  allocations[address] = {bytes, card};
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
  require(found != allocations.end() && onDevice(address) == from_device, kBadArgument, address,
          " is not the start of a live ", from_device ? "device" : "pinned", " allocation");
  checkRaces(nullptr, from_device ? "aclrtFree" : "aclrtFreeHost",
             {{{address, found->second.bytes, true}}});
  if (from_device) device(found->second.card).allocated -= found->second.bytes;
  allocations.erase(found);
  std::free(withTag(address, false));
}

const Allocation& allocationOf(const void* address, size_t bytes) {
  const Allocation* allocation = find(address, bytes);
  require(allocation, kBadArgument, "no live allocation holds the ", bytes, " bytes at ", address);
  return *allocation;
}

void checkSize(const void* address, size_t capacity, size_t bytes) {
  require(bytes <= capacity, kBadArgument, bytes, " bytes do not fit into ", capacity);
  require(address || bytes == 0, kBadArgument, "the destination is null");
  if (tracing()) traceMembers(text("\"bytes\":", bytes));
}

// Either end may be pageable host memory, which nothing can be known about.
void checkCopy(void* to, size_t capacity, const void* from, size_t bytes) {
  checkSize(to, capacity, bytes);
  if (tracing()) {
    traceMembers(text("\"from\":", onDevice(from) ? "\"device\"" : "\"host\"",
                      ",\"to\":", onDevice(to) ? "\"device\"" : "\"host\""));
  }
  if (bytes == 0) return;
  require(from, kBadArgument, "the source is null");
  const int target = onDevice(to) ? allocationOf(to, bytes).card : kHost;
  const int source = onDevice(from) ? allocationOf(from, bytes).card : kHost;
  if (target == kHost || source == kHost || target == source) return;
  require(device(source).peers[target] || device(target).peers[source], kBadArgument,
          "peer access between cards ", source, " and ", target, " is not enabled");
}

void checkCopyRaces(const Stream* stream, const char* name, void* to, const void* from,
                    size_t bytes) {
  checkRaces(stream, name, {{{to, bytes, true}, {from, bytes, false}}});
}

void copy(void* to, const void* from, size_t bytes) {
  if (bytes > 0) std::memmove(withTag(to, false), withTag(from, false), bytes);
}

void copyOnStream(void* to, size_t capacity, const void* from, size_t bytes, Stream* handle) {
  const auto lock = lockRuntime();
  Stream& stream = currentStream(handle);
  checkCopy(to, capacity, from, bytes);
  if (bytes == 0) return;
  require(onDevice(to) || onDevice(from), kUnsupported, "host to host copies cannot be queued");
  if (find(to, bytes) && find(from, bytes)) {
    spend(kLaunchCost);
    checkCopyRaces(&stream, "aclrtMemcpyAsync", to, from, bytes);
    enqueue(stream, "aclrtMemcpyAsync", [=] {
      allocationOf(to, bytes), allocationOf(from, bytes);
      copy(to, from, bytes);
    });
  } else {
    spend(kBlockingCopyCost);
    synchronize(stream);
    checkCopyRaces(nullptr, "aclrtMemcpyAsync", to, from, bytes);
    copy(to, from, bytes);
  }
}

}  // namespace

char* reach(const Device& card, const void* address, size_t bytes) {
  const int owner = allocationOf(address, bytes).card;
  require(owner == card.id || (owner != kHost && card.peers[owner]), kBadArgument, address,
          " is not memory of card ", card.id);
  return withTag(address, false);
}

Usage usage(bool on_device) {
  Usage total;
  for (const auto& [address, allocation] : allocations) {
    if (onDevice(address) == on_device) ++total.allocations, total.bytes += allocation.bytes;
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
    pointee(address) = nullptr, *address = allocate(bytes, kHost);
  });
}

ACL_API int aclrtFree(void* address) {
  return api(__func__, [&] { release(address, true); });
}

ACL_API int aclrtFreeHost(void* address) {
  return api(__func__, [&] { release(address, false); });
}

ACL_API int aclrtGetMemInfo(int /*kind*/, size_t* free, size_t* total) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    pointee(free) = settings.memory - currentDevice().allocated;
    pointee(total) = settings.memory;
  });
}

struct PointerAttributes {
  enum Location : int { kPinned, kDevice, kPageable };
  uint32_t card;
  Location location;
  uint32_t page_size;
  uint32_t reserved[4];
};

ACL_API int aclrtPointerGetAttributes(const void* address, PointerAttributes* attributes) {
  return api(__func__, [&] {
    using enum PointerAttributes::Location;
    const auto lock = lockRuntime();
    const Allocation* allocation = find(address, 1);
    pointee(attributes) = {0, allocation ? kPinned : kPageable, 4096, {}};
    if (allocation && allocation->card != kHost) {
      *attributes = {static_cast<uint32_t>(allocation->card), kDevice, kHugePage, {}};
    }
  });
}

ACL_API int aclrtMemcpy(void* to, size_t capacity, const void* from, size_t bytes, int /*kind*/) {
  return api(__func__, [&] {
    spend(kBlockingCopyCost);
    const auto lock = lockRuntime();
    currentDevice();
    requireBlockingAllowed();
    require(!kernelsWereAbandoned(), kInternal, "the process is exiting, and kernels have stopped");
    checkCopy(to, capacity, from, bytes);
    checkCopyRaces(nullptr, "aclrtMemcpy", to, from, bytes);
    copy(to, from, bytes);
  });
}

ACL_API int aclrtMemcpyAsync(void* to, size_t capacity, const void* from, size_t bytes,
                             int /*kind*/, Stream* stream) {
  return api(__func__, [&] { copyOnStream(to, capacity, from, bytes, stream); });
}

ACL_API int aclrtMemcpyAsyncWithCondition(void* to, size_t capacity, const void* from, size_t bytes,
                                          int /*kind*/, Stream* stream) {
  return api(__func__, [&] { copyOnStream(to, capacity, from, bytes, stream); });
}

ACL_API int aclrtMemset(void* address, size_t capacity, int32_t value, size_t bytes) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    currentDevice();
    requireBlockingAllowed();
    checkSize(address, capacity, bytes);
    checkRaces(nullptr, "aclrtMemset", {{{address, bytes, true}}});
    allocationOf(address, bytes);
    std::memset(withTag(address, false), value, bytes);
  });
}

ACL_API int aclrtMemsetAsync(void* address, size_t capacity, int32_t value, size_t bytes,
                             Stream* stream) {
  return api(__func__, [&] {
    spend(kLaunchCost);
    const auto lock = lockRuntime();
    checkSize(address, capacity, bytes);
    allocationOf(address, bytes);
    Stream& own = currentStream(stream);
    checkRaces(&own, "aclrtMemsetAsync", {{{address, bytes, true}}});
    enqueue(own, "aclrtMemsetAsync", [=] {
      allocationOf(address, bytes);
      std::memset(withTag(address, false), value, bytes);
    });
  });
}

}  // namespace emulator
