// The executor cache that CANN keeps for torch_npu. The client announces a key and its tensors'
// addresses; a hit is an executor for one launch, and after a miss the next plan is kept.
#include <algorithm>
#include <unordered_map>

#include "nnopbase/executor.h"
#include "runtime/api.h"

namespace emulator {
namespace {

constexpr size_t kMostPlans = 10000;

struct Plan {
  const Operator* op;
  std::shared_ptr<const Call> call;
  size_t tensors;
};

struct Cache {
  // 0 for a call that is not to be kept.
  uint64_t key = 0;
  std::vector<void*> addresses;
  std::unordered_map<uint64_t, Plan> plans;
};

thread_local Cache cache;

uint64_t keyOf(const uint8_t* bytes, size_t count) {
  if (!bytes || count == 0) return 0;
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes), count});
}

Executor* find(const char* call, uint64_t key, uint64_t* workspace) {
  return apiHandle(call, [&]() -> Executor* {
    const auto found = cache.plans.find(key);
    if (found == cache.plans.end() || found->second.tensors != cache.addresses.size())
      return nullptr;
    Executor* executor = Executor::make(*found->second.op, found->second.call);
    for (void* address : cache.addresses) executor->bindings.push_back({.address = address});
    pointee(workspace) = executor->workspace();
    return executor;
  });
}

void forgetCall() {
  cache.key = 0;
  cache.addresses.clear();
}

}  // namespace

void offerToCache(const Executor& executor) {
  if (cache.key == 0) return;
  if (cache.plans.size() < kMostPlans && !executor.sizesOutputs() &&
      std::ranges::equal(cache.addresses, executor.bindings, {}, {}, &Binding::address)) {
    cache.plans[cache.key] = {executor.op, executor.call, executor.bindings.size()};
  }
  forgetCall();
}

ACL_API bool CanUsePTACache(const char* /*name*/) { return settings.cache; }
ACL_API void InitPTACacheThreadLocal() { forgetCall(); }
ACL_API void UnInitPTACacheThreadLocal() { forgetCall(); }
ACL_API void AddTensorAddrToCachedList(void* address) { cache.addresses.push_back(address); }
ACL_API void SetPTAHashKey(uint64_t key) { cache.key = key; }
ACL_API void SetPTACacheHashKey(uint8_t* bytes, size_t count) { cache.key = keyOf(bytes, count); }

ACL_API Executor* PTAGetExecCache(uint64_t key, uint64_t* workspace) {
  return find(__func__, key, workspace);
}

// The client has just announced these same bytes.
ACL_API Executor* PTAFindExecCache(uint8_t* /*bytes*/, size_t /*count*/, uint64_t* workspace) {
  return find(__func__, cache.key, workspace);
}

}  // namespace emulator
