// Copies and memsets.
#include <cstring>

#include "runtime/graph.h"
#include "runtime/memory.h"
#include "runtime/sanitizer.h"

namespace emulator {
namespace {

void checkSize(const void* address, size_t capacity, size_t bytes) {
  require(bytes <= capacity, kBadArgument, bytes, " bytes do not fit into ", capacity);
  require(address || bytes == 0, kBadArgument, "the destination is null");
  if (tracing()) traceMembers(text("\"bytes\":", bytes));
}

// Either end may be pageable host memory, which nothing can be known about.
void checkCopy(const char* call, void* to, size_t capacity, const void* from, size_t bytes) {
  checkSize(to, capacity, bytes);
  if (tracing()) {
    traceMembers(text("\"from\":", onDevice(from) ? "\"device\"" : "\"host\"",
                      ",\"to\":", onDevice(to) ? "\"device\"" : "\"host\""));
  }
  if (bytes == 0) return;
  require(from, kBadArgument, "the source is null");
  const int target = ownerOf(call, to, bytes), source = ownerOf(call, from, bytes);
  if (target < 0 || source < 0 || target == source) return;
  require(device(source).peers[target] || device(target).peers[source], kBadArgument,
          "peer access between cards ", source, " and ", target, " is not enabled");
}

std::vector<Access> accessesOfCopy(void* to, const void* from, size_t bytes) {
  if (!settings.sanitize) return {};
  return {{to, bytes, true}, {from, bytes, false}};
}

void copy(void* to, const void* from, size_t bytes) {
  if (bytes > 0) std::memmove(untagged(to), untagged(from), bytes);
}

void copyAtOnce(const char* call, void* to, const void* from, size_t bytes) {
  for (const void* end : {static_cast<const void*>(to), from}) {
    if (bytes > 0 && onDevice(end)) catchUp(device(ownerOf(call, end, bytes)));
  }
  sanitizeOnHost(call, accessesOfCopy(to, from, bytes));
  copy(to, from, bytes);
}

size_t digestOf(const void* address, size_t bytes) {
  return std::hash<std::string_view>()({static_cast<const char*>(address), bytes});
}

void queueCopy(const char* call, void* to, const void* from, size_t bytes, Stream& stream) {
  // The host's own writes make no call, so they show only as a change in the bytes.
  std::optional<size_t> digest;
  if (settings.sanitize && !onDevice(from) && !stream.capture &&
      !isContended({from, bytes, false})) {
    digest = digestOf(from, bytes);
  }
  const auto work = [=] {
    require(ownerOf(call, to, bytes) != kPageable && ownerOf(call, from, bytes) != kPageable,
            kBadArgument, "its pinned memory has been freed");
    if (digest && digestOf(from, bytes) != *digest) {
      reportFinding(text("race: the host wrote pinned memory at ", from, " that ", call,
                         " reads, and did not wait for that"));
    }
    copy(to, from, bytes);
  };
  // A copy to or from the host stays as late as it can be, where a missing wait always shows.
  const bool on_cards = onDevice(to) && onDevice(from);
  enqueue(stream, {call, work, accessesOfCopy(to, from, bytes), on_cards ? always : never});
}

Status copyOnStream(const char* call, void* to, size_t capacity, const void* from, size_t bytes,
                    Stream* handle) {
  return api(call, [&] {
    const auto lock = lockRuntime();
    Stream& stream = currentStream(handle);
    checkCopy(call, to, capacity, from, bytes);
    if (bytes == 0) return;
    require(onDevice(to) || onDevice(from), kUnsupported, "host to host copies cannot be queued");
    if (ownerOf(call, to, bytes) != kPageable && ownerOf(call, from, bytes) != kPageable) {
      spend(kLaunchCost);
      queueCopy(call, to, from, bytes, stream);
    } else {
      spend(kBlockingCopyCost);
      synchronize(stream);
      copyAtOnce(call, to, from, bytes);
    }
  });
}

void requireAllocated(const char* call, const void* address, size_t bytes) {
  require(ownerOf(call, address, bytes) != kPageable, kBadArgument, address,
          " is neither device nor pinned memory");
}

}  // namespace

ACL_API int aclrtMemcpy(void* to, size_t capacity, const void* from, size_t bytes, int /*kind*/) {
  const char* call = __func__;
  return api(call, [&] {
    spend(kBlockingCopyCost);
    const auto lock = lockRuntime();
    currentDevice();
    requireBlockingAllowed();
    require(!kernelsWereAbandoned(), kInternal, "the process is exiting, and kernels have stopped");
    checkCopy(call, to, capacity, from, bytes);
    copyAtOnce(call, to, from, bytes);
  });
}

ACL_API int aclrtMemcpyAsync(void* to, size_t capacity, const void* from, size_t bytes,
                             int /*kind*/, Stream* stream) {
  return copyOnStream(__func__, to, capacity, from, bytes, stream);
}

ACL_API int aclrtMemcpyAsyncWithCondition(void* to, size_t capacity, const void* from, size_t bytes,
                                          int /*kind*/, Stream* stream) {
  return copyOnStream(__func__, to, capacity, from, bytes, stream);
}

ACL_API int aclrtMemset(void* address, size_t capacity, int32_t value, size_t bytes) {
  const char* call = __func__;
  return api(call, [&] {
    const auto lock = lockRuntime();
    currentDevice();
    requireBlockingAllowed();
    checkSize(address, capacity, bytes);
    requireAllocated(call, address, bytes);
    catchUp(currentDevice());
    sanitizeOnHost(call, {{address, bytes, true}});
    std::memset(untagged(address), value, bytes);
  });
}

ACL_API int aclrtMemsetAsync(void* address, size_t capacity, int32_t value, size_t bytes,
                             Stream* stream) {
  const char* call = __func__;
  return api(call, [&] {
    spend(kLaunchCost);
    const auto lock = lockRuntime();
    checkSize(address, capacity, bytes);
    requireAllocated(call, address, bytes);
    const auto work = [=] {
      requireAllocated(call, address, bytes);
      std::memset(untagged(address), value, bytes);
    };
    enqueue(currentStream(stream), {call, work, {{address, bytes, true}}});
  });
}

}  // namespace emulator
