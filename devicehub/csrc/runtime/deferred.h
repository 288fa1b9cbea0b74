// Memory that was freed while streams may still use it.
#pragma once

#include <list>
#include <mutex>
#include <vector>

#include "runtime/streams.h"

namespace devicehub {

// Calls the plugin only outside its lock, since a Python plugin needs the GIL.
template <class Item>
class Deferred {
 public:
  // Runs in deleters, so it cannot throw: memory whose events cannot be recorded is never reused.
  void add(Item* item, const std::vector<Stream>& streams) noexcept {
    if (!backend.may_release()) return;
    try {
      std::list<Entry> added(1);
      added.front().item = item;
      added.front().unrecorded = streams;
      // An event recorded during a capture would become part of the graph.
      if (!capture_count) added.front().record();
      put(added);
    } catch (const std::exception& error) {
      TORCH_WARN("Memory stays reserved because its streams failed: ", error.what());
    }
  }

  bool empty() const { return empty_.load(std::memory_order_relaxed); }

  // Passes each item whose streams are done to `reuse`; with `wait`, that is all of them.
  template <class Reuse>
  void collect(bool wait, Reuse reuse) {
    if (capture_count) return;
    std::list<Entry> entries;
    {
      std::lock_guard lock(mutex_);
      entries.swap(entries_);
      empty_ = true;
    }
    try {
      entries.remove_if([&](Entry& entry) {
        entry.record();
        for (const Event& event : entry.events) {
          if (wait) event.synchronize();
          if (!event.done()) return false;
        }
        reuse(std::exchange(entry.item, nullptr));
        return true;
      });
    } catch (...) {
      entries.remove_if([](const Entry& entry) { return !entry.item; });
      put(entries);
      throw;
    }
    put(entries);
  }

 private:
  struct Entry {
    Item* item;
    std::vector<Stream> unrecorded;
    std::list<Event> events;

    void record() {
      for (; !unrecorded.empty(); unrecorded.pop_back()) events.emplace_back(unrecorded.back());
    }
  };

  void put(std::list<Entry>& entries) {
    std::lock_guard lock(mutex_);
    entries_.splice(entries_.end(), entries);
    empty_ = entries_.empty();
  }

  std::mutex mutex_;
  std::list<Entry> entries_;
  std::atomic<bool> empty_ = true;
};

}  // namespace devicehub
