// A round is two tasks. The first reads the inputs and starts a thread that talks to the other
// ranks; it runs at once, because they cannot wait until this rank waits for its stream. The second
// writes the outputs, and stays queued like any other work, so that a missing wait still shows.
#include "hccl/rounds.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <future>
#include <utility>

#include "runtime/memory.h"

namespace emulator::hccl {
namespace {

using Bytes = std::shared_ptr<char[]>;
using Label = std::array<char, 128>;

Bytes newBytes(size_t count) { return Bytes(new char[count]); }

// The host's copies of a round's parts.
struct Cargo {
  std::vector<Bytes> sent, received;
};

Label labelOf(const Round& round, const Part& part) {
  Label label{};
  text(round.terms, ", ", part.bytes, " bytes").copy(label.data(), label.size() - 1);
  return label;
}

// Labels go first: a card would hang or give nonsense if the ranks disagreed.
void converse(Wire& wire, uint32_t rank, std::chrono::milliseconds timeout, const Round& round,
              const Cargo& cargo) {
  std::deque<Label> ours, theirs(round.received.size());
  std::vector<Message> labels, payloads;
  std::deque<size_t> to_self;
  for (size_t i = 0; i < round.sent.size(); ++i) {
    const Part& part = round.sent[i];
    ours.push_back(labelOf(round, part));
    if (part.peer == rank) {
      to_self.push_back(i);
    } else {
      labels.push_back({part.peer, true, ours[i]});
      payloads.push_back({part.peer, true, {cargo.sent[i].get(), part.bytes}});
    }
  }
  for (size_t i = 0; i < round.received.size(); ++i) {
    const Part& part = round.received[i];
    if (part.peer == rank) {
      require(!to_self.empty(), kBadParameter, "this rank expects data that it does not send");
      const size_t source = to_self.front();
      to_self.pop_front();
      theirs[i] = ours[source];
      std::copy_n(cargo.sent[source].get(), std::min(part.bytes, round.sent[source].bytes),
                  cargo.received[i].get());
    } else {
      labels.push_back({part.peer, false, theirs[i]});
      payloads.push_back({part.peer, false, {cargo.received[i].get(), part.bytes}});
    }
  }
  require(to_self.empty(), kBadParameter, "this rank sends itself data that it does not receive");
  wire.carry(labels, timeout);
  for (size_t i = 0; i < round.received.size(); ++i) {
    const Label expected = labelOf(round, round.received[i]);
    theirs[i].back() = 0;
    require(theirs[i] == expected, kBadParameter, "this rank expects (", expected.data(),
            "), but rank ", round.received[i].peer, " sends (", theirs[i].data(), ")");
  }
  wire.carry(payloads, timeout);
}

template <class T>
void fold(ReduceOp op, char* total, const char* next, size_t bytes) {
  const auto each = [&](auto combine) {
    T* to = reinterpret_cast<T*>(total);
    const T* from = reinterpret_cast<const T*>(next);
    for (size_t i = 0; i < bytes / sizeof(T); ++i) to[i] = combine(to[i], from[i]);
  };
  // Integers wrap around.
  using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, float>;
  if (op == kSum) each([](T a, T b) { return T(Wide(a) + Wide(b)); });
  if (op == kProd) each([](T a, T b) { return T(Wide(a) * Wide(b)); });
  if (op == kMax) each([](T a, T b) { return a < b || b != b ? b : a; });
  if (op == kMin) each([](T a, T b) { return b < a || b != b ? b : a; });
}

auto foldFor(DataType type) {
  switch (type) {
    case kInt8:
      return fold<int8_t>;
    case kInt16:
      return fold<int16_t>;
    case kInt32:
      return fold<int32_t>;
    case kInt64:
      return fold<int64_t>;
    case kFp16:
      return fold<c10::Half>;
    case kBfp16:
      return fold<c10::BFloat16>;
    default:
      return fold<float>;
  }
}

// A captured graph runs one of these many times.
class Flight {
 public:
  Flight(const char* call, std::shared_ptr<Member> member, Round round)
      : call_(call), member_(std::move(member)), round_(std::move(round)) {}

