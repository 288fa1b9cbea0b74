// Kineto, behind torch.profiler, takes further timelines from child profilers. Ours needs only
// events, so it serves every plugin.
#include <c10/util/ApproximateClock.h>
#include <kineto/libkineto.h>
#include <kineto/output_base.h>
#include <torch/csrc/profiler/stubs/base.h>

#include "runtime/timeline.h"
#include "torch_glue/install.h"

namespace devicehub {
namespace {

using libkineto::ActivityType;

class Session final : public libkineto::IActivityProfilerSession {
 public:
  void start() override { profiling = true; }

  void stop() override {
    profiling = false;
    spans_ = take_timeline();
  }

  void pushCorrelationId(uint64_t id) override { open_operators.push_back(id); }
  void popCorrelationId() override {
    if (!open_operators.empty()) open_operators.pop_back();
  }

  void processTrace(libkineto::ActivityLogger& logger) override { processTrace(logger, {}, 0, 0); }

  void processTrace(libkineto::ActivityLogger& logger,
                    libkineto::getLinkedActivityCallback find_operator, int64_t start_ns,
                    int64_t) override {
    std::set<std::pair<int, int>> lanes;
    for (const auto& span : spans_) {
      buffer_->emplace_activity(
          buffer_->span, span->is_copy ? ActivityType::GPU_MEMCPY : ActivityType::CONCURRENT_KERNEL,
          "[" + backend.name + "] " + span->name);
      libkineto::GenericTraceActivity& activity = *buffer_->activities.back();
      activity.startTime = span->start_ns;
      activity.endTime = span->end_ns;
      activity.device = span->stream.card;
      activity.resource = span->stream.index;
      if (find_operator && span->operator_id) activity.linked = find_operator(span->operator_id);
      logger.handleActivity(activity);
      if (lanes.emplace(span->stream.card, span->stream.index).second)
        name_lane(logger, span->stream, start_ns);
    }
  }

  std::vector<std::string> errors() override { return {}; }
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override { return nullptr; }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override {
    return std::move(buffer_);
  }

 private:
  static void name_lane(libkineto::ActivityLogger& logger, Stream stream, int64_t time) {
    constexpr int64_t kBelowEveryProcess = 1 << 23;
    logger.handleDeviceInfo(
        {stream.card, kBelowEveryProcess + stream.card, backend.name, device_of(stream.card).str()},
        time);
    // The order of the numbers differs between releases of torch.
    libkineto::ResourceInfo lane{0, 0, 0, "stream " + std::to_string(stream.index)};
    lane.deviceId = stream.card;
    lane.id = lane.sortIndex = stream.index;
    logger.handleResourceInfo(lane, time);
  }

  std::vector<std::unique_ptr<Span>> spans_;
  std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ =
      std::make_unique<libkineto::CpuTraceBuffer>();
};

struct Profiler final : libkineto::IActivityProfiler {
  using Types = std::set<ActivityType>;
  using Made = std::unique_ptr<libkineto::IActivityProfilerSession>;

  const std::string& name() const override { return backend.name; }
  const Types& availableActivities() const override { return types; }

  Made configure(const Types& wanted, const libkineto::Config&) override {
    return wanted.contains(ActivityType::CONCURRENT_KERNEL) ? std::make_unique<Session>() : nullptr;
  }
  Made configure(int64_t, int64_t, const Types& wanted, const libkineto::Config& config) override {
    return configure(wanted, config);
  }

  const Types types{ActivityType::CONCURRENT_KERNEL, ActivityType::GPU_MEMCPY};
};

// torch.autograd.profiler, without Kineto's timeline, itself puts events around each operator.
struct OperatorEvents final : torch::profiler::impl::ProfilerStubs {
  using Handle = torch::profiler::impl::ProfilerVoidEventStub;

  void record(c10::DeviceIndex* card, Handle* handle, int64_t* host_ns) const override {
    const Stream stream = Stream::current(resolve_card(-1));
    if (card) *card = static_cast<c10::DeviceIndex>(stream.card);
    if (host_ns) *host_ns = c10::getTime();
    const auto event = std::make_shared<Event>(stream.card, true);
    event->record(stream);
    *handle = event;
  }

  float elapsed(const Handle* start, const Handle* end) const override {
    const auto& last = *static_cast<const Event*>(end->get());
    last.synchronize();
    return static_cast<float>(1e3 * last.milliseconds_since(*static_cast<Event*>(start->get())));
  }

  bool enabled() const override { return true; }
  void synchronize() const override { synchronize_card(resolve_card(-1)); }
  void onEachDevice(std::function<void(int)> visit) const override {
    for (int card = 0; card < card_count(); ++card) visit(card);
  }
  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
};

}  // namespace

void install_profiler() {
  torch::profiler::impl::registerPrivateUse1Methods(new OperatorEvents);
  libkineto::api().registerProfilerFactory([] { return std::make_unique<Profiler>(); });
}

}  // namespace devicehub
