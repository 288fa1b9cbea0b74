// The device's timeline for a profile, from two events around each kernel and copy.
#pragma once

#include <memory>

#include "runtime/streams.h"

namespace devicehub {

inline std::atomic<bool> profiling = false;

// The profiler's numbers for the calls that this thread is inside.
inline thread_local std::vector<uint64_t> open_operators;

struct Span {
  const char* name;
  Stream stream;
  bool is_copy;
  uint64_t operator_id = 0;  // the profiler's number for the call that launched it
  std::optional<Event> start, end;
  int64_t start_ns = 0, end_ns = 0;
};

// Made just before one kernel or copy. Outside a profile it costs one load.
class SpanTimer {
 public:
  // `name` lives as long as the process.
  SpanTimer(const char* name, Stream stream, bool is_copy = false) {
    if (profiling.load(std::memory_order_relaxed)) [[unlikely]] {
      begin(name, stream, is_copy);
    }
  }
  SpanTimer(const SpanTimer&) = delete;

  // Not for work that was declined or failed.
  void launched() {
    if (span_) [[unlikely]] {
      end();
    }
  }

 private:
  struct Deleter {
    void operator()(Span* span) const;
  };

  void begin(const char* name, Stream stream, bool is_copy);
  void end();

  std::unique_ptr<Span, Deleter> span_;
};

// Waits for the spans so far, and starts afresh.
std::vector<std::unique_ptr<Span>> take_timeline();

}  // namespace devicehub
