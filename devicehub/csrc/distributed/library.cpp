// A communicator of the plugin's own library.
#include <mutex>
#include <set>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "distributed/communicator.h"
#include "runtime/abi.h"
#include "runtime/host_wait.h"
#include "runtime/streams.h"

namespace devicehub::distributed {
namespace {

class LibraryCommunicator final : public Communicator {
 public:
  LibraryCommunicator(const dh_collectives_api& api, const Membership& member)
      : Communicator(member), api_(api), card_(member.card) {
    std::vector<uint8_t> invitation(api.invitation_bytes);
    if (rank == 0) {
      succeeds(api.invite(api.table.context, card_, invitation.data()), "inviting the other ranks");
      member.store->set("invitation", invitation);
    } else {
      invitation = member.store->get("invitation");
      TORCH_CHECK(invitation.size() == api.invitation_bytes, "Rank 0 uses another library.");
    }
    std::vector<const char*> settings;
    for (const auto& [name, value] : member.settings)
      settings.insert(settings.end(), {name.c_str(), value.c_str()});
    settings.push_back(nullptr);
    const dh_membership membership{
        sizeof membership,      card_,       rank,           size, invitation.data(),
        member.timeout.count(), member.pair, settings.data()};
    succeeds(api.join(api.table.context, &membership, &handle_), "joining the other ranks");
    const std::lock_guard lock(joined_.mutex);
    joined_.communicators.insert(this);
    host_wait_check = report_new_failure;
  }

  ~LibraryCommunicator() override {
    {
      const std::lock_guard lock(joined_.mutex);
      joined_.communicators.erase(this);
    }
    if (backend.may_release()) api_.leave(api_.table.context, handle_);
  }

  bool blocks() const override { return false; }

  void check() override {
    const std::lock_guard lock(joined_.mutex);
    raise_failure();
  }

  bool failure_was_raised() override {
    const std::lock_guard lock(joined_.mutex);
    return !failure_.empty();
  }

  std::string name() const override {
    return api_.name ? api_.name(api_.table.context, handle_) : "";
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    succeeds(call(api_.broadcast, tensor.data_ptr(), tensor.nbytes(), root), "a broadcast");
  }

  void all_gather(const at::Tensor& to, const at::Tensor& from) override {
    succeeds(call(api_.all_gather, from.data_ptr(), to.data_ptr(), from.nbytes()), "an all-gather");
  }

  void exchange(std::span<const Transfer> transfers) override {
    std::vector<dh_transfer> described;
    for (const auto& [tensor, peer, sends] : transfers) {
      described.push_back({tensor.data_ptr(), tensor.nbytes(), peer, sends});
    }
    succeeds(call(api_.exchange, described.data(), described.size()), "sending and receiving");
  }

  bool reduce(Reduce kind, const at::Tensor& to, const at::Tensor& from, dh_reduce_op op,
              int root) override {
    const dh_reduction reduction{sizeof reduction,
                                 from.data_ptr(),
                                 to.data_ptr(),
                                 static_cast<uint64_t>(to.numel()),
                                 static_cast<dh_dtype>(to.scalar_type()),
                                 op,
                                 root};
    const auto function = kind == Reduce::kAll      ? api_.all_reduce
                          : kind == Reduce::kToRoot ? api_.reduce
                                                    : api_.reduce_scatter;
    return function && accepted(call(function, &reduction), "a reduction");
  }

  bool all_to_all(const at::Tensor& to, const at::Tensor& from,
                  std::span<const uint64_t> received_bytes,
                  std::span<const uint64_t> sent_bytes) override {
    return api_.all_to_all && accepted(call(api_.all_to_all, from.data_ptr(), sent_bytes.data(),
                                            to.data_ptr(), received_bytes.data()),
                                       "an all-to-all");
  }

 private:
  struct Joined {
    std::mutex mutex;
    std::set<LibraryCommunicator*> communicators;
  };

  // Each failure interrupts one wait, so that a program can still save its state afterwards.
  static void report_new_failure() {
    const std::lock_guard lock(joined_.mutex);
    for (LibraryCommunicator* communicator : joined_.communicators) {
      if (communicator->failure_.empty()) communicator->raise_failure();
    }
  }

  void raise_failure() {
    if (failure_.empty()) {
      if (api_.check(api_.table.context, handle_) == DH_OK) return;
      failure_ = c10::str("A collective on ", device_of(card_),
                          " failed, and left its outputs undefined. Another rank may have died, or "
                          "not made the same call within the timeout: ",
                          message_of(api_.table));
    }
    C10_THROW_ERROR(DistBackendError, failure_);
  }

  template <class Function, class... Arguments>
  dh_status call(Function function, Arguments... arguments) {
    return function(api_.table.context, handle_, arguments..., Stream::current(card_).handle());
  }

  void succeeds(dh_status status, const char* action) const {
    TORCH_CHECK_WITH(DistBackendError, status == DH_OK, device_of(card_), " failed in ", action,
                     ": ", message_of(api_.table));
  }

  bool accepted(dh_status status, const char* action) const {
    if (status != DH_DECLINED) succeeds(status, action);
    return status == DH_OK;
  }

  static inline Joined& joined_ = *new Joined;
  const dh_collectives_api api_;
  const int card_;
  dh_communicator handle_ = nullptr;
  std::string failure_;
};

}  // namespace

Connect through_library(uintptr_t table) {
  return [api = read_collectives_table(table)](const Membership& member) {
    return std::make_unique<LibraryCommunicator>(api, member);
  };
}

}  // namespace devicehub::distributed
