// Streams and events. On a synchronous device they exist too, and are always idle.
#pragma once

#include <c10/core/Stream.h>

#include <chrono>

#include "runtime/thread_state.h"

namespace devicehub {

// Stream 0 is a card's default; torch.Stream() hands out the others in turn, as CUDA's pool does.
constexpr int kStreamsPerCard = 33;

struct Capture;

// Captures in progress, in the whole process.
inline std::atomic<int> capture_count = 0;

struct Stream {
  int card;
  int index;

  static Stream current(int card) { return {card, thread_state.stream[card]}; }
  static Stream next_in_pool(int card);
  static Stream from(const c10::Stream& stream);
  c10::Stream unwrap() const { return c10::Stream(c10::Stream::UNSAFE, device_of(card), index); }

  // Starts the card and creates the stream if need be.
  dh_stream handle() const;
  void synchronize() const;
  // For when the plugin is about to wait for the stream: see poll_until.
  void poll() const;
  bool idle() const;
  // The capture that the stream takes part in, if any.
  Capture* capture() const {
    return capture_count.load(std::memory_order_relaxed) ? find_capture() : nullptr;
  }
  void begin_capture(Capture* capture) const;
  void end_capture() const;  // also for the streams that joined it
  // Raises during a capture, where `what` cannot be done.
  void forbid_in_capture(const char* what) const;

  bool operator==(const Stream&) const = default;

 private:
  Capture* find_capture() const;
};

// The current card for -1; otherwise `card`, started.
inline int resolve_card(int card) {
  if (card < 0) card = thread_state.card;
  ensure_started(card);
  return card;
}

void synchronize_card(int card);

class Event {
 public:
  Event(int card, bool timing);
  explicit Event(Stream recorded_on) : Event(recorded_on.card, false) { record(recorded_on); }
  Event(const Event&) = delete;
  ~Event();

  void record(Stream stream);
  void block(Stream stream) const;
  void synchronize() const;
  bool done() const;
  double milliseconds_since(const Event& start) const;

 private:
  int card_;
  dh_event handle_ = nullptr;
  std::optional<Stream> captured_on_;
  std::chrono::steady_clock::time_point recorded_at_;
};

}  // namespace devicehub
