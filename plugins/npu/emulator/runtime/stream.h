// Streams have no threads. Their work stays queued until somebody waits for it, and then runs on
// the waiting thread, so that ATen keeps to the client's thread pool. A card's work runs in the
// order of its launches. In the late order only what is waited for runs, so a missing wait always
// shows; under the sanitizer, some of it also runs earlier, by chance.
// Everything here but currentStream needs the runtime's lock.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>

#include "runtime/access.h"
#include "runtime/device.h"
#include "runtime/handle.h"

namespace emulator {

struct Graph;
struct Stream;
struct Update;

using Deadline = std::chrono::steady_clock::time_point;

inline bool always() { return true; }
inline bool never() { return false; }

constexpr const char* kUpdateName = "a task group's update";

struct Task {
  const char* name;
  std::function<void()> work;
  // For the sanitizer: what it touches, and whether it may run now though nobody waits for it.
  std::vector<Access> accesses;
  std::function<bool()> may_run_early = always;
  // For work that waits for something: does that waiting, and tells whether it ended in time.
  std::function<bool(Deadline)> await;
  // For a task that depends on what was queued before it: completes it when its turn comes, or
  // tells that it cannot yet, which holds its stream. See waiting.h.
  std::function<bool(const Stream&, Task&)> bind;
  bool is_kernel = false;
  bool replayed = false;
  size_t tensors = 0;
  uint64_t launch = 0;  // its place among all launches
};

// Outlives its stream for as long as an event refers to it.
struct Queue {
  Device* card;
  std::deque<Task> tasks;
  uint64_t enqueued = 0, finished = 0;
  size_t tensors = 0;  // of its tasks, each of which takes host memory
  // The first failure that no wait has reported yet.
  std::string fault;

  void runUntil(uint64_t position);
  // A query's share of that, so short that a client which polls can be interrupted.
  void runSlice(uint64_t position);
  // Runs at least one task, unless that is still waiting at the deadline.
  bool runUntil(uint64_t position, Deadline deadline);
  void reportFault();
  void runFirst();
};

struct Stream : Handle<Stream> {
  static constexpr const char* kName = "stream";
  Device* card;
  int id;
  uint32_t priority;  // only reported: work runs in the same order whatever it is
  std::shared_ptr<Queue> queue;
  std::shared_ptr<Graph> capture;
  std::shared_ptr<Update> update;
  std::deque<Task> held;
};

void requireSpareStream(const Device& card);
Stream* createStream(Device& card);
void destroyStream(Stream& stream);
// The stream behind a handle, which must be of this thread's card. Null is the default stream.
Stream& currentStream(Stream* handle);

void enqueue(Stream& stream, Task task);
// Moves the task into the stream's queue, unless it has to be held.
bool admit(Stream& stream, Task& task);
void synchronize(Stream& stream);
// For what the host does at once: in launch order, it comes after all that the card was given.
void catchUp(Device& card);

// False once exit has begun: ATen is being taken apart, and nobody is left to read the results.
bool mayRunKernel();
bool kernelsWereAbandoned();

}  // namespace emulator
