// What an allocator holds and has done, for the snapshots that torch's memory viewer opens.
#pragma once

#include <chrono>
#include <deque>

#include "runtime/block_pool.h"

namespace devicehub {

// torch's names, in the order of Action.
inline constexpr std::array kActionNames{"alloc",         "free_requested", "free_completed",
                                         "segment_alloc", "segment_free",   "oom",
                                         "snapshot"};
enum class Action {
  kAlloc,
  kFreeRequested,
  kFreeCompleted,
  kSegmentAlloc,
  kSegmentFree,
  kOom,
  kSnapshot
};

struct TraceEntry {
  Action action;
  const char* address;
  size_t size;
  int stream;
  uint64_t pool;
  Traceback traceback;
  uint64_t device_free = 0;  // for kOom
  std::chrono::system_clock::time_point time = std::chrono::system_clock::now();
};

// Each level also keeps the tracebacks of those before it.
enum class Tracebacks { kNone, kOfLiveBlocks, kOfAllocations, kOfEverything };

// For all cards.
struct Recording {
  std::atomic<bool> on = false;
  std::atomic<Tracebacks> tracebacks = Tracebacks::kNone;
  std::atomic<Traceback (*)()> gather = nullptr;
  std::atomic<uint32_t> actions = 0;  // a bit for each that is traced
  std::atomic<size_t> most_entries = 0;
};
inline constinit Recording recording;

// It may take the GIL, so not under an allocator's lock.
inline Traceback traceback_for(Tracebacks level) {
  if (!recording.on.load(std::memory_order_relaxed)) [[likely]] {
    return nullptr;
  }
  return recording.tracebacks >= level ? recording.gather.load()() : nullptr;
}

struct Trace {
  void add(TraceEntry entry) {
    if (!(recording.actions >> static_cast<int>(entry.action) & 1)) return;
    if (recording.tracebacks < Tracebacks::kOfAllocations) entry.traceback = nullptr;
    entries.push_back(std::move(entry));
    while (entries.size() > recording.most_entries) entries.pop_front();
  }

  std::deque<TraceEntry> entries;
};

struct Snapshot {
  struct Piece {
    size_t size;
    size_t requested;
    Block::State state;
    Traceback traceback;
  };
  struct Segment {
    const char* address;
    int stream;
    uint64_t pool;
    bool small;
    std::vector<Piece> blocks;
  };

  // Those that tile a segment, from its first.
  void add(const Block& first, bool small) {
    Segment& segment = segments.emplace_back(
        Segment{first.address, first.stream.index, first.pool_number(), small});
    for (const Block* block = &first; block; block = first.pool ? block->next : nullptr) {
      const bool active = block->state != Block::State::kInactive;
      if (!active && !segment.blocks.empty() && segment.blocks.back().state == block->state) {
        segment.blocks.back().size += block->size;  // they merge when that is of use
      } else {
        segment.blocks.push_back(
            {block->size, active ? block->requested : 0, block->state, block->traceback});
      }
    }
  }

  std::vector<Segment> segments;
  std::deque<TraceEntry> trace;
};

}  // namespace devicehub
