// A communicator with a stream of its own, and the work objects that order it against the caller.
#pragma once

#include <c10/core/thread_pool.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "distributed/communicator.h"
#include "runtime/streams.h"

namespace devicehub::distributed {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;

struct Collective {
  c10d::OpType type;
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> inputs;
  std::function<void(Communicator&)> run;
};

class Channel {
 public:
  Channel(std::unique_ptr<Communicator> communicator, int card);

  // The collective starts after the current stream's work so far. `title` is for the profiler.
  WorkPointer launch(Collective collective, const std::string& title);

  // Waits for all work, and raises a failure that nobody has been told of.
  void drain();
  // Whether the destructor would wait for other ranks, or for the thread that it runs on.
  bool busy() const { return in_flight_ > 0; }
  bool on_own_thread() const { return thread_ && thread_->inThreadPool(); }
  std::string name() const { return communicator_->name(); }

 private:
  const std::unique_ptr<Communicator> communicator_;
  const Stream stream_;
  std::mutex launching_;
  std::atomic<int> in_flight_ = 0;
  // Does for a communicator that blocks what the stream does for one that does not.
  std::unique_ptr<c10::ThreadPool> thread_;
};

// For a call that has nothing left to do.
WorkPointer finished_work();

}  // namespace devicehub::distributed
