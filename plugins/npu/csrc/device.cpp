// Cards, streams, events and graphs.
#include "device.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "cann.h"
#include "errors.h"

namespace npu {
namespace {

struct Card {
  std::vector<acl::Stream> streams;
  std::atomic<bool> deterministic = false;
};

std::mutex cards_mutex;
Card* const cards = new Card[kMaxCards];
bool initialized = false;
bool target_chip = false;
std::atomic<bool> deterministic = false;

const char* chip_name() {
  const char* name = runtime->aclrtGetSocName();
  if (!name) stop_for_cann(DH_FAILED, 0, "aclrtGetSocName");
  return name;
}

bool is_a2_or_a3(std::string_view name) {
  // Plain "Ascend910B" is a chip of the generation before.
  return (name.starts_with("Ascend910B") && name != "Ascend910B") ||
         name.starts_with("Ascend910_93");
}

void initialize() {
  load_operator_libraries();
  acl::Status code = runtime->aclInit(nullptr);
  if (code == acl::kRepeatedInit) {
    forget_cann_message();
  } else {
    check(code, "aclInit");
  }
  target_chip = is_a2_or_a3(chip_name());
  if (!target_chip) {
    std::fprintf(stderr,
                 "devicehub: %s is not a chip that the npu plugin targets (Atlas A2 and A3 are); "
                 "calls that CANN refuses will take another route.\n",
                 chip_name());
  }
  initialized = true;
}

dh_status count(void*, int32_t* result) {
  return guarded([&] {
    uint32_t found = 0;
    // An empty list hides every card, as schedulers do for a worker that asked for none.
    const char* visible = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
    if (!visible || *visible) check(runtime->aclrtGetDeviceCount(&found), "aclrtGetDeviceCount");
    *result = std::min<int32_t>(found, kMaxCards);
  });
}

dh_status describe(void*, int32_t card, dh_card_info* info) {
  return guarded([&] {
    int64_t memory = 0;
    check(runtime->aclrtGetDeviceInfo(card, acl::DeviceAttribute::kTotalMemory, &memory),
          "aclrtGetDeviceInfo");
    info->total_memory = memory;
    std::snprintf(info->name, sizeof info->name, "%s", chip_name());
  });
}

// What an older driver does not tell is left out.
dh_status properties(void*, int32_t card, dh_card_properties* found) {
  using enum acl::DeviceAttribute;
  constexpr std::pair<const char*, acl::DeviceAttribute> kNames[] = {
      {"cube_core_num", kCubeCores},
      {"vector_core_num", kVectorCores},
      {"multi_processor_count", kVectorCores},
      {"L2_cache_size", kL2Bytes}};
  for (const auto& [name, attribute] : kNames) {
    if (runtime->aclrtGetDeviceInfo(card, attribute, &found->values[found->count]) == acl::kSuccess)
      found->names[found->count++] = name;
  }
  acl::Uuid uuid;
  if (runtime->aclrtDeviceGetUuid && runtime->aclrtDeviceGetUuid(card, &uuid) == acl::kSuccess)
    std::memcpy(found->uuid, &uuid, sizeof uuid);
  forget_cann_message();
  return DH_OK;
}

dh_status start(void*, int32_t card) {
  return guarded([&] {
    std::lock_guard lock(cards_mutex);
    if (!initialized) initialize();
    check(runtime->aclrtSetDevice(card), "aclrtSetDevice");
    current_card = card;
    check(runtime->aclrtGetCurrentContext(&contexts[card]), "aclrtGetCurrentContext");
  });
}

// A failure here has nobody to tell, and must not keep the rest from being released.
void shutdown(void*) {
  launch_queue.pause();
  std::lock_guard lock(cards_mutex);
  for (int32_t card = 0; card < kMaxCards; ++card) {
    if (!contexts[card]) continue;
    runtime->aclrtSetCurrentContext(contexts[card]);
    for (acl::Stream stream : cards[card].streams) runtime->aclrtDestroyStream(stream);
    runtime->aclrtResetDevice(card);
  }
  if (initialized) runtime->aclFinalize();
}

// CANN's default, 0, is its greatest priority, so a stream can only be made less urgent.
dh_status priority_range(void*, int32_t card, int32_t* least, int32_t* greatest) {
  return on_card(card, [&] {
    if (const auto ask = runtime->aclrtDeviceGetStreamPriorityRange)
      check(ask(least, greatest), "aclrtDeviceGetStreamPriorityRange");
  });
}

dh_status stream_create_with_priority(void*, int32_t card, int32_t priority, dh_stream* stream) {
  return on_card(card, [&] {
    if (priority) {
      check(runtime->aclrtCreateStreamWithConfig(stream, priority, 0),
            "aclrtCreateStreamWithConfig");
    } else {
      check(runtime->aclrtCreateStream(stream), "aclrtCreateStream");
    }
    std::lock_guard lock(cards_mutex);
    cards[card].streams.push_back(*stream);
  });
}

dh_status stream_create(void* context, int32_t card, dh_stream* stream) {
  return stream_create_with_priority(context, card, 0, stream);
}

dh_status stream_synchronize(void*, int32_t card, dh_stream stream) {
  return guarded([&] { synchronize(card, stream); });
}

dh_status stream_query(void*, int32_t card, dh_stream stream) {
  if (!launch_queue.try_flush()) return DH_NOT_READY;
  acl::StreamStatus progress{};
  dh_status status = on_card_at_once(
      card, [&] { check(runtime->aclrtStreamQuery(stream, &progress), "aclrtStreamQuery"); });
  return status == DH_OK && progress != acl::StreamStatus::kComplete ? DH_NOT_READY : status;
}

dh_status stream_wait(void*, int32_t card, dh_stream stream, dh_event event) {
  return on_card(
      card, [&] { check(runtime->aclrtStreamWaitEvent(stream, event), "aclrtStreamWaitEvent"); });
}

dh_status event_create(void*, int32_t card, int32_t timing, dh_event* event) {
  uint32_t flags = acl::kEventSync | (timing ? acl::kEventTimeLine : 0);
  return on_card_at_once(card, [&] {
    check(runtime->aclrtCreateEventExWithFlag(event, flags), "aclrtCreateEventExWithFlag");
  });
}

dh_status event_create_shared(void*, int32_t card, dh_event* event, void* key) {
  return on_card(card, [&] {
    decline_if(!runtime->aclrtIpcGetEventHandle, "this CANN has no such events");
    check_supported(runtime->aclrtCreateEventExWithFlag(event, acl::kEventIpc),
                    "aclrtCreateEventExWithFlag");
    const acl::Status code =
        runtime->aclrtIpcGetEventHandle(*event, static_cast<acl::EventKey*>(key));
    if (code != acl::kSuccess) runtime->aclrtDestroyEvent(*event);
    check_supported(code, "aclrtIpcGetEventHandle");
  });
}

dh_status event_open_shared(void*, int32_t card, const void* key, dh_event* event) {
  return on_card(card, [&] {
    decline_if(!runtime->aclrtIpcOpenEventHandle, "this CANN has no such events");
    check_supported(
        runtime->aclrtIpcOpenEventHandle(*static_cast<const acl::EventKey*>(key), event),
        "aclrtIpcOpenEventHandle");
  });
}

void event_destroy(void*, int32_t card, dh_event event) {
  launch_queue.note_recording(event, nullptr);
  on_card_at_once(card, [&] { check(runtime->aclrtDestroyEvent(event), "aclrtDestroyEvent"); });
}

dh_status event_record(void*, int32_t card, dh_event event, dh_stream stream) {
  return on_card(card, [&] {
    launch_queue.note_recording(event, stream);
    // A profile records events around each kernel, and an update takes none. Once the stream is
    // idle, CANN's default stream, which the plugin leaves unused, marks the same point.
    if (stream == updating_stream) [[unlikely]] {
      check(runtime->aclrtSynchronizeStream(std::exchange(stream, nullptr)),
            "aclrtSynchronizeStream");
    }
    check(runtime->aclrtRecordEvent(event, stream), "aclrtRecordEvent");
  });
}

dh_status event_synchronize(void*, int32_t card, dh_event event) {
  return on_card_at_once(card, [&] {
    check(runtime->aclrtSynchronizeEvent(event), "aclrtSynchronizeEvent");
    launch_queue.raise_failure(event);
  });
}

dh_status event_query(void*, int32_t card, dh_event event) {
  acl::EventStatus progress{};
  dh_status status = on_card_at_once(card, [&] {
    check(runtime->aclrtQueryEventStatus(event, &progress), "aclrtQueryEventStatus");
  });
  return status == DH_OK && progress != acl::EventStatus::kComplete ? DH_NOT_READY : status;
}

dh_status event_elapsed(void*, int32_t card, dh_event start, dh_event end, double* milliseconds) {
  return on_card(card, [&] {
    float elapsed = 0;
    check(runtime->aclrtEventElapsedTime(&elapsed, start, end), "aclrtEventElapsedTime");
    *milliseconds = elapsed;
  });
}

// Relaxed, because the core may allocate and other threads may copy meanwhile. No launch is queued
// during a capture: one that failed later would be missing from the graph.
dh_status capture_begin(void*, int32_t card, dh_stream stream) {
  launch_queue.pause();
  const dh_status status = on_card(card, [&] {
    check(runtime->aclmdlRICaptureBegin(stream, acl::CaptureMode::kRelaxed),
          "aclmdlRICaptureBegin");
  });
  if (status != DH_OK) launch_queue.resume();
  return status;
}

dh_status capture_end(void*, int32_t card, dh_stream stream, dh_graph* graph) {
  const dh_status status = on_card(
      card, [&] { check(runtime->aclmdlRICaptureEnd(stream, graph), "aclmdlRICaptureEnd"); });
  launch_queue.resume();
  return status;
}

// Its holder may launch at any time, and those launches would overtake queued ones.
void stream_exposed(void*, int32_t, dh_stream) { launch_queue.pause(); }

dh_status graph_launch(void*, int32_t card, dh_graph graph, dh_stream stream) {
  return on_card(
      card, [&] { check(runtime->aclmdlRIExecuteAsync(graph, stream), "aclmdlRIExecuteAsync"); });
}

void graph_destroy(void*, int32_t card, dh_graph graph) {
  on_card(card, [&] { check(runtime->aclmdlRIDestroy(graph), "aclmdlRIDestroy"); });
}

}  // namespace

void synchronize(int32_t card, acl::Stream stream) {
  launch_queue.flush();
  use_card(card);
  check(runtime->aclrtSynchronizeStream(stream), "aclrtSynchronizeStream");
  launch_queue.raise_failure(stream);
}

// CANN has the option twice: for the process, and for each card's context.
void set_determinism(int32_t card, bool wanted) {
  if (wanted == deterministic && wanted == cards[card].deterministic) return;
  determinism_was_asked_for = true;
  launch_queue.flush();
  use_card(card);
  constexpr auto kOption = acl::SystemOption::kDeterministic;
  check(runtime->aclrtSetSysParamOpt(kOption, wanted), "aclrtSetSysParamOpt");
  deterministic = wanted;
  check(runtime->aclrtCtxSetSysParamOpt(kOption, wanted), "aclrtCtxSetSysParamOpt");
  cards[card].deterministic = wanted;
}

bool is_deterministic() { return deterministic; }

bool is_target_chip() { return target_chip; }

NPU_EXPORT const dh_device_api devicehub_npu_device = {
    .table = {sizeof(dh_device_api), DH_ABI_VERSION, nullptr, message},
    .count = count,
    .describe = describe,
    .start = start,
    .shutdown = shutdown,
    .stream_create = stream_create,
    .stream_synchronize = stream_synchronize,
    .stream_query = stream_query,
    .stream_wait = stream_wait,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_synchronize = event_synchronize,
    .event_query = event_query,
    .event_elapsed = event_elapsed,
    .capture_begin = capture_begin,
    .capture_end = capture_end,
    .graph_launch = graph_launch,
    .graph_destroy = graph_destroy,
    .properties = properties,
    .priority_range = priority_range,
    .stream_create_with_priority = stream_create_with_priority,
    .event_create_shared = event_create_shared,
    .event_open_shared = event_open_shared,
    .stream_exposed = stream_exposed,
};

// Returns null, or why the driver shows no card.
NPU_EXPORT const char* devicehub_npu_count(int32_t* result) {
  return count(nullptr, result) == DH_OK ? nullptr : message();
}

}  // namespace npu
