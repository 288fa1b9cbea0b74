// Finds memory that two streams, or a stream and the host, use with nothing to order them. It goes
// by what was waited for and not by what happened to run first. All of this needs the runtime's
// lock, and checks nothing unless the settings ask for it.
#pragma once

#include <map>

#include "runtime/stream.h"

namespace emulator {

// For each stream's id, how many of its tasks are known to come before a point.
using Clock = std::map<int, uint64_t>;

void merge(Clock& into, const Clock& other);

// Throws. Clients drop some of CANN's errors, and the text of others, so this also prints it.
[[noreturn]] void reportFinding(const std::string& finding, Status status = kKernelFault);

// The accesses that later ones could race with: those of all streams, or of one capture.
class Ledger {
 public:
  // Throws if the task, which comes after `clock`, races or strays outside live memory. A null
  // stream is the host.
  void check(const Stream* stream, const Clock& clock, const Task& task) const;
  void note(const Stream& stream, uint64_t position, const Task& task);
  void forget(const Clock& finished);
  bool conflictsWith(const Access& access) const;

 private:
  struct Entry {
    Access access;
    const char* name;
    bool replayed;
    uint64_t position;
  };
  std::map<int, std::deque<Entry>> by_stream_;
};

// Checks a task that is about to be queued, and notes it.
void sanitize(const Stream& stream, const Task& task);
// The same for what a call does at once.
void sanitizeOnHost(const char* call, std::vector<Access> accesses);

// Whether work that the host has not waited for conflicts with this.
bool isContended(const Access& access);

// What has finished once the stream's work so far has.
Clock clockOf(const Stream& stream);
void orderAfter(const Stream* waiter, const Clock& clock);

}  // namespace emulator
