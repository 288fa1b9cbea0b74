#include "runtime/timeline.h"

#include <cmath>
#include <map>
#include <mutex>

#include "runtime/host_wait.h"

namespace devicehub {
namespace {

// A card has only so many events, so those of finished work are given back on the way.
constexpr size_t kMostPendingSpans = 4096;

int64_t nanoseconds(double milliseconds) { return std::llround(milliseconds * 1e6); }

// Ties a card's clock to the host's.
struct Origin {
  explicit Origin(Stream stream) : event(stream.card, true) {
    event.record(stream);
    event.synchronize();
    host_ns = std::chrono::system_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
  }

  Event event;
  int64_t host_ns;
};

class Timeline {
 public:
  void prepare(Stream stream) {
    const Lock lock(mutex_);
    origins_.try_emplace(stream.card, stream);
  }

  void add(std::unique_ptr<Span> span) {
    const Lock lock(mutex_);
    if (!profiling || !origins_.contains(span->stream.card)) return;
    spans_.push_back(std::move(span));
    if (spans_.size() - timed_ > kMostPendingSpans) time_next();
  }

  std::vector<std::unique_ptr<Span>> take() {
    const Lock lock(mutex_);
    try {
      while (timed_ < spans_.size()) time_next();
    } catch (const std::exception& error) {
      TORCH_WARN("The profile lacks the last of the device's work: ", error.what());
      raise_at_next_wait(std::current_exception());
      spans_.resize(timed_);
    }
    timed_ = 0;
    origins_.clear();
    return std::exchange(spans_, {});
  }

 private:
  struct Lock {
    explicit Lock(std::mutex& mutex) : held(mutex) {}
    WithoutGil unlocked;
    std::lock_guard<std::mutex> held;
  };

  void time_next() {
    Span& span = *spans_[timed_];
    const Origin& origin = origins_.at(span.stream.card);
    span.end->synchronize();
    span.start_ns = origin.host_ns + nanoseconds(span.start->milliseconds_since(origin.event));
    span.end_ns = span.start_ns + nanoseconds(span.end->milliseconds_since(*span.start));
    span.start.reset();
    span.end.reset();
    ++timed_;
  }

  std::mutex mutex_;
  std::map<int, Origin> origins_;
  std::vector<std::unique_ptr<Span>> spans_;
  size_t timed_ = 0;
};

Timeline& timeline = *new Timeline;

}  // namespace

void SpanTimer::Deleter::operator()(Span* span) const { delete span; }

void SpanTimer::begin(const char* name, Stream stream, bool is_copy) {
  if (stream.capture()) return;  // nothing runs yet
  span_.reset(new Span{name, stream, is_copy});
  timeline.prepare(stream);
  if (!open_operators.empty()) span_->operator_id = open_operators.back();
  span_->end.emplace(stream.card, true);
  span_->start.emplace(stream.card, true).record(stream);
}

void SpanTimer::end() {
  span_->end->record(span_->stream);
  timeline.add(std::unique_ptr<Span>(span_.release()));
}

std::vector<std::unique_ptr<Span>> take_timeline() { return timeline.take(); }

}  // namespace devicehub
