// Watching the work that is given to a stream: timing it for a profile, and waiting for it.
#pragma once

#include <memory>

#include "runtime/streams.h"

namespace devicehub {

enum WatchReason { kProfiling = 1, kBlocking = 2 };
inline std::atomic<int> watch_reasons = 0;

struct Span;

// Made just before one kernel or copy. While there is no reason to watch, it costs one load.
class Watch {
 public:
  // `name` lives as long as the process.
  Watch(const char* name, Stream stream, bool is_copy = false) {
    if (watch_reasons.load(std::memory_order_relaxed)) [[unlikely]] {
      begin(name, stream, is_copy);
    }
  }
  Watch(const Watch&) = delete;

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

// Offers torch.profiler the device's timeline.
void install_profiler();

}  // namespace devicehub
