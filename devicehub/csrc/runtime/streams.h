// Streams and events. On a synchronous device they exist too, and are always idle.
#pragma once

#include <c10/core/Stream.h>

#include <chrono>
#include <memory>
#include <vector>

#include "runtime/thread_state.h"

namespace devicehub {

// Stream 0 is a card's default; torch.Stream() hands out the next ones in turn, as CUDA's pool
// does.
constexpr int kPooledStreams = 32;
// Captures have streams outside the pool, so that nobody else's work ends up in a graph. The second
// is for those that the program knows nothing of, and never runs anything.
constexpr int kCaptureStream = kPooledStreams + 1;
constexpr int kHiddenCaptureStream = kPooledStreams + 2;
// The rest are given out as needed: to pools of other priorities, and to other libraries' streams.
constexpr int kFirstSpareStream = kPooledStreams + 3;
constexpr int kStreamsPerCard = kFirstSpareStream + 64;

struct Capture;

// Captures in progress, in the whole process.
inline std::atomic<int> capture_count = 0;

struct Stream {
  int card;
  int index;

  static Stream current(int card) { return {card, thread_state.stream[card]}; }
  // A priority out of the card's range becomes the nearest in it.
  static Stream next_in_pool(int card, int priority = 0);
  static Stream with_handle(int card, dh_stream handle, bool may_be_new);
  static Stream from(const c10::Stream& stream);
  c10::Stream unwrap() const { return c10::Stream(c10::Stream::UNSAFE, device_of(card), index); }

  // Starts the card and creates the stream if need be.
  dh_stream handle() const;
  // The same, for code that may add work without the core.
  dh_stream exposed_handle() const;
  int priority() const;
  void synchronize() const;
  // Orders it after the work so far of the card's other streams, but for captured ones.
  void wait_for_all_others() const;
  // For when the plugin is about to wait for the stream: see poll_until.
  void poll() const;
  // For when it has: raises the failures of the work that the stream waited for on others.
  void after_wait() const;
  bool has_waited_for_others() const;
  bool idle() const;
  // The capture that the stream takes part in, if any.
  Capture* capture() const {
    return capture_count.load(std::memory_order_relaxed) ? find_capture() : nullptr;
  }
  // The same, for work that is about to be queued. It raises if this thread is capturing other
  // streams only, since the work would then run once and be missing from every replay.
  Capture* capture_for_work() const {
    return capture_count.load(std::memory_order_relaxed) ? find_capture_for_work() : nullptr;
  }
  void begin_capture(Capture* capture) const;
  // Makes it wait for the streams that joined its capture.
  void rejoin_capture() const;
  void end_capture() const;  // also for the streams that joined it
  // Raises during a capture, where `what` cannot be done.
  void forbid_in_capture(const char* what) const;

  bool operator==(const Stream&) const = default;

 private:
  Capture* find_capture() const;
  Capture* find_capture_for_work() const;
};

// The one that this thread has begun, or that one of its current streams takes part in.
Capture* capture_of_this_thread();
void set_begun_capture(std::weak_ptr<Capture> capture);

// The current card for -1; otherwise `card`, started.
inline int resolve_card(int card) {
  if (card < 0) card = thread_state.card;
  ensure_started(card);
  return card;
}

// Makes a card the current one for a while. torch's own kernels make some tensors there.
class OnCard {
 public:
  explicit OnCard(int card) : before_(std::exchange(thread_state.card, card)) {}
  OnCard(const OnCard&) = delete;
  ~OnCard() { thread_state.card = before_; }

 private:
  int before_;
};

// The least and the greatest.
std::pair<int, int> priority_range(int card);

void synchronize_card(int card);

// One recording of an event.
struct Mark;
using Marks = std::vector<std::shared_ptr<Mark>>;

class Event {
 public:
  Event(int card, bool timing);
  explicit Event(Stream recorded_on) : Event(recorded_on.card, false) { record(recorded_on); }
  Event(const Event&) = delete;

  void record(Stream stream);
  void block(Stream stream) const;
  void synchronize() const;
  bool done() const;
  double milliseconds_since(const Event& start) const;
  // Makes it an event of several processes: the one that `key` names, or a new one. Gives the key.
  std::string share(std::optional<std::string> key);

 private:
  int card_;
  bool timing_;
  std::shared_ptr<Mark> mark_;
  Marks awaited_;  // by its stream, when it was recorded
  std::optional<Stream> captured_on_;
  std::chrono::steady_clock::time_point recorded_at_;
};

}  // namespace devicehub
