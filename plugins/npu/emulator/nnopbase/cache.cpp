#include "nnopbase/cache.h"

#include <algorithm>
#include <bit>
#include <list>
#include <unordered_map>

#include "runtime/api.h"

namespace emulator {

// Under CANN's own keys. The thread that launches a call need not be the one that planned it.
struct LaunchRecords {
  SpinLock lock;
  std::list<uint64_t> recent;  // from the least to the most recently used
  std::unordered_map<uint64_t, std::list<uint64_t>::iterator> places;
};

namespace {

constexpr size_t kMostPlans = 10000;

struct Plan {
  const Operator* op;
  std::shared_ptr<const Call> call;
  size_t tensors;
};

struct Cache {
  bool by_announced_keys = false;
  uint64_t key = 0;  // as announced; 0 for a call that is not to be kept
  std::vector<void*> addresses;
  std::unordered_map<uint64_t, Plan> plans;
  std::shared_ptr<LaunchRecords> records = std::make_shared<LaunchRecords>();
};

thread_local Cache cache;

// Of everything in a call but its addresses.
class Hash {
 public:
  uint64_t value() const { return value_ | 1; }

  void add(uint64_t word) { value_ = (std::rotl(value_, 23) ^ word) * 0x9e3779b97f4a7c15; }
  void add(int64_t word) { add(uint64_t(word)); }
  void add(bool flag) { add(uint64_t{flag}); }
  void add(const TensorHandle* tensor) {
    if (!tensor) return add(false);
    const Layout& layout = tensor->layout;
    add(layout.shape), add(layout.strides), add(layout.storage_shape), add(layout.offset);
    add(int64_t{layout.dtype} << 32 | layout.format);
  }
  void add(const ScalarHandle* scalar) {
    const Number& number = ScalarHandle::get(scalar).number;
    add(std::string_view(number.bytes, itemSize(number.dtype))), add(int64_t{number.dtype});
  }
  void add(std::string_view bytes) { add(uint64_t{std::hash<std::string_view>()(bytes)}); }
  template <class T>
  void add(const std::vector<T>& items) {
    add(uint64_t{items.size()});
    for (const T& item : items) add(item);
  }

  void add(Kind kind, Word word) {
    if (kind > Kind::kString || !word.pointer) return add(word.integer);
    if (kind == Kind::kTensor) add(&handle<TensorHandle>(word));
    if (kind == Kind::kTensorList) add(handle<TensorListHandle>(word).items);
    if (kind == Kind::kScalar) add(&handle<ScalarHandle>(word));
    if (kind == Kind::kScalarList) add(handle<ScalarListHandle>(word).items);
    if (kind == Kind::kIntArray) add(handle<IntArrayHandle>(word).items);
    if (kind == Kind::kBoolArray) add(handle<BoolArrayHandle>(word).items);
    if (kind == Kind::kString) add(std::string_view(static_cast<const char*>(word.pointer)));
  }

 private:
  uint64_t value_ = 0;
};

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
    executor->from_cache = true;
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

// A generated operator has a cache of its own, which clients cannot bypass, and whose hits repeat.
bool lookUp(Executor& executor, const Word* words) {
  const Operator& op = *executor.op;
  if (cache.by_announced_keys && !op.limits.isGenerated()) return false;
  Hash hash;
  hash.add(reinterpret_cast<uint64_t>(&op)), hash.add(executor.deterministic);
  for (size_t i = 0; i < op.parameters.size(); ++i) hash.add(op.parameters[i].kind, words[i]);
  executor.key = hash.value();
  executor.records = cache.records;
  const std::lock_guard guard(cache.records->lock);
  const bool found = cache.records->places.contains(executor.key);
  executor.from_cache = found && !op.limits.isGenerated();
  return found;
}

void keepUnderAnnouncedKey(const Executor& executor) {
  if (cache.key == 0) return;
  if (cache.plans.size() < kMostPlans && !executor.runs_once &&
      !executor.op->limits.isGenerated() &&
      std::ranges::equal(cache.addresses, executor.bindings, {}, {}, &Binding::address)) {
    cache.plans[cache.key] = {executor.op, executor.call, executor.bindings.size()};
  }
  forgetCall();
}

void keepUnderOwnKey(const Executor& executor) {
  if (!executor.key || executor.runs_once || !settings.cache) return;
  auto& [lock, recent, places] = *executor.records;
  const std::lock_guard guard(lock);
  const auto [place, is_new] = places.try_emplace(executor.key);
  if (!is_new) return recent.splice(recent.end(), recent, place->second);
  place->second = recent.insert(recent.end(), executor.key);
  if (recent.size() <= kMostPlans) return;
  places.erase(recent.front());
  recent.pop_front();
}

ACL_API bool CanUsePTACache(const char* /*name*/) { return settings.cache; }
ACL_API void InitPTACacheThreadLocal() { forgetCall(), cache.by_announced_keys = true; }
ACL_API void UnInitPTACacheThreadLocal() { forgetCall(), cache.by_announced_keys = false; }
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
