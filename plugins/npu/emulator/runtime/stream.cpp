#include "runtime/stream.h"

#include <unistd.h>

#include <algorithm>
#include <random>
#include <utility>

#include "runtime/graph.h"
#include "runtime/sharing.h"
#include "runtime/waiting.h"

namespace emulator {
namespace {

constexpr size_t kMostStreams = 1984;
constexpr int32_t kLeastPriority = 7;
// A launch into a full queue makes room, as a card's would wait for it.
constexpr size_t kQueueDepth = 4096, kMostQueuedTensors = 1 << 16;
constexpr std::chrono::milliseconds kSlice{20};
constexpr uint64_t kMeanDelay = 8;  // in launches

bool exiting = false, abandoned = false;
uint64_t launches = 0;
std::atomic<bool> late_on_request = false;

bool inLaunchOrder() { return !(settings.late || settings.sanitize || late_on_request); }

// Runs the card's earliest task if that was launched before `launch`. One that waits for other
// ranks is passed over, since they may be waiting for what comes after it.
bool runEarliest(const Device& card, uint64_t launch) {
  if (!inLaunchOrder()) return false;
  for (uint64_t passed = 0;;) {
    Queue* earliest = nullptr;
    uint64_t least = launch;
    for (const Stream* stream : card.streams) {
      const auto& tasks = stream->queue->tasks;
      if (tasks.empty() || tasks.front().launch <= passed || tasks.front().launch >= least)
        continue;
      earliest = stream->queue.get();
      least = tasks.front().launch;
    }
    if (!earliest) return false;
    if (const auto& await = earliest->tasks.front().await; !await || await(Deadline())) {
      earliest->runFirst();
      return true;
    }
    passed = least;
  }
}

struct ExitWatch {
  ~ExitWatch() {
    try {
      // Also waits for work that another thread is running.
      const auto lock = lockRuntime();
      exiting = true;
    } catch (const Error&) {
      // A forked child runs no work.
    }
  }
};

// Exit destroys the main thread's objects before any static one, whenever that was made.
void watchForExit() {
  static const ExitWatch from_any_thread;
  if (gettid() == getpid()) {
    thread_local const ExitWatch from_main_thread;
  }
}

Stream& anyStream(Stream* handle) {
  return handle ? Stream::get(handle) : *currentDevice().default_stream;
}

void finish(Stream& stream) {
  awaitRelease([&] { return stream.held.empty(); });
  stream.queue->runUntil(stream.queue->enqueued);
  catchUp(*stream.card);
  orderAfter(nullptr, clockOf(stream));
}

// Gives each stream a delay of its own, from none to dozens of launches.
void advanceByChance(const Device& card) {
  static std::mt19937_64 chance(settings.seed);
  for (const Stream* stream : card.streams) {
    Queue& queue = *stream->queue;
    if (queue.tasks.empty() || chance() % kMeanDelay != 0) continue;
    uint64_t count = 1 + chance() % queue.tasks.size();
    while (count-- > 0 && queue.tasks.front().may_run_early()) queue.runUntil(queue.finished + 1);
  }
}

Status create(const char* call, Stream** stream, int32_t priority = 0) {
  return api(call, [&] {
    const auto lock = lockRuntime();
    pointee(stream) = nullptr, *stream = createStream(currentDevice());
    (*stream)->priority = std::clamp(priority, 0, kLeastPriority);
  });
}

Status synchronizeStream(const char* call, Stream* stream) {
  return api(call, [&] {
    const auto lock = lockRuntime();
    currentDevice();
    synchronize(anyStream(stream));
  });
}

Status synchronizeDevice(const char* call) {
  return api(call, [] {
    const auto lock = lockRuntime();
    const auto& streams = currentDevice().streams;
    for (Stream* stream : streams) requireNotCapturing(*stream);
    awaitRelease([&] {
      return std::ranges::all_of(streams, [](const Stream* each) { return each->held.empty(); });
    });
    std::for_each(streams.rbegin(), streams.rend(), [](Stream* stream) { finish(*stream); });
    for (Stream* stream : streams) stream->queue->reportFault();
  });
}

}  // namespace

void Queue::runFirst() {
  const Task task = std::move(tasks.front());
  tasks.pop_front();
  tensors -= task.tensors;
  try {
    task.work();
  } catch (const std::exception& error) {
    if (fault.empty()) fault = text(task.name, " failed on its stream: ", error.what());
  }
  ++finished;
}

void Queue::runUntil(uint64_t position) {
  while (finished < position) {
    if (!runEarliest(*card, tasks.front().launch)) runFirst();
  }
}

void Queue::runSlice(uint64_t position) {
  runUntil(position, std::chrono::steady_clock::now() + kSlice);
}

bool Queue::runUntil(uint64_t position, Deadline deadline) {
  while (finished < position) {
    if (!runEarliest(*card, tasks.front().launch)) {
      if (tasks.front().await && !tasks.front().await(deadline)) break;
      runFirst();
    }
    if (std::chrono::steady_clock::now() >= deadline) break;
  }
  return finished >= position;
}

void Queue::reportFault() {
  if (!fault.empty()) fail(kKernelFault, std::exchange(fault, {}));
  if (!inLaunchOrder()) return;
  // The streams then act as one, whose next wait reports whatever has failed.
  for (const Stream* stream : card->streams) {
    if (!stream->queue->fault.empty()) stream->queue->reportFault();
  }
}

void catchUp(Device& card) {
  while (runEarliest(card, UINT64_MAX)) continue;
}

void requireSpareStream(const Device& card) {
  require(card.streams.size() + card.streams_of_graphs < kMostStreams, kOutOfStreams,
          "the card has no stream left: it has ", kMostStreams, ", and graphs hold ",
          card.streams_of_graphs);
}

Stream* createStream(Device& card) {
  static int last_id = 0;
  watchForExit();
  requireSpareStream(card);
  Stream* stream = card.streams.emplace_back(Stream::create());
  stream->card = &card;
  stream->id = ++last_id;
  stream->priority = 0;
  stream->queue = std::make_shared<Queue>(Queue{&card});
  return stream;
}

void destroyStream(Stream& stream) {
  finish(stream);
  std::erase(stream.card->streams, &stream);
  stream.queue = nullptr;
  stream.capture = nullptr;
  stream.update = nullptr;
  stream.destroy();
}

Stream& currentStream(Stream* handle) {
  const Device& card = currentDevice();
  Stream& stream = handle ? Stream::get(handle) : *card.default_stream;
  require(stream.card == &card, kForeignStream, "the stream belongs to card ", stream.card->id,
          ", and this thread is on card ", card.id);
  if (tracing()) traceMembers(text("\"stream\":", stream.id));
  return stream;
}

void enqueue(Stream& stream, Task task) {
  if (stream.capture) return capture(stream, std::move(task));
  if (stream.update) task = asUpdate(stream, std::move(task));
  if (!settings.computes()) {
    if (task.bind) task.bind(stream, task);
    return task.work();
  }
  renewPatience();
  if (!stream.held.empty() || !admit(stream, task)) hold(stream, std::move(task));
  releaseHeld();
}

bool admit(Stream& stream, Task& task) {
  if (task.bind && !task.bind(stream, task)) return false;
  sanitize(stream, task);
  Queue& queue = *stream.queue;
  if (queue.tasks.size() >= kQueueDepth) queue.runUntil(queue.finished + kQueueDepth / 2);
  while (queue.tensors > kMostQueuedTensors) queue.runUntil(queue.finished + 1);
  queue.tensors += task.tensors;
  task.launch = ++launches;
  queue.tasks.push_back(std::move(task));
  ++queue.enqueued;
  if (settings.sanitize) advanceByChance(*stream.card);
  // A card gets on with its work unasked, and another process can see that but cannot ask.
  if (sharesMemory()) catchUp(*stream.card);
  return true;
}

void synchronize(Stream& stream) {
  stream.card->requireReachable();
  requireNotCapturing(stream);
  finish(stream);
  stream.queue->reportFault();
}

bool mayRunKernel() { return !(abandoned = exiting); }
bool kernelsWereAbandoned() { return abandoned; }

// Not CANN's: the late order from now on, for a client's own tests.
ACL_API void devicehubEmulatorRunLate() { late_on_request = true; }

ACL_API int aclrtCreateStream(Stream** stream) { return create(__func__, stream); }

ACL_API int aclrtCreateStreamWithConfig(Stream** stream, uint32_t priority, uint32_t /*flags*/) {
  return create(__func__, stream, static_cast<int32_t>(priority));
}

ACL_API int aclrtDeviceGetStreamPriorityRange(int32_t* least, int32_t* greatest) {
  return api(__func__, [&] {
    if (least) *least = kLeastPriority;
    if (greatest) *greatest = 0;
  });
}

ACL_API int aclrtStreamGetPriority(Stream* stream, uint32_t* priority) {
  return api(__func__, [&] { pointee(priority) = anyStream(stream).priority; });
}

ACL_API int aclrtDestroyStream(Stream* stream) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    requireNotCapturing(Stream::get(stream));
    destroyStream(*stream);
  });
}

