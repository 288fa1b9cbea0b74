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

class BlockPool;

struct Block {
  char* address;
  size_t size;
  Stream stream;
  BlockPool* pool;  // null for adopted memory
  Block* previous = nullptr;
  Block* next = nullptr;
  bool free = false;

  size_t requested = 0;
  bool from_file = false;
  bool exported = false;  // something outside its storage holds its address
  bool in_graph_pool = false;
  std::vector<Stream> other_streams;
  std::unique_ptr<dh_packing> packing;
  c10::DataPtr adopted;
};

class BlockPool {
 public:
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

  Block* take_from_new_segment(char* address, size_t segment_size, Stream stream, size_t size);

  // Removes segments of which no part is in use, the largest first, until they hold `enough` bytes.
  std::vector<std::unique_ptr<Block>> take_unused_segments(size_t enough);
  bool empty() const { return segment_count_ == 0; }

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
  void merge(Block* block);
  void merge_recent();

  std::array<std::vector<Block*>, kLargestRecent / kBlockAlignment + 1> recent_;
  std::set<Block*, BySize> free_;
  size_t segment_count_ = 0;
};

}  // namespace devicehub
