#include "runtime/allocator.h"

#include <c10/core/impl/COWDeleter.h>
#include <torch/version.h>

#include <bit>
#include <map>
#include <thread>

#include "runtime/capture.h"
#include "runtime/copy_bytes.h"
#include "runtime/deferred.h"
#include "runtime/host_wait.h"
#include "runtime/timeline.h"

namespace devicehub {
namespace {

using c10::CachingAllocator::format_size;
using c10::CachingAllocator::StatArray;
using c10::CachingAllocator::StatType;
using c10::CachingDeviceAllocator::DeviceStats;

constexpr size_t kMiB = 1 << 20;

size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

size_t segment_size_for(size_t size) {
  if (size <= kLargestSmallBlock) return 2 * kMiB;
  return size < 10 * kMiB ? allocator_settings.large_segment.load()
                          : round_up(size, allocator_settings.segment_step);
}

size_t round_to_division(size_t size) {
  const size_t divisions = allocator_settings.divisions[std::bit_width(size) - 1];
  if (divisions < 2) return size;
  return round_up(size, std::max(std::bit_floor(size) / divisions, kBlockAlignment));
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
  int holders = 0;
  PoolOptions options;
};

struct Segment {
  char* address;
  size_t size;
  Stream stream;
  bool small;
  uint64_t pool;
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

// For a lock that is taken for every tensor and held for nanoseconds: it costs one atomic
// operation.
class SpinLock {
 public:
  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      wait();
    }
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  // Its holder may have lost its core, or be taking a snapshot.
  [[gnu::noinline]] void wait() {
    constexpr int kYields = 64;
    for (int tries = 0; held_.exchange(true, std::memory_order_acquire); ++tries)
      tries < kYields ? std::this_thread::yield()
                      : std::this_thread::sleep_for(std::chrono::microseconds(50));
  }

  std::atomic<bool> held_ = false;
};

// The plugin is never called under `mutex_`: a Python plugin takes the GIL, and a thread that holds
// the GIL may be waiting for the mutex to free a tensor.
class CardAllocator {
 public:
  Block* allocate(Stream stream, size_t bytes) {
    if (!deferred_.empty()) [[unlikely]] {
      collect_deferred(false);
    }
    if (bytes > kLargestRequest) raise_out_of_memory(stream, bytes);
    if (backend.typed_buffers) return allocate_alone(stream, bytes);
    size_t size = padded(bytes);
    const Capture* capture = stream.capture();
    const uint64_t number = capture ? capture->pool : thread_state.pool[stream.card];
    if (allocator_settings.affect_each_request.load(std::memory_order_relaxed)) [[unlikely]] {
      if (!allocator_settings.caching && !number) return allocate_alone(stream, bytes);
      size = round_to_division(size);
    }
    Traceback traceback = traceback_for(Tracebacks::kOfLiveBlocks);
    std::unique_lock lock(mutex_);
    Pools& pools = number ? held_pools_[number] : pools_;
    auto& pool = pools.by_stream[stream.index][size <= kLargestSmallBlock];
    if (!pool) pool = std::make_unique<BlockPool>(pools.options);
    Block* block = pool->take(size);
    if (!block) [[unlikely]] {
      block = grow(*pool, stream, size, traceback, lock);
    }
    block->in_graph_pool = capture;
    hand_out(*block, bytes, std::move(traceback));
    return block;
  }

  Block* allocate_at(Stream stream, uint64_t number, char* address, size_t bytes) {
    if (!deferred_.empty()) collect_deferred(true);
    std::lock_guard lock(mutex_);
    for (const auto& pool : held_pools_[number].by_stream[stream.index]) {
      if (Block* block = pool ? pool->take_at(address, padded(bytes)) : nullptr) {
        block->in_graph_pool = true;
        hand_out(*block, bytes, nullptr);
        return block;
      }
    }
    return nullptr;
  }

  Block* allocate_alone(Stream stream, size_t bytes) {
    if (const auto collect = loan_collector.load()) collect(nullptr);
    const size_t size = padded(bytes);
    const size_t asked = backend.typed_buffers ? bytes : size;
    char* address = reserve(stream.card, asked, asked, asked).first;
    if (!address) raise_out_of_memory(stream, size);
    return add_unpooled(new Block{address, size, stream, nullptr}, bytes);
  }

