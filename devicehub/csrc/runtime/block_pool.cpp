#include "runtime/block_pool.h"

namespace devicehub {

Block* BlockPool::take_best_fit(size_t size) {
  auto found = free_.lower_bound(size);
  if (found == free_.end()) {
    merge_recent();
    found = free_.lower_bound(size);
    if (found == free_.end()) return nullptr;
  }
  Block* block = *found;
  const size_t largest_split = allocator_settings.largest_split;
  if (block->size >= largest_split &&
      (size < largest_split || block->size - size >= allocator_settings.most_unsplit_waste))
    return nullptr;
  free_.erase(found);
  return split(block, size);
}

Block* BlockPool::take_from_new_segment(char* address, size_t segment_size, Stream stream,
                                        size_t size) {
  auto* block = new Block{address, segment_size, stream, this};
  segments_.insert(block);
  return split(block, size);
}

Block* BlockPool::split(Block* block, size_t size) {
  block->free = false;
  if (options.no_split || size >= allocator_settings.largest_split) return block;
  const size_t rest = block->size - size;
  // A large pool serves no small request, so a small remainder would be of no use there.
  if (rest > (size <= kLargestSmallBlock ? 0 : kLargestSmallBlock)) free_.insert(cut(block, size));
  return block;
}

Block* BlockPool::cut(Block* block, size_t size) {
  auto* tail = new Block{
      block->address + size, block->size - size, block->stream, this, block, block->next, true};
  if (tail->next) tail->next->previous = tail;
  block->next = tail;
  block->size = size;
  return tail;
}

Block* BlockPool::take_at(char* address, size_t size) {
  merge_recent();
  const auto found = std::find_if(free_.lower_bound(size), free_.end(), [&](const Block* block) {
    return block->address <= address && address + size <= block->address + block->size;
  });
  if (found == free_.end()) return nullptr;
  Block* block = free_.extract(found).value();
  if (block->address < address) {
    Block* head = std::exchange(block, cut(block, address - block->address));
    free_.insert(head);
  }
  if (block->size > size) free_.insert(cut(block, size));
  block->free = false;
  return block;
}

void BlockPool::merge(Block* block) {
  const auto absorb_next = [](Block* first) {
    std::unique_ptr<Block> second(first->next);
    first->size += second->size;
    first->next = second->next;
    if (first->next) first->next->previous = first;
  };
  if (block->next && block->next->free) {
    free_.erase(block->next);
    absorb_next(block);
  }
  if (block->previous && block->previous->free) {
    block = block->previous;
    free_.erase(block);
    absorb_next(block);
  }
  block->free = true;
  free_.insert(block);
}

void BlockPool::merge_recent() {
  for (auto& blocks : recent_) {
    for (Block* block : blocks) merge(block);
    blocks.clear();
  }
}

std::vector<std::unique_ptr<Block>> BlockPool::take_unused_segments(size_t enough) {
  merge_recent();
  std::vector<std::unique_ptr<Block>> segments;
  size_t bytes = 0;
  for (auto block = free_.rbegin(); block != free_.rend() && bytes < enough; ++block) {
    if ((*block)->previous || (*block)->next) continue;
    segments.emplace_back(*block);
    bytes += (*block)->size;
  }
  for (const auto& segment : segments) free_.erase(segment.get()), segments_.erase(segment.get());
  return segments;
}

}  // namespace devicehub