ACL_API int aclrtDestroyStreamForce(Stream* stream) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    Queue& queue = *Stream::get(stream).queue;
    dropHeld(*stream);
    queue.tasks.clear();
    queue.tensors = 0;
    queue.finished = queue.enqueued;
    destroyStream(*stream);
  });
}

ACL_API int aclrtStreamGetId(Stream* stream, int32_t* id) {
  return api(__func__, [&] { pointee(id) = anyStream(stream).id; });
}

// In either mode a stream here carries on after a failed task, and the next wait reports it.
ACL_API int aclrtSetStreamFailureMode(Stream* stream, uint64_t /*mode*/) {
  return api(__func__, [&] { anyStream(stream); });
}

// Of the attributes, the failure mode (1) and what is kept for the profiler (4) change nothing
// here.
ACL_API int aclrtSetStreamAttribute(Stream* stream, int attribute, void* /*value*/) {
  return api(__func__, [&] {
    anyStream(stream);
    require(attribute == 1 || attribute == 4, kUnsupported, "attribute ", attribute,
            " is not emulated");
  });
}

ACL_API int aclrtSynchronizeStream(Stream* stream) { return synchronizeStream(__func__, stream); }

ACL_API int aclrtSynchronizeStreamWithTimeout(Stream* stream, int32_t /*milliseconds*/) {
  return synchronizeStream(__func__, stream);
}

ACL_API int aclrtSynchronizeDevice() { return synchronizeDevice(__func__); }

ACL_API int aclrtSynchronizeDeviceWithTimeout(int32_t /*milliseconds*/) {
  return synchronizeDevice(__func__);
}

// Answers first and works afterwards: pending work is seen as such, and polling comes to an end.
ACL_API int aclrtStreamQuery(Stream* handle, int* not_ready) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    Stream& stream = anyStream(handle);
    stream.card->requireReachable();
    requireNotCapturing(stream);
    pointee(not_ready) = !stream.queue->tasks.empty() || !stream.held.empty();
    if (!stream.held.empty()) pollHeld();
    if (!*not_ready) orderAfter(nullptr, clockOf(stream));
    stream.queue->runSlice(stream.queue->enqueued);
  });
}

}  // namespace emulator
