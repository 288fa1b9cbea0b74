#include "runtime/graph.h"

#include <algorithm>
#include <utility>

namespace emulator {
namespace {

enum Mode : int { kGlobal, kThreadLocal, kRelaxed };
enum State : int { kFinished, kActive, kInvalidated };

}  // namespace

struct Model;

struct Graph {
  // The order of capture is one that respects every event between the streams.
  std::vector<Task> tasks;
  std::map<Stream*, Clock> members;
  Ledger ledger;
  TaskGroups groups;
  Stream* origin;
  Model* model;
  Mode mode;
  std::thread::id thread = std::this_thread::get_id();
  State state = kActive;
};

struct Model : Handle<Model> {
  static constexpr const char* kName = "model";
  std::shared_ptr<Graph> graph;
  Device* card;
};

namespace {

auto& open_captures = *new std::vector<Graph*>;
thread_local int thread_mode = kGlobal;

Clock& addMember(const std::shared_ptr<Graph>& graph, Stream& stream) {
  if (!stream.capture) {
    requireSpareStream(*stream.card);
    ++stream.card->streams_of_graphs;
    stream.capture = graph;
  }
  return graph->members[&stream];
}

void destroy(Model& model) {
  model.card->streams_of_graphs -= model.graph->members.size();
  model.graph->groups.destroy();
  model.graph = nullptr;
  model.destroy();
}

// Recording and waiting advance a member's clock too. So each must end on a recording that has been
// waited for, as CANN demands; CUDA asks only that its kernels are.
bool allJoined(Graph& graph) {
  Clock& end = graph.members[graph.origin];
  return std::ranges::all_of(graph.members, [&](auto& member) {
    return end[member.first->id] == member.second[member.first->id];
  });
}

}  // namespace

void capture(Stream& stream, Task task) {
  Graph& graph = *stream.capture;
  require(graph.state == kActive, kCaptureInvalidated,
          "a wait across captures has spoilt this one");
  graph.groups.add(stream, &task);
  Clock& clock = graph.members[&stream];
  if (settings.sanitize) {
    graph.ledger.check(&stream, clock, task);
    graph.ledger.note(stream, clock[stream.id] + 1, task);
  }
  ++clock[stream.id];
  graph.tasks.push_back(std::move(task));
  graph.tasks.back().replayed = true;
}

bool isOpen(const Graph& graph) { return graph.state != kFinished; }

TaskGroups& groupsOf(Graph& graph) { return graph.groups; }

Clock recordInCapture(Stream& stream) {
  stream.capture->groups.add(stream, nullptr);
  Clock& clock = stream.capture->members[&stream];
  ++clock[stream.id];
  return clock;
}

void joinCapture(Stream& stream, const std::shared_ptr<Graph>& graph, const Clock& point) {
  require(&stream != stream.card->default_stream, kImplicitInCapture,
          "the default stream cannot join a capture");
  if (stream.capture && stream.capture != graph) {
    graph->state = stream.capture->state = kInvalidated;
    fail(kCaptureConflict, "the event belongs to another capture");
  }
  graph->groups.add(stream, nullptr);
  Clock& clock = addMember(graph, stream);
  merge(clock, point);
  ++clock[stream.id];
}

void requireNotCapturing(const Stream& stream) {
  require(!stream.capture, kStreamCaptured,
          "a stream cannot be waited for, queried or destroyed while it is captured");
}

void requireBlockingAllowed() {
  if (open_captures.empty() || thread_mode == kRelaxed) return;
  for (Graph* graph : open_captures) {
    const bool own = graph->thread == std::this_thread::get_id();
    if (graph->mode == kRelaxed || !(own || (graph->mode == kGlobal && thread_mode == kGlobal))) {
      continue;
    }
    fail(kIllegalInCapture, "blocking copies and memsets are illegal during a capture");
  }
}

ACL_API int aclmdlRICaptureBegin(Stream* handle, int mode) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    Stream& stream = currentStream(handle);
    require(handle, kUnsupported, "the default stream cannot be captured");
    require(kGlobal <= mode && mode <= kRelaxed, kBadArgument, "there is no mode ", mode);
    require(!stream.capture, kStreamCaptured, "the stream is being captured already");
    const auto graph = std::make_shared<Graph>(Graph{.origin = &stream, .mode = Mode(mode)});
    addMember(graph, stream);
    Model* model = graph->model = Model::create();
    model->card = stream.card;
    model->graph = graph;
    open_captures.push_back(model->graph.get());
  });
}

ACL_API int aclmdlRICaptureGetInfo(Stream* handle, int* state, Model** model) {
  return api(__func__, [&] {
    const Graph* graph = handle ? Stream::get(handle).capture.get() : nullptr;
    if (state) *state = graph ? graph->state : kFinished;
    if (model) *model = graph ? graph->model : nullptr;
  });
}

ACL_API int aclmdlRICaptureEnd(Stream* handle, Model** model) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    const auto graph = currentStream(handle).capture;
    pointee(model) = nullptr;
    require(graph != nullptr, kStreamNotCaptured, "the stream is not being captured");
    require(graph->origin == handle, kCaptureUnmatched, "the capture began on another stream");
    require(graph->mode == kRelaxed || graph->thread == std::this_thread::get_id(),
            kCaptureWrongThread, "the capture began on another thread");
    for (auto& [member, point] : graph->members) member->capture = nullptr;
    std::erase(open_captures, graph.get());
    const bool spoilt = std::exchange(graph->state, kFinished) == kInvalidated;
    const bool in_group = !graph->groups.open.empty();
    if (spoilt || in_group || !allJoined(*graph)) {
      destroy(*graph->model);
      require(!spoilt, kCaptureInvalidated, "a wait across captures has spoilt this one");
      require(!in_group, kGroupState, "a task group has not ended");
      fail(kStreamUnjoined,
           "a stream that joined the capture has not joined back: its last task must be an event "
           "that is waited for");
    }
    *model = graph->model;
  });
}

ACL_API int aclmdlRICaptureThreadExchangeMode(int* mode) {
  return api(__func__, [&] { std::swap(pointee(mode), thread_mode); });
}

ACL_API int aclmdlRIExecuteAsync(Model* handle, Stream* stream_handle) {
  return api(__func__, [&] {
    spend(kLaunchCost);
    const auto lock = lockRuntime();
    Stream& stream = currentStream(stream_handle);
    const Model& model = Model::get(handle);
    require(model.graph->state == kFinished, kStreamCaptured, "the capture has not ended");
    require(model.card == stream.card, kForeignStream, "the model belongs to another card");
    require(!stream.capture, kStreamCaptured, "a model cannot be run inside a capture");
    require(!stream.update, kWrongKindOfTask, "a model cannot be run during an update");
    for (const Task& task : model.graph->tasks) enqueue(stream, task);
  });
}

ACL_API int aclmdlRIDestroy(Model* handle) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    Model& model = Model::get(handle);
    require(model.graph->state == kFinished, kStreamCaptured, "the capture has not ended");
    destroy(model);
  });
}

}  // namespace emulator
