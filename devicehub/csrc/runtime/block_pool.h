// Best-fit bookkeeping over segments: which blocks are free, splitting and merging. No locking.
#pragma once

#include <c10/core/Allocator.h>

#include <memory>
#include <set>
#include <vector>

#include "runtime/streams.h"

namespace devicehub {

constexpr size_t kBlockAlignment = 512;
constexpr size_t kLargestSmallBlock = 1 << 20;

// For all cards. The defaults are CUDA's, so that programs tuned to its footprint fit here too.
struct AllocatorSettings {
  std::atomic<bool> affect_each_request = false;  // as the next two can
  std::atomic<bool> caching = true;
  // For each power of two, into how many steps the sizes up to the next one are rounded.
  std::array<std::atomic<uint32_t>, 64> divisions{};
  std::atomic<size_t> largest_split = SIZE_MAX;  // a block this large serves one request, whole
  std::atomic<size_t> most_unsplit_waste = 20 << 20;
  std::atomic<size_t> large_segment = 20 << 20;
  std::atomic<size_t> segment_step = 2 << 20;  // for requests too large for that
  std::atomic<double> collect_above = 0;       // this share of the limit, unused segments are freed
};
inline constinit AllocatorSettings allocator_settings;

using Traceback = std::shared_ptr<c10::GatheredContext>;

// What the blocks of a graph, or of a MemPool, have in common.
struct PoolOptions {
  uint64_t number = 0;
  bool no_split = false;
  bool use_on_oom = false;
};

class BlockPool;

struct Block {
  enum class State : uint8_t { kInactive, kAllocated, kAwaitingStreams };
  uint64_t pool_number() const;

  char* address;
  size_t size;
  Stream stream;
  BlockPool* pool;  // null for adopted memory, and for a block that is a segment of its own
  Block* previous = nullptr;
  Block* next = nullptr;
  bool free = false;

  size_t requested = 0;
  bool from_file = false;
  bool exported = false;  // something outside its storage holds its address
  bool in_graph_pool = false;
  bool used_by_graph = false;
  bool lent = false;      // to other processes
  bool borrowed = false;  // from one
  State state = State::kInactive;
  std::atomic<int> references = 1;
  std::vector<Stream> other_streams;
  std::unique_ptr<dh_packing> packing;
  c10::DataPtr adopted;
  Traceback traceback;
};

class BlockPool {
 public:
  explicit BlockPool(const PoolOptions& options) : options(options) {}

  // Null if no free block is large enough.
  Block* take(size_t size) {
    if (size <= kLargestRecent) {
      auto& recent = recent_[size / kBlockAlignment];
      if (!recent.empty()) {
        Block* block = recent.back();
        recent.pop_back();
        return block;
      }
    }
    return take_best_fit(size);
  }

  void give_back(Block* block) {
    if (block->size <= kLargestRecent) {
      recent_[block->size / kBlockAlignment].push_back(block);
    } else {
      merge(block);
    }
  }

  // Null unless all of that is free.
  Block* take_at(char* address, size_t size);

  Block* take_from_new_segment(char* address, size_t segment_size, Stream stream, size_t size);

  // Removes segments of which no part is in use, the largest first, until they hold `enough` bytes.
  std::vector<std::unique_ptr<Block>> take_unused_segments(size_t enough);
  // The first block of each.
  const std::set<const Block*>& segments() const { return segments_; }

  const PoolOptions& options;

 private:
  // Small blocks wait unmerged for the next request of their size, which makes both steps O(1).
  static constexpr size_t kLargestRecent = 64 * kBlockAlignment;

  struct BySize {
    using is_transparent = void;
    bool operator()(const Block* a, const Block* b) const {
      return std::pair(a->size, a->address) < std::pair(b->size, b->address);
    }
    bool operator()(const Block* block, size_t size) const { return block->size < size; }
  };

  Block* take_best_fit(size_t size);
  Block* split(Block* block, size_t size);
  // Leaves the block `size` bytes, and gives the free one that has the rest.
  Block* cut(Block* block, size_t size);
  void merge(Block* block);
  void merge_recent();

  std::array<std::vector<Block*>, kLargestRecent / kBlockAlignment + 1> recent_;
  std::set<Block*, BySize> free_;
  std::set<const Block*> segments_;
};

inline uint64_t Block::pool_number() const { return pool ? pool->options.number : 0; }

}  // namespace devicehub
