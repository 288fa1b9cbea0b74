#include "runtime/allocator.h"

#include <torch/version.h>

#include <map>

#include "runtime/block_pool.h"
#include "runtime/capture.h"
#include "runtime/copy_bytes.h"
#include "runtime/deferred.h"
#include "runtime/timeline.h"

namespace devicehub {
namespace {

using c10::CachingAllocator::format_size;
using c10::CachingAllocator::StatArray;
using c10::CachingAllocator::StatType;
using c10::CachingDeviceAllocator::DeviceStats;

constexpr size_t kMiB = 1 << 20;

size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

// The sizes that CUDA's allocator uses, so that programs tuned to its footprint fit here too.
size_t segment_size_for(size_t size) {
  if (size <= kLargestSmallBlock) return 2 * kMiB;
  return size < 10 * kMiB ? 20 * kMiB : round_up(size, 2 * kMiB);
}

[[gnu::always_inline]] inline void count(StatArray& stats, bool small, int64_t change) {
  auto& all = stats[static_cast<size_t>(StatType::AGGREGATE)];
  auto& pool = stats[static_cast<size_t>(small ? StatType::SMALL_POOL : StatType::LARGE_POOL)];
  if (change > 0) {
    all.increase(change), pool.increase(change);
  } else {
    all.decrease(-change), pool.decrease(-change);
  }
}

struct Pools {
  std::unique_ptr<BlockPool> by_stream[kStreamsPerCard][2];  // large, then small
  int graphs = 0;                                            // that hold these
};

struct Segment {
  char* address;
  size_t size;
  Stream stream;
  bool small;
};

// For telling whether a storage that was made from a bare address points into packed bytes.
class PackedBlocks {
 public:
  void add(const Block& block) {
    std::lock_guard lock(mutex_);
    starts_[{block.stream.card, block.address + block.size}] = block.address;
  }

  void remove(const Block& block) {
    std::lock_guard lock(mutex_);
    starts_.erase({block.stream.card, block.address + block.size});
  }

  bool contain(const c10::DataPtr& memory) {
    const Place place{memory.device().index(), static_cast<const char*>(memory.get())};
    std::lock_guard lock(mutex_);
    const auto next = starts_.upper_bound(place);
    return next != starts_.end() && Place(next->first.first, next->second) <= place;
  }

 private:
  using Place = std::pair<int, const char*>;
  std::mutex mutex_;
  std::map<Place, const char*> starts_;  // by card and end
};

PackedBlocks& packed_blocks = *new PackedBlocks;

// The plugin is never called under `mutex_`: a Python plugin takes the GIL, and a thread that holds
// the GIL may be waiting for the mutex to free a tensor.
class CardAllocator {
 public:
  Block* allocate(Stream stream, size_t bytes) {
    if (!deferred_.empty()) [[unlikely]] {
      collect_deferred(false);
    }
    if (bytes > kLargestRequest) raise_out_of_memory(stream.card, bytes);
    const size_t size = round_up(bytes + backend.allocator.padding, kBlockAlignment);
    std::unique_lock lock(mutex_);
    const Capture* capture = stream.capture();
    Pools& pools = capture ? graph_pools_[capture->pool] : pools_;
    auto& pool = pools.by_stream[stream.index][size <= kLargestSmallBlock];
    if (!pool) pool = std::make_unique<BlockPool>();
    Block* block = pool->take(size);
    if (!block) [[unlikely]] {
      // As shapes grow, segments that have become too small would pile up unused. Trading them for
      // one that is as large as all of them never shrinks the cache, so steady steps still settle.
      const size_t usual = segment_size_for(size);
      const size_t traded =
          capture_count || size <= kLargestSmallBlock ? 0 : retire(*pool, false, usual);
      lock.unlock();
      if (traded) free_retired(stream.card);
      const auto [address, segment_size] = reserve(stream.card, size, std::max(usual, traded));
      lock.lock();
      ++stats_.num_device_alloc;
      count_segment(segment_size, size <= kLargestSmallBlock, 1);
      block = pool->take_from_new_segment(address, segment_size, stream, size);
    }
    block->requested = bytes;
    block->in_graph_pool = capture;
    count_block(*block, 1);
    return block;
  }

