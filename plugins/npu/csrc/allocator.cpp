// Device memory, its sharing between processes, pinned memory and copies.
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "cann.h"
#include "device.h"
#include "errors.h"

namespace npu {
namespace {

// Kernels move whole 32-byte blocks, and may touch one more than a tensor holds.
constexpr uint32_t kPadding = 32;

std::mutex exports_mutex;
auto& exports = *new std::map<void*, std::string>;  // each segment's key

dh_status allocate(void*, int32_t card, size_t bytes, void** address) {
  return on_card(card, [&] {
    check(runtime->aclrtMallocAlign32(address, bytes, acl::AllocationPolicy::kHugeFirst),
          "aclrtMallocAlign32");
  });
}

void free(void*, int32_t card, void* address) {
  on_card(card, [&] {
    if (std::lock_guard lock(exports_mutex); const auto exported = exports.extract(address))
      check(runtime->aclrtIpcMemClose(exported.mapped().c_str()), "aclrtIpcMemClose");
    check(runtime->aclrtFree(address), "aclrtFree");
  });
}

// For any process that has the key, as in torch_npu: a handle does not know who will get it.
dh_status share(void*, int32_t card, void* address, size_t bytes, void* key) {
  return on_card(card, [&] {
    decline_if(!runtime->aclrtIpcMemGetExportKey, "this CANN cannot export memory");
    std::lock_guard lock(exports_mutex);
    if (!exports.contains(address)) {
      char made[acl::kMemoryKeyBytes + 1]{};
      check_supported(runtime->aclrtIpcMemGetExportKey(address, bytes, made, acl::kMemoryKeyBytes,
                                                       acl::kExportToAnyProcess),
                      "aclrtIpcMemGetExportKey");
      exports[address] = made;
    }
    exports[address].copy(static_cast<char*>(key), DH_KEY_BYTES);
  });
}

dh_status open_shared(void*, int32_t card, const void* key, size_t, void** address) {
  return on_card(card, [&] {
    decline_if(!runtime->aclrtIpcMemImportByKey, "this CANN cannot import memory");
    check(runtime->aclrtIpcMemImportByKey(address, static_cast<const char*>(key),
                                          acl::kImportWithPeerAccess),
          "aclrtIpcMemImportByKey");
  });
}

void close_shared(void*, int32_t card, const void* key, void*) {
  on_card(card, [&] {
    check(runtime->aclrtIpcMemClose(static_cast<const char*>(key)), "aclrtIpcMemClose");
  });
}

acl::CopyKind copy_kind(dh_direction direction) {
  return direction == DH_TO_DEVICE ? acl::CopyKind::kHostToDevice
         : direction == DH_TO_HOST ? acl::CopyKind::kDeviceToHost
                                   : acl::CopyKind::kDeviceToDevice;
}

dh_status copy(void*, int32_t card, void* to, const void* from, size_t bytes,
               dh_direction direction, dh_stream stream, int32_t blocking) {
  if (bytes == 0) return DH_OK;
  const auto start = [=] {
    check(runtime->aclrtMemcpyAsync(to, bytes, from, bytes, copy_kind(direction), stream),
          "aclrtMemcpyAsync");
  };
  if (!blocking && direction == DH_ON_DEVICE)
    return on_card_at_once(card,
                           [&] { launch_queue.in_order({"aten::copy_", card, stream}, start); });
  if (!blocking) return on_card(card, start);
  return guarded([&] {
    synchronize(card, stream);
    check(runtime->aclrtMemcpy(to, bytes, from, bytes, copy_kind(direction)), "aclrtMemcpy");
  });
}

void enable_peer_access(int32_t card, int32_t peer) {
  static std::mutex mutex;
  static auto& enabled = *new std::set<std::pair<int32_t, int32_t>>;
  std::lock_guard lock(mutex);
  if (enabled.contains({card, peer})) return;
  use_card(card);
  int32_t possible = 0;
  check(runtime->aclrtDeviceCanAccessPeer(&possible, card, peer), "aclrtDeviceCanAccessPeer");
  decline_if(!possible, "the two cards have no link");
  check(runtime->aclrtDeviceEnablePeerAccess(peer, 0), "aclrtDeviceEnablePeerAccess");
  enabled.insert({card, peer});
}

dh_status copy_between_cards(void*, int32_t to_card, void* to, int32_t from_card, const void* from,
                             size_t bytes) {
  return on_card(from_card, [&] {
    enable_peer_access(to_card, from_card);
    enable_peer_access(from_card, to_card);
    use_card(from_card);
    check(runtime->aclrtMemcpy(to, bytes, from, bytes, acl::CopyKind::kDeviceToDevice),
          "aclrtMemcpy");
  });
}

dh_status allocate_pinned(void*, int32_t card, size_t bytes, void** address) {
  return on_card(card, [&] { check(runtime->aclrtMallocHost(address, bytes), "aclrtMallocHost"); });
}

void free_pinned(void*, int32_t card, void* address) {
  on_card(card, [&] { check(runtime->aclrtFreeHost(address), "aclrtFreeHost"); });
}

dh_status free_memory(void*, int32_t card, uint64_t* bytes) {
  return on_card(card, [&] {
    size_t available = 0, total = 0;
    check(runtime->aclrtGetMemInfo(acl::MemoryKind::kHbm, &available, &total), "aclrtGetMemInfo");
    *bytes = available;
  });
}

}  // namespace

NPU_EXPORT const dh_allocator_api devicehub_npu_allocator = {
    .table = {sizeof(dh_allocator_api), DH_ABI_VERSION, nullptr, message},
    .host_addressable = 0,
    .padding = kPadding,
    .allocate = allocate,
    .free = free,
    .copy = copy,
    .copy_between_cards = copy_between_cards,
    .allocate_pinned = allocate_pinned,
    .free_pinned = free_pinned,
    .free_memory = free_memory,
    .share = share,
    .open_shared = open_shared,
    .close_shared = close_shared,
};

}  // namespace npu
