#include "runtime/waiting.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "runtime/memory.h"

namespace emulator {
namespace {

using namespace std::chrono_literals;

constexpr auto kPatience = 10s;
// A host that asks less often than this has other things to do.
constexpr auto kLongestPause = 1s;

auto& held_streams = *new std::vector<Stream*>;
std::optional<Deadline> waiting_since;
Deadline last_asked;
bool given_up = false;

struct Write {
  uint64_t value;
  std::shared_ptr<Record> record;
};
auto& latest_writes = *new std::map<const void*, Write>;

char* memoryOf(const char* call, const Device& card, const Word& word) {
  const void* address = word.get();
  return onDevice(address) ? reach(call, card, address, sizeof *word) : untagged(address);
}

bool satisfies(uint64_t found, uint64_t value, Comparison comparison) {
  switch (comparison) {
    case kAtLeast:
      return found >= value;
    case kEqual:
      return found == value;
    case kAnyBitSet:
      return found & value;
    default:
      return ~(found | value);
  }
}

Word deviceWord(const char* call, const Stream& stream, void* address) {
  require(onDevice(address), kBadArgument, address, " is not device memory");
  reach(call, *stream.card, address, sizeof(uint64_t));
  return {Word(), static_cast<uint64_t*>(address)};
}

// Whether any task was queued. The call that launched it has returned, so a finding is a fault.
bool release(Stream& stream) {
  const size_t before = stream.held.size();
  for (; !stream.held.empty(); stream.held.pop_front()) {
    try {
      if (!admit(stream, stream.held.front())) break;
    } catch (const Error& error) {
      if (stream.queue->fault.empty()) stream.queue->fault = error.what();
    }
  }
  return stream.held.size() < before;
}

}  // namespace

void Record::place(const Stream& stream) {
  queue = stream.queue;
  position = queue->enqueued + settings.computes();
  clock = clockOf(stream);
}

void Record::await() const {
  awaitRelease([this] { return queue != nullptr; });
  queue->runUntil(position);
}

void waitFor(const std::shared_ptr<Record>& record, const Stream& stream, Task& task) {
  orderAfter(&stream, record->clock);
  task.work = [=] { record->await(); };
  task.may_run_early = [=] { return record->happened(); };
  task.await = [=](Deadline deadline) {
    return record->queue->runUntil(record->position, deadline);
  };
}

void hold(Stream& stream, Task task) {
  if (stream.held.empty()) held_streams.push_back(&stream);
  stream.held.push_back(std::move(task));
}

void dropHeld(Stream& stream) {
  stream.held.clear();
  std::erase(held_streams, &stream);
}

void releaseHeld() {
  while (std::ranges::any_of(held_streams, [](Stream* stream) { return release(*stream); })) {
    std::erase_if(held_streams, [](const Stream* stream) { return stream->held.empty(); });
  }
}

void awaitRelease(const std::function<bool()>& released) {
  while (!released()) {
    sleepUnlocked(1ms);
    pollHeld();
  }
}

void pollHeld() {
  // A kernel or a copy may write the word too.
  for (const Stream* stream : held_streams) catchUp(*stream->card);
  releaseHeld();
  const Deadline now = std::chrono::steady_clock::now();
  if (!waiting_since || now - last_asked > kLongestPause) waiting_since = now;
  last_asked = now;
  if (now - *waiting_since < kPatience) return;
  given_up = true;
  releaseHeld();
  given_up = false;
}

bool hasGivenUp() { return given_up; }
void renewPatience() { waiting_since.reset(); }

void writeWord(const char* call, Stream& stream, const Word& word, uint64_t value) {
  const auto write = [=, card = stream.card] {
    std::memcpy(memoryOf(call, *card, word), &value, sizeof value);
  };
  const auto announce = [=](const Stream& on, Task&) {
    const auto record = std::make_shared<Record>();
    record->place(on);
    ++record->clock[on.id];  // whoever sees the value comes after the write itself
    latest_writes[word.get()] = {value, record};
    return true;
  };
  enqueue(stream, {.name = call,
                   .work = write,
                   .accesses = {{word.get(), sizeof value, true}},
                   .bind = announce});
}

void waitForWord(const char* call, Stream& stream, const Word& word, uint64_t value,
                 Comparison comparison) {
  const auto bind = [=](const Stream& on, Task& task) {
    const auto latest = latest_writes.find(word.get());
    const Write* write = latest == latest_writes.end() ? nullptr : &latest->second;
    uint64_t found = write ? write->value : 0;
    if (!write || write->record->happened()) {
      std::memcpy(&found, memoryOf(call, *on.card, word), sizeof found);
    }
    if (satisfies(found, value, comparison)) {
      if (write) waitFor(write->record, on, task);
      return true;
    }
    if (!hasGivenUp()) return false;
    task.work = [] {
      fail(kKernelFault,
           "it would wait for ever: nothing has recorded the external event, or written the value, "
           "that it waits for");
    };
    return true;
  };
  enqueue(stream, {.name = call, .work = [] {}, .bind = bind});
}

ACL_API int aclrtValueWrite(void* address, uint64_t value, uint32_t flag, Stream* handle) {
  const char* call = __func__;
  return api(call, [&] {
    const auto lock = lockRuntime();
    Stream& stream = currentStream(handle);
    require(flag == 0, kBadArgument, "the flag must be 0");
    writeWord(call, stream, deviceWord(call, stream, address), value);
  });
}

ACL_API int aclrtValueWait(void* address, uint64_t value, uint32_t comparison, Stream* handle) {
  const char* call = __func__;
  return api(call, [&] {
    const auto lock = lockRuntime();
    Stream& stream = currentStream(handle);
    require(comparison <= kAnyBitClearInBoth, kBadArgument, "there is no comparison ", comparison);
    waitForWord(call, stream, deviceWord(call, stream, address), value, Comparison(comparison));
  });
}

}  // namespace emulator
