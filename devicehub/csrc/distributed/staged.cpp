// A communicator for any device: data passes through the host, and torch's Gloo moves it.
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "distributed/communicator.h"
#include "runtime/streams.h"

namespace devicehub::distributed {
namespace {

// A tensor's bytes where Gloo can reach them: in place, if the CPU can address the device.
class OnHost {
 public:
  OnHost(const at::Tensor& tensor, bool read) : bytes_(tensor.view(at::kByte)) {
    if (backend.allocator.host_addressable) {
      Stream::current(tensor.get_device()).synchronize();
      host = at::from_blob(bytes_.data_ptr(), bytes_.sizes(), at::kByte);
    } else {
      host = read ? bytes_.cpu() : at::empty(bytes_.sizes(), at::kByte);
    }
  }

  void write_back() const {
    if (!backend.allocator.host_addressable) bytes_.copy_(host);
  }

  at::Tensor host;

 private:
  at::Tensor bytes_;
};

bool gloo_reduces(at::ScalarType dtype) {
  constexpr std::array kTypes{at::kFloat, at::kDouble, at::kHalf, at::kBFloat16,
                              at::kChar,  at::kByte,   at::kInt,  at::kLong};
  return std::ranges::find(kTypes, dtype) != kTypes.end();
}

class StagedCommunicator final : public Communicator {
 public:
  StagedCommunicator(c10::intrusive_ptr<c10d::Backend> gloo, const Membership& member)
      : Communicator(member), gloo_(std::move(gloo)) {}

  bool blocks() const override { return true; }
  void check() override {}  // each call raises its own failure
  bool failure_was_raised() override { return false; }

  void broadcast(const at::Tensor& tensor, int root) override {
    const OnHost data(tensor, rank == root);
    std::vector tensors{data.host};
    gloo_->broadcast(tensors, {.rootRank = root})->wait();
    if (rank != root) data.write_back();
  }

  void all_gather(const at::Tensor& to, const at::Tensor& from) override {
    OnHost gathered(to, false), own(from, true);
    gloo_->_allgather_base(gathered.host, own.host)->wait();
    gathered.write_back();
  }

  void exchange(std::span<const Transfer> transfers) override {
    std::vector<OnHost> buffers;
    std::vector<c10::intrusive_ptr<c10d::Work>> pending;
    for (const auto& [tensor, peer, sends] : transfers) {
      std::vector tensors{buffers.emplace_back(tensor, sends).host};
      pending.push_back(sends ? gloo_->send(tensors, peer, 0) : gloo_->recv(tensors, peer, 0));
    }
    for (size_t i = 0; i < transfers.size(); ++i) {
      pending[i]->wait();
      if (!transfers[i].sends) buffers[i].write_back();
    }
  }

  // Gloo's own reduce-scatter is an all-reduce, which moves twice what the core's does.
  bool reduce(Reduce kind, const at::Tensor& to, const at::Tensor& from, dh_reduce_op op,
              int) override {
    if (kind != Reduce::kAll || !gloo_reduces(to.scalar_type())) return false;
    constexpr std::array kOps{c10d::ReduceOp::SUM, c10d::ReduceOp::PRODUCT, c10d::ReduceOp::MIN,
                              c10d::ReduceOp::MAX};
    if (to.data_ptr() != from.data_ptr()) to.copy_(from);
    const OnHost data(to, true);
    std::vector tensors{data.host.view(to.scalar_type())};
    gloo_->allreduce(tensors, {.reduceOp = kOps[op]})->wait();
    data.write_back();
    return true;
  }

  bool all_to_all(const at::Tensor&, const at::Tensor&, std::span<const uint64_t>,
                  std::span<const uint64_t>) override {
    return false;
  }

 private:
  c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace

Connect through_host(std::function<c10::intrusive_ptr<c10d::Backend>(const Membership&)> new_gloo) {
  return [new_gloo = std::move(new_gloo)](const Membership& member) {
    return std::make_unique<StagedCommunicator>(new_gloo(member), member);
  };
}

}  // namespace devicehub::distributed