  Block* adopt(int card, c10::DataPtr host, size_t bytes) {
    const size_t size = round_up(bytes, kBlockAlignment);
    if (!within_limit(size)) release_cache(card);
    if (!within_limit(size)) raise_out_of_memory(card, size);
    auto* block = new Block{static_cast<char*>(host.get()), size, Stream::current(card), nullptr};
    block->requested = bytes;
    block->adopted = std::move(host);
    std::lock_guard lock(mutex_);
    count_segment(size, size <= kLargestSmallBlock, 1);
    count_block(*block, 1);
    return block;
  }

  void free(Block* block) {
    if (block->packing) [[unlikely]] {
      packed_blocks.remove(*block);
      block->packing.reset();
    }
    block->from_file = block->exported = false;
    std::unique_lock lock(mutex_);
    count_block(*block, -1);
    if (block->other_streams.empty()) [[likely]] {
      return reuse(block, lock);
    }
    lock.unlock();
    deferred_.add(block, std::exchange(block->other_streams, {}));
  }

  void record_stream(Block* block, Stream stream) {
    std::lock_guard lock(mutex_);
    auto& streams = block->other_streams;
    if (stream != block->stream &&
        std::find(streams.begin(), streams.end(), stream) == streams.end()) {
      streams.push_back(stream);
    }
  }

  std::vector<Stream> take_other_streams(Block* block) {
    std::lock_guard lock(mutex_);
    return std::exchange(block->other_streams, {});
  }

  void count_graph(uint64_t pool, int change) {
    std::lock_guard lock(mutex_);
    graph_pools_[pool].graphs += change;
  }

  void release_cache(int card) {
    if (capture_count) return;  // it would have to wait for the captured streams
    collect_deferred(true);
    std::unique_lock lock(mutex_);
    retire_unused_segments(pools_);
    for (auto pool = graph_pools_.begin(); pool != graph_pools_.end();) {
      const bool gone = pool->second.graphs == 0 && retire_unused_segments(pool->second);
      pool = gone ? graph_pools_.erase(pool) : std::next(pool);
    }
    lock.unlock();
    free_retired(card);
  }

  DeviceStats stats() {
    std::lock_guard lock(mutex_);
    DeviceStats stats = stats_;
    stats.active = stats.allocation;
    stats.active_bytes = stats.allocated_bytes;
    return stats;
  }

  void reset_stats(bool peaks) {
    std::lock_guard lock(mutex_);
    for (StatArray* stats : {&stats_.allocation, &stats_.allocated_bytes, &stats_.requested_bytes,
                             &stats_.segment, &stats_.reserved_bytes}) {
      for (auto& stat : *stats) peaks ? stat.reset_peak() : stat.reset_accumulated();
    }
    if (!peaks) {
      stats_.num_alloc_retries = stats_.num_ooms = 0;
      stats_.num_device_alloc = stats_.num_device_free = 0;
    }
  }

  void set_limit(uint64_t bytes) { limit_ = bytes; }

 private:
  static constexpr size_t kLargestRequest = size_t{1} << 62;
  static constexpr uint64_t kNoLimit = UINT64_MAX;

  void count_block(const Block& block, int64_t sign) {
    const bool small = block.size <= kLargestSmallBlock;
    count(stats_.allocation, small, sign);
    count(stats_.allocated_bytes, small, sign * static_cast<int64_t>(block.size));
    count(stats_.requested_bytes, small, sign * static_cast<int64_t>(block.requested));
    if (profiling.load(std::memory_order_relaxed)) [[unlikely]] {
      c10::reportMemoryUsageToProfiler(
          block.address, sign * static_cast<int64_t>(block.size), stats_.allocated_bytes[0].current,
          stats_.reserved_bytes[0].current, device_of(block.stream.card));
    }
  }

  void count_segment(size_t size, bool small, int64_t sign) {
    count(stats_.segment, small, sign);
    count(stats_.reserved_bytes, small, sign * static_cast<int64_t>(size));
  }

  // Returns their bytes.
  size_t retire(BlockPool& pool, bool small, size_t enough) {
    size_t bytes = 0;
    for (const auto& block : pool.take_unused_segments(enough)) {
      retired_.push_back({block->address, block->size, block->stream, small});
      bytes += block->size;
    }
    return bytes;
  }

