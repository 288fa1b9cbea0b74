// Events: the only thing that orders one stream after another.
#include <signal.h>
#include <unistd.h>

#include "runtime/graph.h"
#include "runtime/waiting.h"

namespace emulator {
namespace {

constexpr uint32_t kSync = 1, kStreamProgress = 2, kTimeLine = 8, kExternal = 0x20, kIpc = 0x40;
constexpr size_t kMostEvents = 65536;

}  // namespace

struct Event : Handle<Event> {
  static constexpr const char* kName = "event";
  Device* card;
  uint32_t flags;
  bool resettable;  // not of the Ex kind
  // A wait binds to the latest recording, so the event may be recorded again.
  std::shared_ptr<Record> record;
  // An external event is only this, which a recording sets and a reset clears, in a graph too.
  Word word;
  // A recording in a capture only orders that capture. It hides `record` until the capture ends.
  std::shared_ptr<Graph> graph;
  Clock point;
  // Streams have no threads, so nothing would run this process's work while another waits for it.
  // Once another process may know the event, each recording therefore happens before it returns.
  bool exported;

  bool isCaptured() const { return graph && isOpen(*graph); }
};

namespace {

Status create(const char* call, Event** handle, uint32_t flags, bool resettable) {
  return api(call, [&] {
    require(!(flags & kIpc) || (flags == kIpc && !resettable), kBadArgument,
            "the IPC flag must stand alone, on an event of the Ex kind");
    require(!(flags & kExternal) || (flags == kExternal && resettable), kBadArgument,
            "the EXTERNAL flag must stand alone, on an event that is not of the Ex kind");
    require(!(flags & ~(kSync | kStreamProgress | kTimeLine | kExternal | kIpc)), kUnsupported,
            "event flags ", flags, " are not emulated");
    require(flags || resettable, kBadArgument, "an event of the Ex kind needs a flag");
    const auto lock = lockRuntime();
    Device& card = currentDevice();
    pointee(handle) = nullptr;
    require(!resettable || card.events < kMostEvents, kOutOfEvents, "the card has no event left");
    card.events += resettable;
    Event& event = *(*handle = Event::create());
    event.card = &card;
    event.flags = flags;
    event.resettable = resettable;
    event.exported = false;
    event.word = flags == kExternal ? std::make_shared<uint64_t>() : nullptr;
  });
}

Event& eventFor(Event* handle, const Stream& stream, bool waiting = false) {
  Event& event = Event::get(handle);
  require(!(event.flags == kIpc && stream.capture), kUnsupported,
          "an IPC event cannot be used in a capture");
  require(event.card == stream.card || (waiting && event.flags == kIpc), kBadArgument,
          "the event belongs to card ", event.card->id, ", and the stream to card ",
          stream.card->id);
  require(!(event.resettable && stream.capture) || event.word, kUnsupported,
          "only an external event or one of the Ex kind can be used in a capture");
  return event;
}

// Null for an event that was never recorded.
std::shared_ptr<const Record> observe(Event* handle) {
  Event::get(handle).card->requireReachable();
  require(!handle->word, kUnsupported, "the host cannot wait for or query an external event");
  require(!handle->isCaptured(), kEventCaptured, "the event was recorded during a capture");
  return handle->record;
}

// Answers first and works afterwards, as aclrtStreamQuery does.
bool poll(Event* event) {
  const auto lock = lockRuntime();
  const auto record = observe(event);
  if (!record) return !event->resettable;
  const bool happened = record->happened();
  record->queue ? record->queue->runSlice(record->position) : pollHeld();
  if (happened) orderAfter(nullptr, record->clock);
  return happened;
}

}  // namespace

ACL_API int aclrtCreateEvent(Event** event) {
  return create(__func__, event, kSync | kTimeLine, true);
}

ACL_API int aclrtCreateEventWithFlag(Event** event, uint32_t flags) {
  return create(__func__, event, flags, true);
}

ACL_API int aclrtCreateEventExWithFlag(Event** event, uint32_t flags) {
  return create(__func__, event, flags, false);
}

ACL_API int aclrtDestroyEvent(Event* event) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    Event::get(event).record = nullptr;
    event->graph = nullptr;
    event->card->events -= event->resettable;
    event->destroy();
  });
}

