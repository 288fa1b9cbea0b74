#include "runtime/pinned.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bit>
#include <map>

#include "runtime/deferred.h"

namespace devicehub {
namespace {

struct PinnedBlock {
  char* address;
  size_t size;
  int card;
  std::vector<Stream> streams;
};

void free_pinned(void* block);

int64_t microseconds_since(std::chrono::steady_clock::time_point start) {
  return (std::chrono::steady_clock::now() - start) / std::chrono::microseconds(1);
}

class PinnedAllocator final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, c10::DeviceType::CPU};
    TORCH_CHECK_WITH(OutOfMemoryError, bytes <= size_t{1} << 62, "Cannot pin ", bytes, " bytes.");
    const int card = resolve_card(-1);
    if (!deferred_.empty()) collect_deferred(false);
    const size_t size = std::bit_ceil(std::max<size_t>(bytes, 512));
    PinnedBlock* block = take_cached(size);
    if (!block) block = reserve(card, size);
    std::lock_guard lock(mutex_);
    stats_.active_blocks.increase(1);
    stats_.active_bytes.increase(size);
    return {block->address, block, free_pinned, c10::DeviceType::CPU};
  }

  void free(PinnedBlock* block) {
    std::unique_lock lock(mutex_);
    if (block->streams.empty()) {
      cached_.emplace(block->size, block);
      stats_.active_blocks.decrease(1);
      stats_.active_bytes.decrease(block->size);
    } else {
      const auto streams = std::exchange(block->streams, {});
      lock.unlock();
      deferred_.add(block, streams);
    }
  }

  bool contains(const void* address) {
    std::lock_guard lock(mutex_);
    return find(address);
  }

  bool record_event(void* address, void*, c10::Stream stream) override {
    const Stream used = Stream::from(stream);
    std::lock_guard lock(mutex_);
    PinnedBlock* block = find(address);
    if (block &&
        std::find(block->streams.begin(), block->streams.end(), used) == block->streams.end()) {
      block->streams.push_back(used);
    }
    return block;
  }

  void empty_cache() override {
    collect_deferred(true);
    std::vector<PinnedBlock> unused;
    {
      std::lock_guard lock(mutex_);
      for (const auto& [size, block] : std::exchange(cached_, {})) {
        stats_.blocks.decrease(1);
        stats_.bytes.decrease(size);
        unused.push_back(*block);
        blocks_.erase(unused.back().address);
      }
    }
    const auto& api = backend.allocator;
    for (const PinnedBlock& block : unused) {
      const auto start = std::chrono::steady_clock::now();
      api.free_pinned ? api.free_pinned(api.table.context, block.card, block.address)
                      : c10::free_cpu(block.address);
      std::lock_guard lock(mutex_);
      stats_.freeing.increase(microseconds_since(start));
    }
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  PinnedStats stats() {
    std::lock_guard lock(mutex_);
    return stats_;
  }

  // The members that every release of torch has.
  at::HostStats get_stats() override {
    const PinnedStats ours = stats();
    at::HostStats torchs;
    torchs.allocated_bytes = ours.bytes;
    torchs.num_host_alloc = ours.allocating.count;
    torchs.num_host_free = ours.freeing.count;
    return torchs;
  }

  void reset_stats(bool peaks) {
    std::lock_guard lock(mutex_);
    const auto reset = [&](auto&... each) {
      ((peaks ? each.reset_peak() : each.reset_accumulated()), ...);
    };
    reset(stats_.blocks, stats_.bytes, stats_.active_blocks, stats_.active_bytes, stats_.allocating,
          stats_.freeing);
  }
  void reset_accumulated_stats() override { reset_stats(false); }
  void reset_peak_stats() override { reset_stats(true); }

 private:
  PinnedBlock* find(const void* address) {
    const auto* byte = static_cast<const char*>(address);
    auto after = blocks_.upper_bound(byte);
    if (after == blocks_.begin()) return nullptr;
    PinnedBlock& block = std::prev(after)->second;
    return byte < block.address + block.size ? &block : nullptr;
  }

  PinnedBlock* take_cached(size_t size) {
    std::lock_guard lock(mutex_);
    auto node = cached_.extract(size);
    return node ? node.mapped() : nullptr;
  }

  PinnedBlock* reserve(int card, size_t size) {
    const auto& api = backend.allocator;
    const auto began = std::chrono::steady_clock::now();
    void* address = api.allocate_pinned ? nullptr : c10::alloc_cpu(size);
    if (api.allocate_pinned) {
      dh_status status = api.allocate_pinned(api.table.context, card, size, &address);
      if (status == DH_OUT_OF_MEMORY) {
        empty_cache();
        status = api.allocate_pinned(api.table.context, card, size, &address);
      }
      check(status, api.table, "allocating pinned memory");
    }
    std::lock_guard lock(mutex_);
    stats_.blocks.increase(1);
    stats_.bytes.increase(size);
    stats_.allocating.increase(microseconds_since(began));
    auto* start = static_cast<char*>(address);
    return &(blocks_[start] = {start, size, card});
  }

  void collect_deferred(bool wait) {
    deferred_.collect(wait, [this](PinnedBlock* block) { free(block); });
  }

  std::mutex mutex_;
  std::map<const char*, PinnedBlock> blocks_;
  std::multimap<size_t, PinnedBlock*> cached_;
  Deferred<PinnedBlock> deferred_;
  PinnedStats stats_;
};

PinnedAllocator& pinned = *new PinnedAllocator;

void free_pinned(void* block) {
  if (!backend.forked) pinned.free(static_cast<PinnedBlock*>(block));
}

}  // namespace

c10::Allocator* pinned_allocator() { return &pinned; }

void install_pinned_allocator() { at::setHostAllocator(kDeviceType, &pinned); }

PinnedStats pinned_stats() { return pinned.stats(); }
void reset_pinned_stats(bool peaks) { pinned.reset_stats(peaks); }
void empty_pinned_cache() {
  if (backend.may_release()) pinned.empty_cache();
}

bool is_pinned(const void* address) { return !backend.forked && pinned.contains(address); }

bool hold_pinned(const void* address, Stream stream) {
  return backend.allocator.allocate_pinned &&
         pinned.record_event(const_cast<void*>(address), nullptr, stream.unwrap());
}

}  // namespace devicehub
