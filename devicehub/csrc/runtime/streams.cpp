#include "runtime/streams.h"

#include <mutex>

#include "runtime/host_wait.h"

namespace devicehub {
namespace {

struct Slot {
  std::atomic<bool> created;
  dh_stream handle;
  std::atomic<Capture*> capture;
};

Slot slots[kMaxCards][kStreamsPerCard];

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

Stream Stream::next_in_pool(int card) {
  static std::atomic<unsigned> handed_out[kMaxCards];
  return {card, static_cast<int>(1 + handed_out[card]++ % (kStreamsPerCard - 1))};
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
    if (!slot.created) call("creating a stream", backend.device.stream_create, card, &slot.handle);
    slot.created = true;
  }
  return slot.handle;
}

void Stream::synchronize() const {
  if (!slots[card][index].created) return;
  forbid_in_capture("Waiting for a stream");
  WithoutGil unlocked;
  poll();
  call("waiting for a stream", backend.device.stream_synchronize, card, handle());
  after_host_wait();
}

void Stream::poll() const {
  if (slots[card][index].created) poll_until([this] { return idle(); });
}

Capture* Stream::find_capture() const { return slots[card][index].capture; }

void Stream::begin_capture(Capture* capture) const {
  slots[card][index].capture = capture;
  ++capture_count;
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

void synchronize_card(int card) {
  for (int index = 0; index < kStreamsPerCard; ++index) Stream{card, index}.synchronize();
}

Event::Event(int card, bool timing) : card_(card) {
  if (backend.asynchronous()) {
    call("creating an event", backend.device.event_create, card, timing, &handle_);
  }
}

Event::~Event() {
  if (backend.asynchronous() && backend.may_release()) {
    backend.device.event_destroy(backend.device.table.context, card_, handle_);
  }
}

void Event::record(Stream stream) {
  TORCH_CHECK(stream.card == card_, "An event of ", device_of(card_), " cannot be recorded on ",
              device_of(stream.card), ": make one event for each card.");
  captured_on_ = stream.capture() ? std::optional(stream) : std::nullopt;
  if (backend.asynchronous()) {
    call("recording an event", backend.device.event_record, card_, handle_, stream.handle());
  } else {
    recorded_at_ = std::chrono::steady_clock::now();
  }
}

void Event::block(Stream stream) const {
  if (stream.card != card_) {
    synchronize();  // not every device can wait for another card's event
  } else if (backend.asynchronous()) {
    call("ordering a stream after an event", backend.device.stream_wait, card_, stream.handle(),
         handle_);
    if (Capture* capture = captured_on_ ? captured_on_->capture() : nullptr)
      slots[card_][stream.index].capture = capture;
  }
}

void Event::synchronize() const {
  if (!backend.asynchronous()) return;
  WithoutGil unlocked;
  poll_until([this] { return done(); });
  call("waiting for an event", backend.device.event_synchronize, card_, handle_);
  after_host_wait();
}

bool Event::done() const {
  return !backend.asynchronous() ||
         query("querying an event", backend.device.event_query, card_, handle_);
}

double Event::milliseconds_since(const Event& start) const {
  TORCH_CHECK(start.card_ == card_, "Both events must be of one card to time between them.");
  double milliseconds =
      std::chrono::duration<double, std::milli>(recorded_at_ - start.recorded_at_).count();
  if (backend.asynchronous()) {
    call("timing two events", backend.device.event_elapsed, card_, start.handle_, handle_,
         &milliseconds);
  }
  return milliseconds;
}

}  // namespace devicehub