  // Returns whether no segment is left.
  bool retire_unused_segments(Pools& pools) {
    bool none_left = true;
    for (auto& of_stream : pools.by_stream) {
      for (bool small : {false, true}) {
        if (!of_stream[small]) continue;
        retire(*of_stream[small], small, SIZE_MAX);
        none_left &= of_stream[small]->empty();
      }
    }
    return none_left;
  }

  void free_retired(int card) {
    std::unique_lock lock(mutex_);
    std::list<Segment> segments = std::exchange(retired_, {});
    lock.unlock();
    try {
      // Freed blocks may still have work queued, and the plugin's `free` waits for none.
      for (const Segment& segment : segments) segment.stream.synchronize();
    } catch (...) {
      lock.lock();
      retired_.splice(retired_.end(), segments);
      throw;
    }
    for (const Segment& segment : segments)
      backend.allocator.free(backend.allocator.table.context, card, segment.address);
    lock.lock();
    for (const Segment& segment : segments) count_segment(segment.size, segment.small, -1);
    stats_.num_device_free += static_cast<int64_t>(segments.size());
  }

  void reuse(Block* block, std::unique_lock<std::mutex>& lock) {
    if (block->pool) return block->pool->give_back(block);
    count_segment(block->size, block->size <= kLargestSmallBlock, -1);
    lock.unlock();
    delete block;
  }

  void collect_deferred(bool wait) {
    deferred_.collect(wait, [this](Block* block) {
      std::unique_lock lock(mutex_);
      reuse(block, lock);
    });
  }

  bool within_limit(size_t more) {
    return limit_ == kNoLimit || stats().reserved_bytes[0].current + more <= limit_;
  }

  char* try_reserve(int card, size_t size) {
    if (!within_limit(size)) return nullptr;
    void* address = nullptr;
    const auto& api = backend.allocator;
    const dh_status status = api.allocate(api.table.context, card, size, &address);
    if (status == DH_OUT_OF_MEMORY) return nullptr;
    check(status, api.table, "allocating memory");
    return static_cast<char*>(address);
  }

  std::pair<char*, size_t> reserve(int card, size_t size, size_t preferred) {
    if (char* address = try_reserve(card, preferred)) return {address, preferred};
    release_cache(card);
    {
      std::lock_guard lock(mutex_);
      ++stats_.num_alloc_retries;
    }
    for (size_t segment_size : {segment_size_for(size), size}) {
      if (char* address = try_reserve(card, segment_size)) return {address, segment_size};
    }
    raise_out_of_memory(card, size);
  }

  [[noreturn]] void raise_out_of_memory(int card, size_t size) {
    {
      std::lock_guard lock(mutex_);
      ++stats_.num_ooms;
    }
    ++failure_count();
    const DeviceStats now = stats();
    const MemoryInfo memory = memory_info(card);
    TORCH_CHECK_WITH(OutOfMemoryError, false, device_of(card),
                     " is out of memory. Tried to allocate ", format_size(size), ". The card has ",
                     format_size(memory.total), ", of which ", format_size(memory.free),
                     " is free. Tensors hold ", format_size(now.allocated_bytes[0].current),
                     " of the ", format_size(now.reserved_bytes[0].current), " reserved",
                     limit_ == kNoLimit ? "" : ", and the limit is " + format_size(limit_), ".");
  }

  std::mutex mutex_;
  Pools pools_;
  std::map<uint64_t, Pools> graph_pools_;
  std::list<Segment> retired_;  // out of their pools, and not yet freed
  DeviceStats stats_;
  Deferred<Block> deferred_;
  std::atomic<uint64_t> limit_ = kNoLimit;
};

CardAllocator* const cards = new CardAllocator[kMaxCards];

void free_block(void* context) {
  auto* block = static_cast<Block*>(context);
  // In a forked child the lock may be held by a thread that no longer exists.
  if (!backend.forked) cards[block->stream.card].free(block);
}

c10::DataPtr owning(Block* block) {
  return {block->address, block, free_block, device_of(block->stream.card)};
}

Block* block_of(const c10::DataPtr& memory) { return memory.cast_context<Block>(free_block); }

CardAllocator& checked(int card) {
  if (card < 0) card = thread_state.card;
  check_card(card);
  return cards[card];
}

class TorchAllocator final : public c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    return devicehub::allocate(resolve_card(-1), bytes);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    copy_bytes(to, from, bytes, DH_ON_DEVICE, Stream::current(resolve_card(-1)), false);
  }

