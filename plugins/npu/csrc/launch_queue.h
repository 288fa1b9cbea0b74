// Launching from a second thread, so that a slow launch overlaps the program's own work.
//
// Only launches, their rebinds and releases, and copies on a card are queued. Any other call that
// must follow them flushes the queue first, so CANN gets all in the order of the program.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <type_traits>
#include <vector>

#include "errors.h"

namespace npu {

struct Origin {
  const char* op;  // torch's name
  int32_t card;
  acl::Stream stream;
};

struct Task {
  Origin origin;
  void (*run)(const Task&, void* const* words);
  size_t first_word;
  alignas(void*) char call[64];
};

class LaunchQueue {
 public:
  enum class Policy : int32_t { kNever, kIfSlow, kAlways };

  // Makes `call(word_at)` now, or after the calls that are queued. `word_at(index)` gives each of
  // `count` pointers, and is itself never used after this returns.
  template <class WordAt, class Call>
  [[gnu::always_inline]] void in_order(const Origin& origin, size_t count, WordAt word_at,
                                       Call call) {
    if (!is_queueing() || !add(origin, count, word_at, call)) [[likely]] {
      call(word_at);
    }
  }

  template <class Call>
  [[gnu::always_inline]] void in_order(const Origin& origin, Call call) {
    in_order(origin, 0, [](size_t) -> void* { return nullptr; }, [call](auto) { call(); });
  }

  // Returns once CANN has all that was queued. It may change the thread's current card.
  void flush() {
    if (is_queueing()) flush_now();
  }
  // The same, but false if the launch thread is held up, as by a stream that is full.
  bool try_flush();

  // From a pause until its end, if it has one, every call is made at once.
  void pause();
  void resume();

  // A queued call that failed is reported once, by a wait for its stream or a later event of that.
  void raise_failure(void* stream_or_event);
  void note_recording(acl::Event event, acl::Stream stream);

  void set_policy(Policy policy);
  // The first launches of kept executors decide whether the thread starts.
  bool wants_times() const { return wants_times_.load(std::memory_order_relaxed); }
  void add_time(std::chrono::nanoseconds launch);
  bool is_queueing() const { return is_queueing_.load(std::memory_order_acquire); }

 private:
  struct Batch {
    std::vector<Task> tasks;
    std::vector<void*> words;
  };
  struct State;

  template <class WordAt, class Call>
  [[gnu::noinline]] bool add(const Origin& origin, size_t count, WordAt word_at, Call call) {
    static_assert(sizeof call <= sizeof Task::call && std::is_trivially_copyable_v<Call>);
    std::unique_lock<std::mutex> lock;
    Batch* batch = open_batch(lock, origin.card);
    if (!batch) return false;
    const size_t first_word = batch->words.size();
    for (size_t index = 0; index < count; ++index) batch->words.push_back(word_at(index));
    const auto run = [](const Task& task, void* const* words) {
      (*reinterpret_cast<const Call*>(task.call))([words](size_t index) { return words[index]; });
    };
    new (batch->tasks.emplace_back(origin, run, first_word).call) Call(call);
    return true;
  }

  // Null if calls are no longer queued.
  Batch* open_batch(std::unique_lock<std::mutex>& lock, int32_t card);
  void flush_now();
  size_t run_batch();
  void work();

  static State& state_;
  // While this is false, nothing is queued or being launched.
  std::atomic<bool> is_queueing_ = false;
  std::atomic<bool> wants_times_ = false;
};

inline constinit LaunchQueue launch_queue;

}  // namespace npu
