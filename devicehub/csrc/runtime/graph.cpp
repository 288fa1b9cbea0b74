#include "runtime/graph.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>

#if __has_include(<ATen/core/GraphImplInterface.h>)
#include <ATen/core/GraphImplInterface.h>
#define DEVICEHUB_HAS_ACCELERATOR_GRAPH
#endif

#include "runtime/allocator.h"
#include "runtime/generator.h"
#include "runtime/host_wait.h"
#include "runtime/watch.h"

namespace devicehub {

uint64_t Graph::new_pool() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

Graph::~Graph() {
  if (!backend.may_release()) return;
  // Its wait may find that a replay has failed. That is raised only once, so a second try can work.
  std::exception_ptr failure;
  for (int attempt = 0; attempt < 2 && capture_; ++attempt) {
    try {
      reset();
    } catch (const std::exception& error) {
      const auto* known = dynamic_cast<const c10::Error*>(&error);
      if (!failure && !replayed_on_.empty() && known && is_device_failure(*known)) {
        failure = std::current_exception();
      } else {
        TORCH_WARN("A graph could not be released: ", error.what());
      }
    }
  }
  if (failure) raise_at_next_wait(failure);
}

void Graph::begin(uint64_t pool) {
  const auto& api = backend.device;
  TORCH_CHECK_NOT_IMPLEMENTED(api.capture_begin, backend.name, " cannot capture graphs.");
  TORCH_CHECK(!capture_,
              "This graph has been captured already: call reset() first, or make another.");
  origin_ = Stream::current(resolve_card(-1));
  TORCH_CHECK(origin_.index != 0, "A graph cannot be captured on the default stream: use torch.",
              backend.name, ".graph(), or capture inside `with torch.", backend.name,
              ".Stream():`.");
  TORCH_CHECK(!origin_.capture(), "The stream is already being captured into another graph.");
  check(api.capture_begin(api.table.context, origin_.card, origin_.handle()), api.table,
        "beginning a capture");
  capture_ = std::make_shared<Capture>(
      Capture{pool ? pool : new_pool(), origin_.index == kHiddenCaptureStream});
  Capture::set_begun(capture_);
  capturing_ = true;
  // A cast from before would go stale in the graph, and one from within has no values yet after it.
  at::autocast::clear_cache();
  retain_pool(origin_.card, capture_->pool);
  origin_.begin_capture(capture_.get());
}

void Graph::end() {
  TORCH_CHECK(capturing_, "This graph is not being captured.");
  const auto& api = backend.device;
  capturing_ = false;
  // A device may take a stream for unjoined if it has so much as recorded an event since it joined
  // back. If the capture is spoilt this fails too, and ending it says why.
  try {
    origin_.rejoin_capture();
  } catch (const c10::Error&) {
  }
  const dh_status status =
      api.capture_end(api.table.context, origin_.card, origin_.handle(), &handle_);
  origin_.end_capture();
  capture_->close();
  at::autocast::clear_cache();
  if (status != DH_OK) {
    handle_ = nullptr;
    reset();
    fail(status, api.table, "ending a capture");
  }
}

void Graph::replay() {
  TORCH_CHECK(handle_, "This graph holds no finished capture.");
  const Stream stream = Stream::current(origin_.card);
  TORCH_CHECK(!Capture::of_this_thread(),
              "A graph cannot be replayed while another is being captured.");
  TORCH_CHECK(!capture_->is_stale(),
              "A tensor that this graph uses has moved since the capture, by a resize or a change "
              "of format: capture the graph again.");
  if (std::find(replayed_on_.begin(), replayed_on_.end(), stream) == replayed_on_.end()) {
    // The generators' words were allocated on the default stream, which may still be using them.
    if (stream.index != 0) Event(Stream{stream.card, 0}).block(stream);
    replayed_on_.push_back(stream);
  }
  for (const GraphGenerator& entry : capture_->generators) {
    if (!entry.offset.defined()) continue;
    const c10::InferenceMode in_or_out_of_it;
    const RandomState state = draw(entry.generator, stream.card, entry.increment);
    at::Tensor(entry.seed).fill_(static_cast<int64_t>(state.seed));
    at::Tensor(entry.offset).fill_(static_cast<int64_t>(state.offset));
  }
  const auto& api = backend.device;
  Watch watch("graph replay", stream);
  check(api.graph_launch(api.table.context, stream.card, handle_, stream.handle()), api.table,
        "replaying a graph");
  watch.launched();
}

void Graph::reset() {
  if (capturing_) end();
  if (!capture_) return;
  for (Stream stream : replayed_on_) stream.synchronize();
  replayed_on_.clear();
  const auto& api = backend.device;
  if (handle_) api.graph_destroy(api.table.context, origin_.card, std::exchange(handle_, nullptr));
  release_pool(origin_.card, std::exchange(capture_, nullptr)->pool);
}

uint64_t Graph::pool() const {
  TORCH_CHECK(capture_, "A graph has a pool only once it is captured.");
  return capture_->pool;
}

#ifdef DEVICEHUB_HAS_ACCELERATOR_GRAPH
namespace {

struct AcceleratorGraph final : at::GraphImplInterface {
  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode) override {
    graph.begin(pool.second);
  }
  void capture_end() override { graph.end(); }
  void instantiate() override {}  // a finished capture is ready to launch
  void replay() override { graph.replay(); }
  void reset() override { graph.reset(); }
  c10::MempoolId_t pool() const override { return {0, graph.pool()}; }
  void enable_debug_mode() override { debug_dump(""); }
  void debug_dump(const std::string&) override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "The graphs of ", backend.name, " cannot be dumped.");
  }

  Graph graph;
};

}  // namespace

void install_graphs() {
  at::GraphImplRegistry()->Register(c10::DeviceTypeName(kDeviceType, false), [](at::GraphImplArgs) {
    return std::make_unique<AcceleratorGraph>();
  });
}
#else
void install_graphs() {}
#endif

}  // namespace devicehub
