// Waits between streams. One may be launched before the work that ends it, as a graph's wait for an
// external event is. Its stream is then held: that wait and all after it stay out of the queue
// until the work is launched. So queues, launch order and sanitizer only see waits for earlier
// work. All of this needs the runtime's lock.
#pragma once

#include "runtime/sanitizer.h"

namespace emulator {

// A point in a stream's work.
struct Record {
  std::shared_ptr<Queue> queue;  // null while the stream is held
  uint64_t position = 0;
  std::chrono::steady_clock::time_point time;
  Clock clock;

  // Makes it the point of the task that is about to be queued.
  void place(const Stream& stream);
  bool happened() const { return queue && queue->finished >= position; }
  void await() const;
};

// Makes the task, which is about to be queued, a wait for a record that has its place.
void waitFor(const std::shared_ptr<Record>& record, const Stream& stream, Task& task);

void hold(Stream& stream, Task task);
void dropHeld(Stream& stream);
// Queues the held tasks that no longer have to wait.
void releaseHeld();

// The host waits until held work is queued, and meanwhile lets other threads launch.
void awaitRelease(const std::function<bool()>& released);
// The host has asked about held work.
void pollHeld();
// A card would wait for ever. Here such waits fail, once the host has done nothing else for long.
bool hasGivenUp();
void renewPatience();

// A word of device memory, or one that an external event owns.
using Word = std::shared_ptr<uint64_t>;
enum Comparison : uint32_t { kAtLeast, kEqual, kAnyBitSet, kAnyBitClearInBoth };

void writeWord(const char* call, Stream& stream, const Word& word, uint64_t value);
void waitForWord(const char* call, Stream& stream, const Word& word, uint64_t value,
                 Comparison comparison);

}  // namespace emulator
