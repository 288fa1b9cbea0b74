#include "distributed/channel.h"

#include <c10/core/StreamGuard.h>

#include <thread>

#include "runtime/allocator.h"
#include "runtime/host_wait.h"

namespace devicehub::distributed {
namespace {

using Future = c10::ivalue::Future;

// c10d::Work's own state says whether the collective has been queued; the event, whether it is
// done.
class StreamWork final : public c10d::Work {
 public:
  StreamWork(int rank, Collective collective, const std::string& title, Stream stream)
      : Work(rank, collective.type, title.c_str(), collective.inputs),
        collective_(std::move(collective)),
        stream_(stream),
        caller_(Stream::current(stream.card)),
        event_(caller_),
        future_(c10::make_intrusive<Future>(c10::ListType::ofTensors(),
                                            std::vector{device_of(stream.card)})) {}

  // Once the caller's stream has waited, memory freed on it is safe to reuse at once. Only work
  // that it never waited for needs record_stream, which would hold memory back for longer.
  ~StreamWork() override {
    if (caller_waited_ || !backend.may_release()) return;
    for (const auto* tensors : {&collective_.outputs, &collective_.inputs}) {
      for (const at::Tensor& tensor : *tensors) record_stream(tensor.storage().data_ptr(), stream_);
    }
  }

  void queue(Communicator& communicator) {
    const c10::StreamGuard on_stream(stream_.unwrap());
    const at::AutoDispatchBelowADInplaceOrView untracked;
    try {
      event_.block(stream_);
      std::exchange(collective_.run, nullptr)(communicator);
      event_.record(stream_);
      finish();
    } catch (...) {
      finish(std::current_exception());
    }
  }

  // Runs the future's callbacks.
  void announce() {
    const c10::StreamGuard on_stream(stream_.unwrap());
    if (const auto failure = exception()) return future_->setError(failure);
    // The future orders streams only on the devices that its value names.
    future_->markCompleted(collective_.outputs.empty() ? collective_.inputs : collective_.outputs);
  }

  bool isCompleted() override {
    if (!Work::isCompleted()) return false;
    if (exception()) return true;
    if (!event_.done()) return false;
    after_host_wait();
    event_.synchronize();  // for the failures of the work before it
    return true;
  }

  // Orders the current stream. A barrier, or a timeout, makes the host wait too.
  bool wait(Milliseconds timeout) override {
    const WithoutGil unlocked;
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    Work::wait(timeout);
    while (timeout != kNoTimeout && !isCompleted()) {
      TORCH_CHECK_WITH(DistBackendError,
                       std::chrono::steady_clock::now() < deadline || isCompleted(),
                       c10d::opTypeToString(opType_), " timed out after ", timeout.count(), " ms.");
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    if (opType_ == c10d::OpType::BARRIER) event_.synchronize();
    return true;
  }

  void synchronize() override {
    const Stream current = Stream::current(stream_.card);
    if (current != caller_ || !caller_waited_) event_.block(current);
    if (current == caller_) caller_waited_ = true;
    Work::synchronize();
  }

  void blockCurrentStream() override { Work::wait(kNoTimeout); }
  std::vector<at::Tensor> result() override { return collective_.outputs; }
  c10::intrusive_ptr<Future> getFuture() override { return future_; }

 private:
  Collective collective_;
  const Stream stream_;
  const Stream caller_;
  Event event_;  // first marks the caller's work before the collective, then the collective's end
  const c10::intrusive_ptr<Future> future_;
  std::atomic<bool> caller_waited_ = false;
};

}  // namespace

Channel::Channel(std::unique_ptr<Communicator> communicator, int card)
    : communicator_(std::move(communicator)), stream_(Stream::next_in_pool(card)) {
  if (communicator_->blocks()) thread_ = std::make_unique<c10::ThreadPool>(1);
}

WorkPointer Channel::launch(Collective collective, const std::string& title) {
  communicator_->check();
  auto work =
      c10::make_intrusive<StreamWork>(communicator_->rank, std::move(collective), title, stream_);
  // A future's callback runs on the thread, and may wait for a collective of its own.
  if (thread_ && !on_own_thread()) {
    ++in_flight_;
    thread_->run([this, work] {
      work->queue(*communicator_);
      work->announce();
      --in_flight_;
    });
    return work;
  }
  const std::lock_guard lock(launching_);
  work->queue(*communicator_);
  if (const auto failure = work->exception()) std::rethrow_exception(failure);
  work->announce();
  return work;
}

void Channel::drain() {
  if (thread_) thread_->waitWorkComplete();
  const bool told = communicator_->failure_was_raised();
  try {
    stream_.synchronize();
  } catch (const c10::Error&) {
    if (!told) throw;
  }
}

WorkPointer finished_work() {
  const auto future = c10::make_intrusive<Future>(c10::ListType::ofTensors());
  future->markCompleted(std::vector<at::Tensor>());
  return c10d::Work::create_from_future(future);
}

}  // namespace devicehub::distributed