ACL_API int aclrtRecordEvent(Event* handle, Stream* stream_handle) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    Stream& stream = currentStream(stream_handle);
    Event& event = eventFor(handle, stream);
    if (event.word) return writeWord("aclrtRecordEvent", stream, event.word, 1);
    if (stream.capture) {
      event.graph = stream.capture;
      event.point = recordInCapture(stream);
      return;
    }
    const auto record = std::make_shared<Record>();
    enqueue(stream, {.name = "aclrtRecordEvent",
                     .work = [=] { record->time = std::chrono::steady_clock::now(); },
                     .bind = [=](const Stream& on, Task&) { return record->place(on), true; }});
    event.record = record;
    if (event.exported) record->await();
  });
}

ACL_API int aclrtResetEvent(Event* handle, Stream* stream_handle) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    Stream& stream = currentStream(stream_handle);
    Event& event = eventFor(handle, stream);
    if (event.word) return writeWord("aclrtResetEvent", stream, event.word, 0);
    require(event.resettable, kUnsupported, "an event of the Ex kind cannot be reset");
    event.record = nullptr;
  });
}

ACL_API int aclrtStreamWaitEvent(Stream* stream_handle, Event* handle) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    Stream& stream = currentStream(stream_handle);
    const Event& event = eventFor(handle, stream, true);
    if (event.word) return waitForWord("aclrtStreamWaitEvent", stream, event.word, 1, kEqual);
    require(event.flags & (kSync | kIpc), kBadArgument,
            "waiting needs an event with the SYNC flag");
    if (event.isCaptured()) return joinCapture(stream, event.graph, event.point);
    const auto record = event.record;
    require(record || !event.resettable, kUnsupported,
            "waiting for a recording that is yet to be made is not emulated");
    if (!record) return;
    require(!stream.capture, kCaptureDependency, "the event was recorded outside the capture");
    const auto bind = [=](const Stream& on, Task& task) {
      if (record->queue) waitFor(record, on, task);
      return record->queue != nullptr;
    };
    enqueue(stream, {.name = "aclrtStreamWaitEvent", .bind = bind});
  });
}

ACL_API int aclrtSynchronizeEvent(Event* event) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    if (const auto record = observe(event)) {
      record->await();
      orderAfter(nullptr, record->clock);
      record->queue->reportFault();
    }
  });
}

ACL_API int aclrtQueryEventStatus(Event* event, int* complete) {
  return api(__func__, [&] { pointee(complete) = poll(event); });
}

ACL_API int aclrtQueryEventWaitStatus(Event* event, int* not_ready) {
  return api(__func__, [&] {
    require(Event::get(event).flags != kIpc, kUnsupported, "an IPC event has no wait status");
    pointee(not_ready) = !poll(event);
  });
}

struct IpcHandle {
  static constexpr int32_t kTag = 0x65766e74;
  int32_t tag, process;
  char unused[56];
};
static_assert(sizeof(IpcHandle) == 64);

ACL_API int aclrtIpcGetEventHandle(Event* handle, IpcHandle* result) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    Event& event = Event::get(handle);
    require(event.flags == kIpc, kBadArgument, "the event lacks the IPC flag");
    pointee(result) = {IpcHandle::kTag, getpid()};
    event.exported = true;
    if (const auto record = event.record) record->await();
  });
}

ACL_API int aclrtIpcOpenEventHandle(IpcHandle handle, Event** event) {
  const Status status = api(__func__, [&] {
    require(handle.tag == IpcHandle::kTag && handle.process > 0 && kill(handle.process, 0) == 0,
            kBadArgument, "the handle is not that of a live process's event");
  });
  if (status != kSuccess) return status;
  if (const Status made = create("aclrtCreateEventExWithFlag", event, kIpc, false)) return made;
  (*event)->exported = true;
  return kSuccess;
}

ACL_API int aclrtEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  return api(__func__, [&] {
    const auto lock = lockRuntime();
    for (Event* event : {start, end}) {
      const auto record = observe(event);
      require(event->flags & kTimeLine, kBadArgument, "timing needs the TIME_LINE flag");
      require(record && record->happened(), kBadArgument, "an event has not happened yet");
    }
    pointee(milliseconds) =
        std::chrono::duration<float, std::milli>(end->record->time - start->record->time).count();
  });
}

}  // namespace emulator
