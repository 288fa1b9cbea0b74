#include "runtime/sanitizer.h"

#include <algorithm>
#include <cstdio>

#include "runtime/memory.h"

namespace emulator {
namespace {

// Of a stream that nobody waits for, only the latest accesses are remembered.
constexpr size_t kMostAccesses = 1 << 14;

// What the host has not waited for yet.
auto& unfinished = *new Ledger;
auto& stream_clocks = *new std::map<int, Clock>;

uint64_t positionIn(const Clock& clock, int stream) {
  const auto found = clock.find(stream);
  return found == clock.end() ? 0 : found->second;
}

std::string sideOf(const char* name, bool replayed, int stream, const Access& access) {
  return text(name, replayed ? " in a graph" : "",
              stream ? text(" on stream ", stream) : " on the host",
              access.writes ? " writes" : " reads");
}

bool frees(const Task& task) { return std::string_view(task.name).starts_with("aclrtFree"); }

// Clients keep freed blocks and hand them out again, so a use after free mostly shows as a race.
const char* adviceFor(const Task& task, const Access& access) {
  if (frees(task)) return ". This is a use after free";
  if (std::string_view(task.name) == kUpdateName) return "";
  return access.writes ? ". If these are two tensors, this is a use after free: the earlier one "
                         "was deleted without record_stream"
                       : "";
}

void noteWrites(const Task& task) {
  for (const Access& access : task.accesses) {
    if (access.writes) noteWriter(access.address, access.bytes, task.name);
  }
}

}  // namespace

void merge(Clock& into, const Clock& other) {
  for (const auto& [stream, tasks] : other) into[stream] = std::max(into[stream], tasks);
}

void reportFinding(const std::string& finding, Status status) {
  std::fprintf(stderr, "sanitizer: %s\n", finding.c_str());
  fail(status, finding);
}

void Ledger::check(const Stream* stream, const Clock& clock, const Task& task) const {
  const auto side = [&](const Access& access) {
    return sideOf(task.name, task.replayed, stream ? stream->id : 0, access);
  };
  for (const Access& access : task.accesses) {
    if (const auto misuse = misuseOf(access.address, access.bytes)) {
      reportFinding(text(misuse->kind, ": ", side(access), " ", misuse->memory));
    }
  }
  for (const auto& [id, entries] : by_stream_) {
    const uint64_t finished = positionIn(clock, id);
    for (auto earlier = entries.rbegin(); earlier != entries.rend() && earlier->position > finished;
         ++earlier) {
      for (const Access& access : task.accesses) {
        if (!conflict(access, earlier->access)) continue;
        reportFinding(text("race: ", side(access), " memory at ", access.address, " that ",
                           sideOf(earlier->name, earlier->replayed, id, earlier->access),
                           ", and nothing makes it wait for that", adviceFor(task, access)));
      }
    }
  }
}

void Ledger::note(const Stream& stream, uint64_t position, const Task& task) {
  auto& entries = by_stream_[stream.id];
  for (const Access& access : task.accesses) {
    entries.push_back({access, task.name, task.replayed, position});
  }
  while (entries.size() > kMostAccesses) entries.pop_front();
}

void Ledger::forget(const Clock& finished) {
  for (auto& [id, entries] : by_stream_) {
    const uint64_t last = positionIn(finished, id);
    while (!entries.empty() && entries.front().position <= last) entries.pop_front();
  }
  std::erase_if(by_stream_, [](const auto& stream) { return stream.second.empty(); });
}

bool Ledger::conflictsWith(const Access& access) const {
  return std::ranges::any_of(by_stream_, [&](const auto& stream) {
    return std::ranges::any_of(stream.second,
                               [&](const Entry& entry) { return conflict(access, entry.access); });
  });
}

void sanitize(const Stream& stream, const Task& task) {
  if (!settings.sanitize || task.accesses.empty()) return;
  Clock& clock = stream_clocks[stream.id];
  unfinished.check(&stream, clock, task);
  unfinished.note(stream, ++clock[stream.id], task);
  noteWrites(task);
}

void sanitizeOnHost(const char* call, std::vector<Access> accesses) {
  if (!settings.sanitize) return;
  const Task task{.name = call, .accesses = std::move(accesses)};
  unfinished.check(nullptr, {}, task);
  if (!frees(task)) noteWrites(task);
}

bool isContended(const Access& access) { return unfinished.conflictsWith(access); }

Clock clockOf(const Stream& stream) {
  return settings.sanitize ? stream_clocks[stream.id] : Clock();
}

void orderAfter(const Stream* waiter, const Clock& clock) {
  if (!settings.sanitize) return;
  if (waiter) return merge(stream_clocks[waiter->id], clock);
  unfinished.forget(clock);
}

}  // namespace emulator
