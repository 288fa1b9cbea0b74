// The two moments at which autograd's device threads need our attention.
#include <torch/csrc/autograd/engine.h>
#include <unistd.h>

#include <thread>

#include "storage/tensors.h"
#include "torch_glue/install.h"

namespace devicehub {
namespace {

using torch::autograd::Engine;

// torch has no interface for a device that arrives late; these members are protected.
struct EngineMembers : Engine {
  static auto& queues(Engine& engine) { return engine.*&EngineMembers::device_ready_queues_; }
  static bool started(Engine& engine) { return bool(engine.*&EngineMembers::thread_pool_shared_); }
};

pid_t activated_in = 0;

}  // namespace

void add_missing_autograd_threads() {
  activated_in = getpid();
  Engine& engine = Engine::get_default_engine();
  if (!EngineMembers::started(engine)) return;
  auto& queues = EngineMembers::queues(engine);
  for (int card = static_cast<int>(queues.size()); card < card_count(); ++card) {
    queues.push_back(std::make_shared<torch::autograd::ReadyQueue>());
    std::thread(&Engine::thread_init, &engine, card, queues.back(), true).detach();
  }
}

void settle_autograd_threads() {
  if (getpid() != activated_in || !EngineMembers::started(Engine::get_default_engine())) return;
  const c10::InferenceMode normal(false);
  for (int card = 0; card < kMaxCards; ++card) {
    if (!backend.ready[card]) continue;
    // A backward with no Python object and no kernel, queued behind whatever the thread is doing.
    const Spec nothing = contiguous_spec({0}, at::kFloat);
    new_tensor(nothing, card).requires_grad_().view({0}).backward(new_tensor(nothing, card));
  }
}

}  // namespace devicehub
