#include "runtime/streams.h"

#include <map>
#include <mutex>

#include "runtime/capture.h"
#include "runtime/host_wait.h"

namespace devicehub {
namespace {

struct Slot {
  std::atomic<bool> created;
  dh_stream handle;
  int priority;
  bool external;
  std::once_flag exposed;
  std::atomic<Capture*> capture;
  // A wait reports the failures of its own stream only. So each stream keeps the latest mark of
  // every other that it has waited for, directly or not, until the host has waited for it too.
  Marks awaited;
  std::atomic<bool> has_awaited;
};

auto* const slots = new Slot[kMaxCards][kStreamsPerCard]();
// No mark is destroyed under it: that calls the plugin, which may need the GIL.
std::mutex& awaited_mutex = *new std::mutex;

thread_local std::weak_ptr<Capture> begun;

struct Spares {
  std::atomic<int> taken;
  std::map<int, std::pair<std::array<int, 4>, unsigned>> pools;  // by priority, with its turn
};
auto* const spares = new Spares[kMaxCards]();
std::mutex& spares_mutex = *new std::mutex;

int take_spare(int card) {
  TORCH_CHECK(kFirstSpareStream + spares[card].taken < kStreamsPerCard, device_of(card),
              " has room for ", kStreamsPerCard - kFirstSpareStream,
              " streams that are external or have a priority, and all are taken.");
  return kFirstSpareStream + spares[card].taken++;
}

template <class Function, class... Arguments>
void call(const char* action, Function function, int card, Arguments... arguments) {
  ensure_started(card);
  check(function(backend.device.table.context, card, arguments...), backend.device.table, action);
}

template <class Function>
bool query(const char* action, Function function, int card, void* handle) {
  ensure_started(card);
  const dh_status status = function(backend.device.table.context, card, handle);
  if (status != DH_NOT_READY) check(status, backend.device.table, action);
  return status == DH_OK;
}

}  // namespace

struct Mark {
  Mark(int card, bool timing) : card(card) {
    if (backend.asynchronous())
      call("creating an event", backend.device.event_create, card, timing, &handle);
  }
  Mark(int card, dh_event shared) : card(card), handle(shared), shared(true) {}
  ~Mark() {
    if (backend.asynchronous() && backend.may_release())
      backend.device.event_destroy(backend.device.table.context, card, handle);
  }

  void synchronize() const {
    call("waiting for an event", backend.device.event_synchronize, card, handle);
  }

