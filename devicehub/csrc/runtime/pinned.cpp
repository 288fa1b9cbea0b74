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
    return {block->address, block, free_pinned, c10::DeviceType::CPU};
  }

  void free(PinnedBlock* block) {
    std::unique_lock lock(mutex_);
    if (block->streams.empty()) {
      cached_.emplace(block->size, block);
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
        stats_.allocated_bytes.decrease(size);
        ++stats_.num_host_free;
        unused.push_back(*block);
        blocks_.erase(unused.back().address);
      }
    }
    const auto& api = backend.allocator;
    for (const PinnedBlock& block : unused) {
      api.free_pinned ? api.free_pinned(api.table.context, block.card, block.address)
                      : c10::free_cpu(block.address);
    }
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  at::HostStats get_stats() override {
    std::lock_guard lock(mutex_);
    return stats_;
  }

  void reset_accumulated_stats() override {
    std::lock_guard lock(mutex_);
    stats_.allocated_bytes.reset_accumulated();
  }

  void reset_peak_stats() override {
    std::lock_guard lock(mutex_);
    stats_.allocated_bytes.reset_peak();
  }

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
    stats_.allocated_bytes.increase(size);
    ++stats_.num_host_alloc;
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
  at::HostStats stats_;
};

PinnedAllocator& pinned = *new PinnedAllocator;

void free_pinned(void* block) {
  if (!backend.forked) pinned.free(static_cast<PinnedBlock*>(block));
}

}  // namespace

c10::Allocator* pinned_allocator() { return &pinned; }

void install_pinned_allocator() { at::setHostAllocator(kDeviceType, &pinned); }

bool is_pinned(const void* address) { return !backend.forked && pinned.contains(address); }

bool hold_pinned(const void* address, Stream stream) {
  return backend.allocator.allocate_pinned &&
         pinned.record_event(const_cast<void*>(address), nullptr, stream.unwrap());
}

}  // namespace devicehub
