// The times in DDP's statistics. Without them, every DDP program gets a warning.
#include <map>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "runtime/streams.h"

namespace devicehub::distributed {
namespace {

class StreamTimer final : public c10d::Timer {
 public:
  explicit StreamTimer(c10::Device device) : card_(resolve_card(device.index())) {}

  void record(Event point) override {
    Timer::record(point);
    events_.erase(point);
    if (capture_of_this_thread()) return;
    events_.try_emplace(point, card_, /*timing=*/true).first->second.record(Stream::current(card_));
  }

  std::optional<int64_t> measureDifference(Event start, Event end) override {
    if (capture_of_this_thread() || !events_.contains(start) || !events_.contains(end)) return {};
    const devicehub::Event &first = events_.at(start), &last = events_.at(end);
    first.synchronize();
    last.synchronize();
    const double nanoseconds = last.milliseconds_since(first) * 1e6;
    // The two may belong to different steps.
    return nanoseconds < 0 ? std::nullopt : std::optional<int64_t>(nanoseconds);
  }

 private:
  const int card_;
  std::map<Event, devicehub::Event> events_;
};

const c10d::RegistererTimerRegistry kTimer(
    kDeviceType, c10d::TimerRegistry(), c10d::RegistererTimerRegistry::DefaultCreator<StreamTimer>);

}  // namespace
}  // namespace devicehub::distributed