  const int card;
  dh_event handle = nullptr;
  bool shared = false;  // then it stands for the latest recording of any process
  int stream = 0;
  uint64_t number = 0;  // among all recordings; 0 if it has none
};

namespace {

Marks awaited_by(Stream stream) {
  const Slot& slot = slots[stream.card][stream.index];
  if (!slot.has_awaited) return {};
  const std::lock_guard lock(awaited_mutex);
  return slot.awaited;
}

void add_awaited(Stream stream, Marks marks) {
  Slot& slot = slots[stream.card][stream.index];
  const std::lock_guard lock(awaited_mutex);
  for (auto& mark : marks) {
    if (mark->stream == stream.index || !mark->number) continue;
    const auto known = std::ranges::find(slot.awaited, mark->stream, &Mark::stream);
    if (known == slot.awaited.end()) {
      slot.awaited.push_back(mark);
    } else if ((*known)->number < mark->number) {
      known->swap(mark);
    }
  }
  slot.has_awaited = !slot.awaited.empty();
}

}  // namespace

std::pair<int, int> priority_range(int card) {
  int32_t least = 0, greatest = 0;
  if (const auto ask = backend.device.priority_range)
    call("asking for the streams' priorities", ask, card, &least, &greatest);
  TORCH_CHECK(greatest <= 0 && 0 <= least, backend.name, " gave (", least, ", ", greatest,
              ") as its least and greatest priority, and 0 must lie between them.");
  return {least, greatest};
}

Stream Stream::next_in_pool(int card, int priority) {
  static std::atomic<unsigned> handed_out[kMaxCards];
  if (priority) {
    const auto [least, greatest] = priority_range(card);
    priority = std::clamp(priority, greatest, least);
  }
  if (!priority) return {card, static_cast<int>(1 + handed_out[card]++ % kPooledStreams)};
  const std::lock_guard lock(spares_mutex);
  auto& [pool, turn] = spares[card].pools[priority];
  int& index = pool[turn++ % pool.size()];
  if (!index) index = take_spare(card), slots[card][index].priority = priority;
  return {card, index};
}

Stream Stream::with_handle(int card, dh_stream handle, bool may_be_new) {
  ensure_started(card);
  if (!handle) return {card, 0};
  const std::lock_guard lock(spares_mutex);
  for (int index = 0; index < kStreamsPerCard; ++index) {
    if (slots[card][index].created && slots[card][index].handle == handle) return {card, index};
  }
  TORCH_CHECK_VALUE(may_be_new, handle, " is not the handle of a stream of ", device_of(card), ".");
  const int index = take_spare(card);
  Slot& slot = slots[card][index];
  slot.handle = handle;
  slot.external = true;
  slot.created = true;
  Stream{card, index}.exposed_handle();
  return {card, index};
}

int Stream::priority() const { return slots[card][index].priority; }

void Stream::wait_for_all_others() const {
  for (Stream other{card, 0}; other.index < kStreamsPerCard; ++other.index) {
    if (other != *this && other.index != kHiddenCaptureStream && slots[card][other.index].created &&
        !other.capture())
      Event(other).block(*this);
  }
}

Stream Stream::from(const c10::Stream& stream) {
  TORCH_CHECK(
      stream.device_type() == kDeviceType && stream.id() >= 0 && stream.id() < kStreamsPerCard,
      "Expected a stream of ", backend.name, ", but got ", stream);
  return {resolve_card(stream.device_index()), static_cast<int>(stream.id())};
}

dh_stream Stream::handle() const {
  ensure_started(card);
  Slot& slot = slots[card][index];
  if (!slot.created.load(std::memory_order_acquire) && backend.asynchronous()) [[unlikely]] {
    static std::mutex mutex;
    WithoutGil unlocked;
    std::lock_guard lock(mutex);
    if (slot.created) return slot.handle;
    const auto& api = backend.device;
    slot.priority ? call("creating a stream", api.stream_create_with_priority, card, slot.priority,
                         &slot.handle)
                  : call("creating a stream", api.stream_create, card, &slot.handle);
    slot.created = true;
  }
  return slot.handle;
}

dh_stream Stream::exposed_handle() const {
  const dh_stream stream = handle();
  if (const auto tell = backend.device.stream_exposed)
    std::call_once(slots[card][index].exposed, tell, backend.device.table.context, card, stream);
  return stream;
}

void Stream::synchronize() const {
  if (!slots[card][index].created) return;
  if (index == kHiddenCaptureStream && *this != current(card)) return;
  forbid_in_capture("Waiting for a stream");
  WithoutGil unlocked;
  poll();
  call("waiting for a stream", backend.device.stream_synchronize, card, handle());
  after_wait();
}

bool Stream::has_waited_for_others() const { return slots[card][index].has_awaited; }

void Stream::after_wait() const {
  Marks marks;
  if (Slot& slot = slots[card][index]; slot.has_awaited) {
    const std::lock_guard lock(awaited_mutex);
    marks.swap(slot.awaited);
    slot.has_awaited = false;
  }
  after_host_wait();
  try {
    for (; !marks.empty(); marks.pop_back()) marks.back()->synchronize();
  } catch (...) {
    marks.pop_back();
    add_awaited(*this, std::move(marks));
    throw;
  }
}

void Stream::poll() const {
  if (slots[card][index].created) poll_until([this] { return idle(); });
}

Capture* Stream::find_capture() const { return slots[card][index].capture; }

Capture* Stream::find_capture_for_work() const {
  Capture* found = find_capture();
  TORCH_CHECK(found || !capture_of_this_thread(), "Work on stream ", index, " of ", device_of(card),
              " cannot be captured into a graph: a graph holds one card's work, on the captured "
              "stream and on those that have waited for it. Move it out of the capture.");
  return found;
}

void Stream::begin_capture(Capture* capture) const {
  slots[card][index].capture = capture;
  ++capture_count;
}

void Stream::rejoin_capture() const {
  for (int other = 0; other < kStreamsPerCard; ++other) {
    if (other != index && slots[card][other].capture == capture())
      Event(Stream{card, other}).block(*this);
  }
}

void Stream::end_capture() const {
  const Capture* ended = capture();
  for (Slot& slot : slots[card]) {
    if (slot.capture == ended) slot.capture = nullptr;
  }
  --capture_count;
}

void Stream::forbid_in_capture(const char* what) const {
  TORCH_CHECK(!capture(), what, " cannot be captured into a graph: move it out of the capture.");
}

bool Stream::idle() const {
  forbid_in_capture("Querying a stream");
  return !slots[card][index].created ||
         query("querying a stream", backend.device.stream_query, card, handle());
}

Capture* capture_of_this_thread() {
  if (!capture_count.load(std::memory_order_relaxed)) return nullptr;
  for (int card = 0; card < kMaxCards; ++card) {
    if (Capture* capture = Stream::current(card).capture()) return capture;
  }
  const auto capture = begun.lock();
  return capture && capture->open ? capture.get() : nullptr;
}

void set_begun_capture(std::weak_ptr<Capture> capture) { begun = std::move(capture); }

void synchronize_card(int card) {
  for (int index = 0; index < kStreamsPerCard; ++index) {
    // By then, its library may have destroyed it.
    if (!(slots[card][index].external && backend.exiting)) Stream{card, index}.synchronize();
  }
}

Event::Event(int card, bool timing)
    : card_(card), timing_(timing), mark_(std::make_shared<Mark>(card, timing)) {}

void Event::record(Stream stream) {
  TORCH_CHECK(stream.card == card_, "An event of ", device_of(card_), " cannot be recorded on ",
              device_of(stream.card), ": make one event for each card.");
  if (mark_->shared) stream.forbid_in_capture("An event that processes share");
  const bool was_captured = captured_on_.has_value();
  captured_on_ = stream.capture() ? std::optional(stream) : std::nullopt;
  if (backend.asynchronous()) {
    static std::atomic<uint64_t> recordings = 0;
    // Streams that have waited for the earlier recording still need it, and so may a capture.
    if (!mark_->shared && (mark_.use_count() > 1 || was_captured))
      mark_ = std::make_shared<Mark>(card_, timing_);
    call("recording an event", backend.device.event_record, card_, mark_->handle, stream.handle());
    mark_->stream = stream.index;
    mark_->number = mark_->shared ? 0 : ++recordings;
    awaited_ = awaited_by(stream);
  } else {
    recorded_at_ = std::chrono::steady_clock::now();
  }
}

void Event::block(Stream stream) const {
  if (mark_->shared) stream.forbid_in_capture("An event that processes share");
  if (stream.card != card_) {
    synchronize();  // not every device can wait for another card's event
  } else if (backend.asynchronous()) {
    call("ordering a stream after an event", backend.device.stream_wait, card_, stream.handle(),
         mark_->handle);
    if (!captured_on_) {
      Marks marks = awaited_;
      marks.push_back(mark_);
      add_awaited(stream, std::move(marks));
    } else if (Capture* capture = captured_on_->capture()) {
      slots[card_][stream.index].capture = capture;
    }
  }
}

void Event::synchronize() const {
  if (!backend.asynchronous()) return;
  WithoutGil unlocked;
  poll_until([this] { return done(); });
  mark_->synchronize();
  after_host_wait();
  for (const auto& mark : awaited_) mark->synchronize();
}

bool Event::done() const {
  return !backend.asynchronous() ||
         query("querying an event", backend.device.event_query, card_, mark_->handle);
}

std::string Event::share(std::optional<std::string> given) {
  std::string key = given.value_or(std::string(DH_KEY_BYTES, 0));
  TORCH_CHECK_VALUE(key.size() == DH_KEY_BYTES, "This is not the handle of an event of ",
                    backend.name, ".");
  if (!backend.asynchronous()) return key;  // every recording has happened when it returns
  const auto& api = backend.device;
  TORCH_CHECK_NOT_IMPLEMENTED(api.event_create_shared, "The events of ", backend.name,
                              " cannot be shared between processes.");
  dh_event handle = nullptr;
  const dh_status status =
      given ? api.event_open_shared(api.table.context, card_, key.data(), &handle)
            : api.event_create_shared(api.table.context, card_, &handle, key.data());
  TORCH_CHECK_NOT_IMPLEMENTED(status != DH_DECLINED, "The events of ", backend.name,
                              " cannot be shared between processes: ", message_of(api.table));
  check(status, api.table, "sharing an event between processes");
  mark_ = std::make_shared<Mark>(card_, handle);
  captured_on_.reset();
  awaited_.clear();
  return key;
}

double Event::milliseconds_since(const Event& start) const {
  TORCH_CHECK(start.card_ == card_, "Both events must be of one card to time between them.");
  double milliseconds =
      std::chrono::duration<double, std::milli>(recorded_at_ - start.recorded_at_).count();
  if (backend.asynchronous()) {
    call("timing two events", backend.device.event_elapsed, card_, start.mark_->handle,
         mark_->handle, &milliseconds);
  }
  return milliseconds;
}

}  // namespace devicehub
