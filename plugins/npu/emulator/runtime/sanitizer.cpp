#include "runtime/sanitizer.h"

#include <algorithm>

namespace emulator {
namespace {

// Of a stream that nobody waits for, only the latest accesses are remembered.
constexpr size_t kMostAccesses = 1 << 14;

struct Pending {
  Access access;
  const char* name;
  uint64_t task;
};

struct History {
  Clock clock;
  // What the host has not waited for yet.
  std::deque<Pending> pending;
};

auto& histories = *new std::map<int, History>;
auto& host_clock = *new Clock;

void merge(Clock& into, const Clock& other) {
  for (const auto& [stream, tasks] : other) into[stream] = std::max(into[stream], tasks);
}

bool conflict(const Access& a, const Access& b) {
  const auto start = [](const Access& access) {
    return reinterpret_cast<uintptr_t>(access.address);
  };
  if (!(a.writes || b.writes) || a.bytes == 0 || b.bytes == 0) return false;
  // A view with gaps is sure to touch only its first element.
  const size_t a_bytes = a.dense ? a.bytes : 1, b_bytes = b.dense ? b.bytes : 1;
  const bool contained = (a.dense && start(a) <= start(b) && start(b) < start(a) + a_bytes) ||
                         (b.dense && start(b) <= start(a) && start(a) < start(b) + b_bytes);
  return contained || start(a) == start(b);
}

const char* verb(const Access& access) { return access.writes ? " writes" : " reads"; }

}  // namespace

void checkRaces(const Stream* stream, const char* name, std::span<const Access> accesses) {
  if (!settings.sanitize || (stream && stream->capture)) return;
  Clock& known = stream ? histories[stream->id].clock : host_clock;
  for (const auto& [id, history] : histories) {
    const uint64_t finished = known[id];
    for (auto earlier = history.pending.rbegin();
         earlier != history.pending.rend() && earlier->task > finished; ++earlier) {
      for (const Access& access : accesses) {
        if (!conflict(access, earlier->access)) continue;
        fail(kKernelFault, "race: ", name,
             stream ? text(" on stream ", stream->id) : " on the host", verb(access), " memory at ",
             access.address, " that ", earlier->name, " on stream ", id, verb(earlier->access),
             ", and nothing makes it wait for that");
      }
    }
  }
  if (!stream) return;
  auto& pending = histories[stream->id].pending;
  const uint64_t task = ++known[stream->id];
  for (const Access& access : accesses) pending.push_back({access, name, task});
  while (pending.size() > kMostAccesses) pending.pop_front();
}

Clock clockOf(const Stream& stream) {
  return settings.sanitize ? histories[stream.id].clock : Clock();
}

void orderAfter(const Stream* waiter, const Clock& clock) {
  if (!settings.sanitize) return;
  if (waiter) return merge(histories[waiter->id].clock, clock);
  merge(host_clock, clock);
  for (auto& [id, history] : histories) {
    while (!history.pending.empty() && history.pending.front().task <= host_clock[id])
      history.pending.pop_front();
  }
}

}  // namespace emulator