  Block* adopt(int card, c10::DataPtr host, size_t bytes) {
    const size_t size = round_up(bytes, kBlockAlignment);
    if (!within_limit(size)) release_cache(card);
    if (!within_limit(size)) raise_out_of_memory(Stream::current(card), size);
    auto* block = new Block{static_cast<char*>(host.get()), size, Stream::current(card), nullptr};
    block->adopted = std::move(host);
    return add_unpooled(block, bytes);
  }

  void free(Block* block) {
    if (block->packing) [[unlikely]] {
      packed_blocks.remove(*block);
      block->packing.reset();
    }
    if (block->borrowed) [[unlikely]] {
      return delete block;
    }
    block->from_file = block->exported = block->used_by_graph = block->lent = false;
    const Traceback traceback = traceback_for(Tracebacks::kOfEverything);
    std::unique_lock lock(mutex_);
    count_block(*block, -1);
    trace(Action::kFreeRequested, *block, traceback);
    if (block->other_streams.empty()) [[likely]] {
      return reuse(block, traceback, lock);
    }
    block->state = Block::State::kAwaitingStreams;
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

  std::vector<Stream> other_streams(const Block& block) {
    std::lock_guard lock(mutex_);
    return block.other_streams;
  }

  std::pair<char*, size_t> segment_of(const Block& block) {
    std::lock_guard lock(mutex_);
    const Block *first = &block, *last = &block;
    while (block.pool && first->previous) first = first->previous;
    while (block.pool && last->next) last = last->next;
    return {first->address, last->address + last->size - first->address};
  }

  template <class Change>
  auto with_pool(uint64_t number, Change change) {
    std::lock_guard lock(mutex_);
    Pools& pools = held_pools_[number];
    pools.options.number = number;
    return change(pools);
  }

  // All of it, or one pool's.
  void release_cache(int card, uint64_t only = 0) {
    if (capture_count) return;  // it would have to wait for the captured streams
    if (const auto collect = loan_collector.load()) collect(nullptr);
    collect_deferred(true);
    std::unique_lock lock(mutex_);
    if (!only) retire_unused_segments(pools_);
    for (auto pool = held_pools_.begin(); pool != held_pools_.end();) {
      const bool gone = (!only || pool->first == only) && pool->second.holders == 0 &&
                        retire_unused_segments(pool->second);
      pool = gone ? held_pools_.erase(pool) : std::next(pool);
    }
    lock.unlock();
    free_retired(card);
  }

  Snapshot snapshot(bool with_trace) {
    Snapshot snapshot;
    const auto add = [&](const Pools& pools) {
      for (const auto& of_stream : pools.by_stream) {
        for (bool small : {false, true}) {
          if (!of_stream[small]) continue;
          for (const Block* first : of_stream[small]->segments()) snapshot.add(*first, small);
        }
      }
    };
    std::lock_guard lock(mutex_);
    add(pools_);
    for (const auto& [number, pools] : held_pools_) add(pools);
    for (const Block* block = unpooled_; block; block = block->next)
      snapshot.add(*block, block->size <= kLargestSmallBlock);
    for (const Segment& each : retired_)
      snapshot.add({each.address, each.size, each.stream, nullptr}, each.small);
    if (with_trace) {
      trace_.add(
          {Action::kSnapshot, nullptr, static_cast<size_t>(stats_.allocated_bytes[0].current)});
      snapshot.trace = trace_.entries;
    }
    return snapshot;
  }

  void clear_trace() {
    std::lock_guard lock(mutex_);
    trace_.entries.clear();
  }

  DeviceStats stats() {
    std::lock_guard lock(mutex_);
    DeviceStats stats = stats_;
    stats.max_split_size = static_cast<int64_t>(allocator_settings.largest_split.load());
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

  static size_t padded(size_t bytes) {
    return round_up(bytes + backend.allocator.padding, kBlockAlignment);
  }

  [[gnu::always_inline]] void trace(Action action, const Block& block, const Traceback& traceback) {
    if (recording.on.load(std::memory_order_relaxed)) [[unlikely]] {
      trace_.add({action, block.address, block.requested, block.stream.index, block.pool_number(),
                  traceback});
    }
  }

  void hand_out(Block& block, size_t bytes, Traceback&& traceback) {
    block.requested = bytes;
    block.state = Block::State::kAllocated;
    count_block(block, 1);
    trace(Action::kAlloc, block, traceback);
    if (traceback) block.traceback = std::move(traceback);
    if (Recorder* recorder = thread_state.recorder) [[unlikely]] {
      recorder->allocated(block.address, bytes);
    }
  }

  Block* add_unpooled(Block* block, size_t bytes) {
    Traceback traceback = traceback_for(Tracebacks::kOfLiveBlocks);
    std::lock_guard lock(mutex_);
    if ((block->next = std::exchange(unpooled_, block))) block->next->previous = block;
    stats_.num_device_alloc += !block->adopted;
    count_segment(as_segment(*block), 1, traceback);
    hand_out(*block, bytes, std::move(traceback));
    return block;
  }

  static Segment as_segment(const Block& block) {
    return {block.address, block.size, block.stream, block.size <= kLargestSmallBlock, 0};
  }

  // For a request that no free block of the pool fits.
  [[gnu::noinline]] Block* grow(BlockPool& pool, Stream stream, size_t size,
                                const Traceback& traceback, std::unique_lock<SpinLock>& lock) {
    if (const auto collect = loan_collector.load()) {
      lock.unlock();
      collect(nullptr);
      lock.lock();
      if (Block* block = pool.take(size)) return block;
    }
    // As shapes grow, segments that have become too small would pile up unused. Trading them for
    // one that is as large as all of them never shrinks the cache, so steady steps still settle.
    const bool small = size <= kLargestSmallBlock;
    const bool trades = !capture_count && !small && !pool.options.number &&
                        allocator_settings.largest_split == SIZE_MAX;
    const size_t usual = segment_size_for(size);
    const size_t traded = trades ? retire(pool, false, usual) : 0;
    lock.unlock();
    if (traded) free_retired(stream.card);
    if (is_time_to_collect(stream.card)) release_cache(stream.card);
    const auto [address, bytes] = reserve(stream.card, size, usual, std::max(usual, traded));
    lock.lock();
    if (address) {
      ++stats_.num_device_alloc;
      count_segment({address, bytes, stream, small, pool.options.number}, 1, traceback);
      return pool.take_from_new_segment(address, bytes, stream, size);
    }
    for (auto& [number, pools] : held_pools_) {
      const auto& other = pools.by_stream[stream.index][small];
      if (pool.options.number || !pools.options.use_on_oom || !other) continue;
      if (Block* block = other->take(size)) return block;
    }
    lock.unlock();
    raise_out_of_memory(stream, size);
  }

  bool is_time_to_collect(int card) {
    const double share = allocator_settings.collect_above;
    return share > 0 &&
           static_cast<double>(stats().reserved_bytes[0].current) >
               share * static_cast<double>(std::min(limit_.load(), describe(card).total_memory));
  }

  [[gnu::always_inline]] void count_block(const Block& block, int64_t sign) {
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

  void count_segment(const Segment& segment, int64_t sign, const Traceback& traceback) {
    count(stats_.segment, segment.small, sign);
    count(stats_.reserved_bytes, segment.small, sign * static_cast<int64_t>(segment.size));
    if (recording.on.load(std::memory_order_relaxed)) [[unlikely]] {
      trace_.add({sign > 0 ? Action::kSegmentAlloc : Action::kSegmentFree, segment.address,
                  segment.size, segment.stream.index, segment.pool, traceback});
    }
  }

  // Returns their bytes.
  size_t retire(BlockPool& pool, bool small, size_t enough) {
    size_t bytes = 0;
    for (const auto& block : pool.take_unused_segments(enough)) {
      retired_.push_back({block->address, block->size, block->stream, small, pool.options.number});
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
        none_left &= of_stream[small]->segments().empty();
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
      for (const Segment& segment : segments) {
        if (!backend.typed_buffers) segment.stream.synchronize();
      }
    } catch (...) {
      lock.lock();
      retired_.splice(retired_.end(), segments);
      throw;
    }
    for (const Segment& segment : segments)
      backend.allocator.free(backend.allocator.table.context, card, segment.address);
    const Traceback traceback = traceback_for(Tracebacks::kOfEverything);
    lock.lock();
    for (const Segment& segment : segments) count_segment(segment, -1, traceback);
    stats_.num_device_free += static_cast<int64_t>(segments.size());
  }

  [[gnu::always_inline]] void reuse(Block* block, const Traceback& traceback,
                                    std::unique_lock<SpinLock>& lock) {
    trace(Action::kFreeCompleted, *block, traceback);
    block->state = Block::State::kInactive;
    block->traceback.reset();
    block->pool ? block->pool->give_back(block) : remove_unpooled(block, traceback, lock);
  }

  void remove_unpooled(Block* block, const Traceback& traceback, std::unique_lock<SpinLock>& lock) {
    (block->previous ? block->previous->next : unpooled_) = block->next;
    if (block->next) block->next->previous = block->previous;
    const Segment segment = as_segment(*block);
    const bool is_plugins = !block->adopted;
    is_plugins ? retired_.push_back(segment) : count_segment(segment, -1, traceback);
    lock.unlock();
    delete block;
    try {
      if (is_plugins && !capture_count && backend.may_release()) free_retired(segment.stream.card);
    } catch (...) {
      raise_at_next_wait(std::current_exception());
    }
  }

  void collect_deferred(bool wait) {
    deferred_.collect(wait, [this](Block* block) {
      std::unique_lock lock(mutex_);
      reuse(block, nullptr, lock);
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

  // Null if the card has no room even for `size`.
  std::pair<char*, size_t> reserve(int card, size_t size, size_t usual, size_t preferred) {
    if (char* address = try_reserve(card, preferred)) return {address, preferred};
    release_cache(card);
    {
      std::lock_guard lock(mutex_);
      ++stats_.num_alloc_retries;
    }
    for (size_t segment_size : {usual, size}) {
      if (char* address = try_reserve(card, segment_size)) return {address, segment_size};
    }
    return {};
  }

  [[noreturn]] void raise_out_of_memory(Stream stream, size_t size) {
    const int card = stream.card;
    const MemoryInfo memory = memory_info(card);
    const Traceback traceback = traceback_for(Tracebacks::kOfAllocations);
    {
      std::lock_guard lock(mutex_);
      ++stats_.num_ooms;
      trace_.add({Action::kOom, nullptr, size, stream.index, 0, traceback, memory.free});
    }
    ++failure_count();
    if (const auto observe = out_of_memory_observer.load())
      observe(card, size, std::min(limit_.load(), memory.total), memory.free);
    const DeviceStats now = stats();
    TORCH_CHECK_WITH(OutOfMemoryError, false, device_of(card),
                     " is out of memory. Tried to allocate ", format_size(size), ". The card has ",
                     format_size(memory.total), ", of which ", format_size(memory.free),
                     " is free. Tensors hold ", format_size(now.allocated_bytes[0].current),
                     " of the ", format_size(now.reserved_bytes[0].current), " reserved",
                     limit_ == kNoLimit ? "" : ", and the limit is " + format_size(limit_), ".");
  }

  SpinLock mutex_;
  Pools pools_;
  std::map<uint64_t, Pools> held_pools_;
  Block* unpooled_ = nullptr;  // linked through `previous` and `next`
  Trace trace_;
  std::list<Segment> retired_;  // out of their pools, and not yet freed
  DeviceStats stats_;
  Deferred<Block> deferred_;
  std::atomic<uint64_t> limit_ = kNoLimit;
};

CardAllocator* const cards = new CardAllocator[kMaxCards];

void free_block(void* context) {
  auto* block = static_cast<Block*>(context);
  // In a forked child the lock may be held by a thread that no longer exists.
  if (backend.forked) return;
  if (block->references.load(std::memory_order_acquire) > 1) [[unlikely]] {
    const bool lent = block->lent;
    if (--block->references > 0) return lent ? loan_collector.load()(block) : void();
    block->references = 1;
  }
  cards[block->stream.card].free(block);
}

c10::DataPtr owning(Block* block) {
  return {block->address, block, free_block, device_of(block->stream.card)};
}

// torch's context for copy-on-write does not show what it wraps.
struct LazyReference {
  static inline std::mutex& mutex = *new std::mutex;
  static inline auto& by_context = *new std::unordered_map<const void*, const LazyReference*>;

  static void free(void* pointer) {
    const std::unique_ptr<LazyReference> reference(static_cast<LazyReference*>(pointer));
    --lazy_reference_count;
    if (backend.forked) return;
    const std::lock_guard lock(mutex);
    // The context is gone already, so another thread's may have its address.
    const auto found = by_context.find(reference->context);
    if (found != by_context.end() && found->second == pointer) by_context.erase(found);
  }

  c10::DataPtr memory;
  const void* context = nullptr;
};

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

c10::DataPtr allocate_on(Stream stream, size_t bytes) {
  return owning(cards[stream.card].allocate(stream, bytes));
}

c10::DataPtr allocate_at(Stream stream, uint64_t pool, char* address, size_t bytes) {
  Block* block = cards[stream.card].allocate_at(stream, pool, address, bytes);
  return block ? owning(block) : c10::DataPtr();
}

c10::DataPtr allocate_alone(Stream stream, size_t bytes) {
  return owning(cards[stream.card].allocate_alone(stream, bytes));
}

c10::DataPtr adopt_borrowed(int card, c10::DataPtr memory, size_t bytes) {
  auto* block = new Block{static_cast<char*>(memory.get()), bytes, Stream::current(card), nullptr};
  block->requested = bytes;
  block->borrowed = block->exported = true;
  block->adopted = std::move(memory);
  return owning(block);
}

Block* block_of(const c10::DataPtr& memory) {
  if (Block* block = memory.cast_context<Block>(free_block)) [[likely]] {
    return block;
  }
  if (!is_lazy(memory)) return nullptr;
  const std::lock_guard lock(LazyReference::mutex);
  const auto found = LazyReference::by_context.find(memory.get_context());
  return found == LazyReference::by_context.end() ? nullptr : block_of(found->second->memory);
}

std::pair<char*, size_t> segment_of(const Block& block) {
  return cards[block.stream.card].segment_of(block);
}

c10::DataPtr another_reference(const c10::DataPtr& memory) {
  Block* block = block_of(memory);
  ++block->references;
  return owning(block);
}

c10::DataPtr lazy_reference(const c10::DataPtr& memory) {
  auto* reference = new LazyReference{another_reference(memory)};
  auto* context = new c10::impl::cow::COWDeleterContext({reference, LazyReference::free});
  reference->context = context;
  ++lazy_reference_count;
  const std::lock_guard lock(LazyReference::mutex);
  LazyReference::by_context[context] = reference;
  return {memory.get(), context, c10::impl::cow::cow_deleter, memory.device()};
}

bool is_lazy(const c10::DataPtr& memory) {
  return memory.get_deleter() == c10::impl::cow::cow_deleter;
}

c10::DataPtr adopt(int card, c10::DataPtr host, size_t bytes) {
  if (bytes == 0) return {nullptr, device_of(card)};
  return owning(cards[card].adopt(card, std::move(host), bytes));
}

void record_stream(const c10::DataPtr& memory, Stream stream) {
  Block* block = block_of(memory);
  if (block && backend.asynchronous() && !backend.typed_buffers)
    cards[block->stream.card].record_stream(block, stream);
}

void record_streams_of(const c10::DataPtr& earlier, const c10::DataPtr& memory) {
  const Block& block = *block_of(earlier);
  record_stream(memory, block.stream);
  for (Stream other : cards[block.stream.card].other_streams(block)) record_stream(memory, other);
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
  if (packing.plain) return;
  has_packed = true;
  packed_blocks.add(block);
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

void retain_pool(int card, uint64_t pool) {
  checked(card).with_pool(pool, [](Pools& pools) { ++pools.holders; });
}

void release_pool(int card, uint64_t pool) {
  cards[card].with_pool(pool, [](Pools& pools) { --pools.holders; });
}

int pool_holders(int card, uint64_t pool) {
  return cards[card].with_pool(pool, [](Pools& pools) { return pools.holders; });
}

void configure_pool(int card, uint64_t pool, bool no_split, bool use_on_oom) {
  cards[card].with_pool(pool, [&](Pools& pools) { pools.options = {pool, no_split, use_on_oom}; });
}

void empty_pool(int card, uint64_t pool) {
  if (backend.may_release()) cards[card].release_cache(card, pool);
}

Snapshot take_snapshot(int card, bool with_trace) { return checked(card).snapshot(with_trace); }

void clear_traces() {
  for (int card = 0; card < kMaxCards; ++card) cards[card].clear_trace();
}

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
