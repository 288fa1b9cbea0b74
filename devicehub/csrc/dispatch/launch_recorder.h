// Makes a LaunchList of what this thread does on a card while a function runs as usual.
#pragma once

#include <map>

#include "dispatch/launch_list.h"
#include "runtime/streams.h"

namespace devicehub {

// Whether its memory and its view are all there is to it.
bool is_ordinary(const at::Tensor& tensor);

class LaunchRecorder final : public Recorder {
 public:
  // It does not keep the card's inputs alive.
  LaunchRecorder(const Stack& inputs, int card);
  LaunchRecorder(const LaunchRecorder&) = delete;
  ~LaunchRecorder() { thread_state.recorder = nullptr; }

  // Null if the function did anything that the list would not repeat.
  std::shared_ptr<const LaunchList> finish(const Stack& outputs);

  // Runs the plan's kernel, and gives false if that declines.
  bool launch(const Call& call, Plan& plan, c10::ArrayRef<void*> addresses, Tensors& made,
              c10::IValue& number);

  void allocated(const void* address, size_t bytes) override;
  void copied(void* to, const void* from, size_t bytes, dh_direction direction,
              Stream stream) override;
  void routed(Operator& op, Route route) override;

 private:
  struct Input {
    int position;
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    c10::VariableVersion version;
    uint32_t first_version;
    c10::SmallVector<uint64_t, 16> words;
    at::ScalarType dtype;
    bool requires_grad;
    bool has_bits;
    at::Tensor on_host;
  };

  // How far the host has read from the card, and drawn from its generator.
  std::pair<uint64_t, uint64_t> host_state() const;
  // Gives whether it took the place of another.
  bool add_region(const void* address, const LaunchList::Region& region);
  LaunchList::Place find(const void* address);
  LaunchList::Place use(const void* address, bool writes);
  LaunchList::Output describe_output(const at::Tensor& tensor);

  const Stream stream_;
  std::shared_ptr<LaunchList> list_ = std::make_shared<LaunchList>();
  std::vector<Input> inputs_;
  std::map<const char*, int> regions_;  // by their starts
  std::pair<uint64_t, uint64_t> host_state_;
  bool repeatable_ = true;
};

}  // namespace devicehub