  bool initialized() override { return any_card_started(); }

  void emptyCache(c10::MempoolId_t) override {
    for (int card = 0; card < kMaxCards; ++card) {
      if (backend.ready[card]) cards[card].release_cache(card);
    }
  }

  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    record_stream(memory, Stream::from(stream));
  }

  DeviceStats getDeviceStats(c10::DeviceIndex card) override { return checked(card).stats(); }
  void resetAccumulatedStats(c10::DeviceIndex card) override { checked(card).reset_stats(false); }
  void resetPeakStats(c10::DeviceIndex card) override { checked(card).reset_stats(true); }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 10
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex card) override {
    const MemoryInfo memory = memory_info(resolve_card(card));
    return {memory.free, memory.total};
  }
#endif
};

}  // namespace

c10::DeviceAllocator* device_allocator() {
  static auto* allocator = new TorchAllocator;
  return allocator;
}

c10::DataPtr allocate(int card, size_t bytes) {
  ensure_started(card);
  const ThreadState& thread = thread_state;
  if (bytes == 0 || thread.inferring_shapes) return {nullptr, device_of(card)};
  return owning(cards[card].allocate({card, thread.stream[card]}, bytes));
}

c10::DataPtr adopt(int card, c10::DataPtr host, size_t bytes) {
  if (bytes == 0) return {nullptr, device_of(card)};
  return owning(cards[card].adopt(card, std::move(host), bytes));
}

void record_stream(const c10::DataPtr& memory, Stream stream) {
  Block* block = block_of(memory);
  if (block && backend.asynchronous()) cards[block->stream.card].record_stream(block, stream);
}

void wait_for_other_streams(const c10::DataPtr& memory) {
  Block* block = block_of(memory);
  if (!block) return;
  const int card = block->stream.card;
  for (Stream other : cards[card].take_other_streams(block)) {
    if (other != Stream::current(card)) Event(other).block(Stream::current(card));
  }
}

const dh_packing* packing_of(const c10::DataPtr& memory) {
  if (const Block* block = block_of(memory)) [[likely]] {
    return block->packing.get();
  }
  TORCH_CHECK(
      !memory.get() || memory.device().type() != kDeviceType || !packed_blocks.contain(memory),
      "This tensor was made from the bare address of a storage in one of ", backend.name,
      "'s formats, whose bytes are not in order: cast that to the base format first.");
  return nullptr;
}

void set_packing(const c10::DataPtr& memory, const dh_packing& packing) {
  Block& block = *block_of(memory);
  block.packing = std::make_unique<dh_packing>(packing);
  if (!packing.plain) packed_blocks.add(block);
}

bool is_shared_by_address(const c10::DataPtr& memory) {
  const Block* block = block_of(memory);
  return block ? block->exported : memory.get() != nullptr;
}

void mark_exported(const c10::DataPtr& memory) {
  if (Block* block = block_of(memory)) block->exported = true;
}

bool is_in_graph_pool(const c10::DataPtr& memory) {
  const Block* block = block_of(memory);
  return block && block->in_graph_pool;
}

bool is_from_file(const c10::DataPtr& memory) {
  const Block* block = block_of(memory);
  return block && block->from_file;
}

void mark_from_file(const c10::DataPtr& memory) { block_of(memory)->from_file = true; }

void retain_pool(int card, uint64_t pool) { cards[card].count_graph(pool, 1); }
void release_pool(int card, uint64_t pool) { cards[card].count_graph(pool, -1); }

MemoryInfo memory_info(int card) {
  MemoryInfo memory{0, describe(card).total_memory};
  const auto& api = backend.allocator;
  if (api.free_memory) {
    ensure_started(card);
    check(api.free_memory(api.table.context, card, &memory.free), api.table,
          "asking for free memory");
  } else {
    const auto reserved = static_cast<uint64_t>(cards[card].stats().reserved_bytes[0].current);
    memory.free = memory.total - std::min(memory.total, reserved);
  }
  return memory;
}

void set_memory_limit(int card, uint64_t bytes) { checked(card).set_limit(bytes); }

}  // namespace devicehub