  void begin() {
    guarded([&] {
      require(!member_->in_use, kBadParameter,
              "the communicator is still in use on a stream that this one does not wait for");
      cargo_ = {};
      for (size_t i = 0; i < round_.sent.size(); ++i) {
        const Part& part = round_.sent[i];
        cargo_.sent.push_back(repeats(i) ? cargo_.sent.back() : newBytes(part.bytes));
        if (!repeats(i)) std::copy_n(memory(part), part.bytes, cargo_.sent[i].get());
      }
      for (const Part& part : round_.received) cargo_.received.push_back(newBytes(part.bytes));
      std::packaged_task<void()> talking(
          [wire = member_->wire, rank = member_->rank, timeout = member_->timeout, round = round_,
           cargo = cargo_] { converse(*wire, rank, timeout, round, cargo); });
      talked_ = talking.get_future();
      std::thread(std::move(talking)).detach();
      member_->in_use = true;
    });
  }

  bool await(Deadline deadline) const {
    return !talked_.valid() || member_->destroyed ||
           talked_.wait_until(deadline) == std::future_status::ready;
  }

  std::shared_future<void> talk() const { return talked_; }

  void end() {
    if (!talked_.valid()) return;
    member_->in_use = false;
    guarded([&] {
      const auto talked = std::exchange(talked_, {});
      while (talked.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
        requireAlive();
      }
      talked.get();
      const Cargo cargo = std::exchange(cargo_, {});
      for (size_t i = 0; i < round_.sent.size(); ++i) {
        const Part& part = round_.sent[i];
        require(repeats(i) ||
                    std::equal(cargo.sent[i].get(), cargo.sent[i].get() + part.bytes, memory(part)),
                kBadParameter, "its input was overwritten before it had finished");
      }
      for (size_t i = 0; i < round_.received.size(); ++i) {
        const Part& part = round_.received[i];
        if (round_.reduction && i > 0) {
          const auto [type, op] = *round_.reduction;
          foldFor(type)(op, memory(part), cargo.received[i].get(), part.bytes);
        } else {
          std::copy_n(cargo.received[i].get(), part.bytes, memory(part));
        }
      }
    });
  }

 private:
  char* memory(const Part& part) const {
    return part.bytes ? reach(call_, *member_->card, part.address, part.bytes) : nullptr;
  }

  bool repeats(size_t i) const {
    const auto& sent = round_.sent;
    return i > 0 && sent[i].address == sent[i - 1].address && sent[i].bytes == sent[i - 1].bytes;
  }

  void requireAlive() const {
    require(!member_->destroyed, kBadParameter, "its communicator has been destroyed");
  }

  // A failure is the stream's, and the communicator's for good.
  template <class Body>
  void guarded(Body body) {
    require(!member_->failure_code, member_->failure_code, member_->failure);
    try {
      requireAlive();
      body();
    } catch (const std::exception& error) {
      const auto* own = dynamic_cast<const Error*>(&error);
      member_->failure = text(call_, " failed: ", error.what());
      member_->failure_code = own                                      ? kBadParameter
                              : std::strstr(error.what(), "Timed out") ? kTimeout
                                                                       : kRemoteError;
      throw;
    }
  }

  const char* call_;
  std::shared_ptr<Member> member_;
  Round round_;
  Cargo cargo_;
  std::shared_future<void> talked_;
};

}  // namespace

void launch(const char* call, const std::shared_ptr<Member>& member, Stream& stream, Round round,
            std::unique_lock<std::mutex>& lock) {
  require(!(member->among_threads && stream.capture), kNotSupported,
          "the emulator cannot capture a communicator of HcclCommInitAll");
  std::vector<Access> accesses;
  for (const auto* parts : {&round.sent, &round.received}) {
    for (const Part& part : *parts) {
      require(part.peer < member->size, kBadParameter, "rank ", part.peer, " is not one of ",
              member->size);
      if (part.bytes == 0) continue;
      require(part.address, kNull, "a buffer is null");
      reach(call, *member->card, part.address, part.bytes);
      accesses.push_back({part.address, part.bytes, parts == &round.received});
    }
  }
  spend(kLaunchCost);
  const auto flight = std::make_shared<Flight>(call, member, std::move(round));
  enqueue(stream, {call, [flight] { flight->begin(); }, std::move(accesses)});
  if (!stream.capture) stream.queue->runUntil(stream.queue->enqueued);
  // It blocks until the other ranks are through, and they may need this thread to go on first.
  enqueue(stream, {.name = call,
                   .work = [flight] { flight->end(); },
                   .may_run_early = never,
                   .await = [flight](Deadline deadline) { return flight->await(deadline); }});
  // A later wait would hold the lock that the other ranks need for their own launches.
  if (const auto talk = flight->talk(); member->among_threads && talk.valid()) {
    lock.unlock();
    talk.wait();
    lock.lock();
  }
}

}  // namespace emulator::hccl
