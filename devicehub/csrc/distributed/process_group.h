// The torch.distributed backend of every plugin. It checks each call on the caller's thread, and
// hands it to a channel. Python finds the class by its exact type, so that is defined here.
#pragma once

#include <numeric>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "distributed/algorithms.h"
#include "distributed/connections.h"
#include "storage/tensors.h"

namespace devicehub::distributed {

using c10d::OpType;
using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;

template <class Item>
const Item& only(const std::vector<Item>& items) {
  TORCH_CHECK_VALUE(items.size() == 1, "Expected one tensor, or one list of them, but got ",
                    items.size(), ": each process has one card.");
  return items[0];
}

inline void check_dtype(const at::Tensor& tensor, const at::Tensor& like) {
  TORCH_CHECK_TYPE(tensor.dtype() == like.dtype(), "Inputs and outputs must have one dtype, not ",
                   like.scalar_type(), " and ", tensor.scalar_type(), ".");
}

// `whole` holds as much as `parts` tensors like `part`.
inline void check_fit(const at::Tensor& whole, const at::Tensor& part, int64_t parts = 1) {
  check_dtype(whole, part);
  TORCH_CHECK_VALUE(whole.numel() == parts * part.numel(), "Expected a tensor of ", parts, " x ",
                    part.numel(), " elements, but got one of shape ", whole.sizes(), ".");
}

inline void check_pairs(size_t outputs, size_t inputs) {
  TORCH_CHECK_VALUE(outputs == inputs, "Got ", inputs, " inputs for ", outputs, " outputs.");
}

struct GroupOptions : c10d::Backend::Options {
  using Options::Options;
  Settings settings;
};

// Connects to the other ranks when it is first used, since only then is its card known.
class ProcessGroup final : public c10d::Backend {
 public:
  ProcessGroup(Connect connect, StorePointer store, int rank, int size, const GroupOptions& options)
      : Backend(rank, size),
        options_(c10::make_intrusive<GroupOptions>(options)),
        connections_(std::move(connect), std::move(store), rank, size, options.timeout,
                     options.settings) {}

  const std::string getBackendName() const override { return options_->backend; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  void shutdown() override { connections_.close(/*wait=*/true); }
  void abort() override { connections_.close(/*wait=*/false); }

  void setTimeout(Milliseconds timeout) override {
    connections_.set_timeout(timeout);
    options_->timeout = timeout;
  }

  bool supportsSplitting() const override { return true; }

  // The new group connects by itself, so the other ranks have no part in it.
  c10::intrusive_ptr<Backend> split(const StorePointer&, const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& given) override {
    for (int rank : ranks) checked_rank(rank);
    const auto own = std::ranges::find(ranks, rank_);
    if (own == ranks.end()) return nullptr;
    GroupOptions options(options_->backend, given->timeout);
    const auto* ours = dynamic_cast<const GroupOptions*>(given.get());
    options.settings = (ours ? ours : options_.get())->settings;
    return c10::make_intrusive<ProcessGroup>(connections_.connect(),
                                             connections_.store_for_split(ranks),
                                             own - ranks.begin(), ranks.size(), options);
  }

  // With `connect`, the first call needs every rank. Without, it is empty until they have met.
  std::string communicator_name(bool connect) {
    if (!connect && !connections_.reaches_all()) return {};
    connections_.use_card(connections_.card().value_or(thread_state.card));
    return connections_.to_all()->name();
  }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return launch("broadcast", options.asyncOp,
                  {OpType::BROADCAST, tensors, tensors,
                   [tensor = only(tensors), root = checked_rank(options.rootRank)](auto& ranks) {
                     distributed::broadcast(ranks, tensor, root);
                   }});
  }

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return reduce_each("all_reduce", OpType::ALLREDUCE, Reduce::kAll, {only(tensors)}, tensors,
                       options);
  }

  WorkPointer allreduce_coalesced(Tensors& tensors,
                                  const c10d::AllreduceCoalescedOptions& options) override {
    return reduce_each("all_reduce", OpType::ALLREDUCE_COALESCED, Reduce::kAll, tensors, tensors,
                       options);
  }

  WorkPointer reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return reduce_each("reduce", OpType::REDUCE, Reduce::kToRoot, {only(tensors)}, tensors, options,
                       checked_rank(options.rootRank));
  }

  WorkPointer _reduce_scatter_base(at::Tensor& to, at::Tensor& from,
                                   const c10d::ReduceScatterOptions& options) override {
    return reduce_each("reduce_scatter", OpType::_REDUCE_SCATTER_BASE, Reduce::kScatter, {to},
                       {from}, options);
  }

  WorkPointer reduce_scatter_tensor_coalesced(Tensors& to, Tensors& from,
                                              const c10d::ReduceScatterOptions& options) override {
    return reduce_each("reduce_scatter", OpType::COALESCED, Reduce::kScatter, to, from, options);
  }

  WorkPointer reduce_scatter(Tensors& outputs, TensorLists& inputs,
                             const c10d::ReduceScatterOptions& options) override {
    const at::Tensor& to = only(outputs);
    const Tensors& from = by_rank(only(inputs), to);
    check_fit(to, from[rank_]);
    check_reduction(options.reduceOp, to.scalar_type());
    return launch("reduce_scatter", options.asyncOp,
                  {OpType::REDUCE_SCATTER, outputs, from, [=, op = options.reduceOp](auto& ranks) {
                     distributed::reduce_scatter(ranks, to, from, op);
                   }});
  }

  WorkPointer allgather(TensorLists& outputs, Tensors& inputs,
                        const c10d::AllgatherOptions& options) override {
    return gather_lists(OpType::ALLGATHER, {only(outputs)}, inputs, options);
  }

  // Here alone, the outputs are listed by rank first.
  WorkPointer allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                  const c10d::AllgatherOptions& options) override {
    TensorLists by_input(inputs.size());
    for (const Tensors& of_rank : outputs) {
      check_pairs(of_rank.size(), inputs.size());
      for (size_t i = 0; i < inputs.size(); ++i) by_input[i].push_back(of_rank[i]);
    }
    return gather_lists(OpType::ALLGATHER_COALESCED, by_input, inputs, options);
  }

  WorkPointer _allgather_base(at::Tensor& to, at::Tensor& from,
                              const c10d::AllgatherOptions& options) override {
    return gather_tensors(OpType::_ALLGATHER_BASE, {to}, {from}, options);
  }

  WorkPointer allgather_into_tensor_coalesced(Tensors& to, Tensors& from,
                                              const c10d::AllgatherOptions& options) override {
    return gather_tensors(OpType::COALESCED, to, from, options);
  }

  WorkPointer gather(TensorLists& outputs, Tensors& inputs,
                     const c10d::GatherOptions& options) override {
    return launch("gather", options.asyncOp,
                  exchanging(OpType::GATHER, star(only(inputs), outputs, options.rootRank, true)));
  }

  WorkPointer scatter(Tensors& outputs, TensorLists& inputs,
                      const c10d::ScatterOptions& options) override {
    return launch(
        "scatter", options.asyncOp,
        exchanging(OpType::SCATTER, star(only(outputs), inputs, options.rootRank, false)));
  }

  WorkPointer alltoall(Tensors& to, Tensors& from, const c10d::AllToAllOptions& options) override {
    by_rank(to, from.at(0));
    by_rank(from, to[0]);
    std::vector<Transfer> transfers;
    for (int rank = 0; rank < size_; ++rank) {
      transfers.push_back({from[rank], rank, true});
      transfers.push_back({to[rank], rank, false});
    }
    return launch("all_to_all", options.asyncOp, exchanging(OpType::ALLTOALL, transfers));
  }

  WorkPointer alltoall_base(at::Tensor& to, at::Tensor& from, std::vector<int64_t>& received_rows,
                            std::vector<int64_t>& sent_rows,
                            const c10d::AllToAllOptions& options) override {
    check_dtype(to, from);
    const auto received = split_counts(to, received_rows), sent = split_counts(from, sent_rows);
    TORCH_CHECK_VALUE(received[rank_] == sent[rank_], "This rank sends itself ", sent[rank_],
                      " elements, but expects ", received[rank_], ".");
    return launch("all_to_all", options.asyncOp,
                  {OpType::ALLTOALL_BASE, {to}, {from}, [=](auto& ranks) {
                     all_to_all(ranks, to, from, received, sent);
                   }});
  }

  WorkPointer send(Tensors& tensors, int peer, int /*tag*/) override {
    return transfer({only(tensors), peer, true});
  }

  WorkPointer recv(Tensors& tensors, int peer, int /*tag*/) override {
    return transfer({only(tensors), peer, false});
  }

  WorkPointer barrier(const c10d::BarrierOptions& options) override {
    const WithoutGil unlocked;
    const auto timeout =
        options.timeout > Milliseconds(0) ? std::optional(options.timeout) : std::nullopt;
    become_default_if_missing();
    // Programs often meet before they have chosen their cards.
    if (!connections_.reaches_all() && !options.asyncOp) {
      Stream::current(connections_.card().value_or(thread_state.card)).synchronize();
      connections_.meet_in_store(timeout);
      return finished_work();
    }
    const int asked = !options.device_ids.empty() ? options.device_ids[0]
                      : bound_device_id_          ? bound_device_id_->index()
                                                  : thread_state.card;
    const at::Tensor tokens = at::empty(
        {size_}, at::TensorOptions(device_of(connections_.card().value_or(asked))).dtype(at::kInt));
    const WorkPointer work =
        launch("barrier", true, {OpType::BARRIER, {tokens}, {}, [=](auto& ranks) {
                                   ranks.all_gather(tokens, tokens.narrow(0, ranks.rank, 1));
                                 }});
    if (!options.asyncOp) work->wait(timeout.value_or(kNoTimeout));
    return work;
  }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_.emplace(); }

  // Collectives in the block were launched as they came, on the channel that this work ends on.
  WorkPointer endCoalescing() override {
    TORCH_CHECK(batch_, "No coalesced block was begun.");
    const std::vector<Transfer> transfers = *std::exchange(batch_, std::nullopt);
    if (transfers.empty() && !connections_.reaches_all()) return finished_work();
    return launch("coalesced", true, exchanging(OpType::COALESCED, transfers));
  }

 private:
  int checked_rank(int64_t rank) const {
    TORCH_CHECK_VALUE(0 <= rank && rank < size_, "Rank ", rank, " is not in a group of ", size_,
                      ".");
    return static_cast<int>(rank);
  }

  const Tensors& by_rank(const Tensors& tensors, const at::Tensor& like) const {
    TORCH_CHECK_VALUE(std::ssize(tensors) == size_, "Expected a tensor for each of ", size_,
                      " ranks, but got ", tensors.size(), ".");
    for (const at::Tensor& tensor : tensors) check_dtype(tensor, like);
    return tensors;
  }

  // The elements for each rank, from its rows; with none given, the rows are shared evenly.
  std::vector<int64_t> split_counts(const at::Tensor& tensor, std::vector<int64_t> rows) const {
    TORCH_CHECK_VALUE(tensor.dim() > 0, "A tensor without dimensions cannot be split.");
    if (rows.empty()) rows.assign(size_, tensor.size(0) / size_);
    TORCH_CHECK_VALUE(std::ssize(rows) == size_ && std::ranges::min(rows) >= 0 &&
                          std::reduce(rows.begin(), rows.end()) == tensor.size(0),
                      "The splits ", at::IntArrayRef(rows), " do not share ", tensor.size(0),
                      " rows among ", size_, " ranks.");
    for (int64_t& count : rows) count *= c10::multiply_integers(tensor.sizes().slice(1));
    return rows;
  }

  // Each rank's tensor to the root's list, or the other way.
  std::vector<Transfer> star(const at::Tensor& own, const TensorLists& lists, int64_t root,
                             bool inwards) const {
    std::vector<Transfer> transfers{{own, checked_rank(root), inwards}};
    if (root != rank_) return transfers;
    const Tensors& tensors = by_rank(only(lists), own);
    for (int rank = 0; rank < size_; ++rank) transfers.push_back({tensors[rank], rank, !inwards});
    return transfers;
  }

  Collective exchanging(OpType type, const std::vector<Transfer>& transfers) const {
    Collective collective{type, {}, {}, [=](auto& ranks) { send_and_receive(ranks, transfers); }};
    Tensors sent_here, received_here;
    for (const auto& [tensor, peer, sends] : transfers) {
      (sends ? collective.inputs : collective.outputs).push_back(tensor);
      if (peer == rank_) (sends ? sent_here : received_here).push_back(tensor);
    }
    TORCH_CHECK_VALUE(sent_here.size() == received_here.size(),
                      "A rank can send to itself only in a batch that also receives the data.");
    for (size_t i = 0; i < sent_here.size(); ++i) check_fit(received_here[i], sent_here[i]);
    return collective;
  }

  template <class ReduceOptions>
  WorkPointer reduce_each(const char* name, OpType type, Reduce kind, const Tensors& to,
                          const Tensors& from, const ReduceOptions& options, int root = 0) {
    check_pairs(to.size(), from.size());
    for (size_t i = 0; i < to.size(); ++i) {
      check_fit(from[i], to[i], kind == Reduce::kScatter ? size_ : 1);
      check_reduction(options.reduceOp, to[i].scalar_type());
    }
    return launch(name, options.asyncOp, {type, to, from, [=, op = options.reduceOp](auto& ranks) {
                                            for (size_t i = 0; i < to.size(); ++i) {
                                              distributed::reduce(ranks, kind, to[i], from[i], op,
                                                                  root);
                                            }
                                          }});
  }

  WorkPointer gather_tensors(OpType type, const Tensors& to, const Tensors& from,
                             const c10d::AllgatherOptions& options) {
    check_pairs(to.size(), from.size());
    for (size_t i = 0; i < to.size(); ++i) check_fit(to[i], from[i], size_);
    const auto run = [=](Communicator& ranks) {
      for (size_t i = 0; i < to.size(); ++i) all_gather(ranks, to[i], from[i]);
    };
    return launch("all_gather", options.asyncOp, {type, to, from, run});
  }

  WorkPointer gather_lists(OpType type, const TensorLists& to, const Tensors& from,
                           const c10d::AllgatherOptions& options) {
    check_pairs(to.size(), from.size());
    Tensors outputs;
    for (size_t i = 0; i < to.size(); ++i) {
      check_fit(by_rank(to[i], from[i])[rank_], from[i]);
      outputs.insert(outputs.end(), to[i].begin(), to[i].end());
    }
    const auto run = [=](Communicator& ranks) {
      for (size_t i = 0; i < to.size(); ++i) all_gather(ranks, to[i], from[i]);
    };
    return launch("all_gather", options.asyncOp, {type, outputs, from, run});
  }

  WorkPointer transfer(Transfer transfer) {
    if (batch_) {
      // torch leaves the block open if a call in it raises.
      auto batch = *std::exchange(batch_, std::nullopt);
      checked_rank(transfer.peer);
      batch.push_back(std::move(transfer));
      batch_ = std::move(batch);
      return nullptr;
    }
    const WithoutGil unlocked;
    const auto& [tensor, peer, sends] = transfer;
    checked_rank(peer);
    Collective collective = exchanging(sends ? OpType::SEND : OpType::RECV, {transfer});
    check_tensors(collective);
    collective.run = [in_pair = Transfer{tensor, peer > rank_, sends}](Communicator& pair) {
      send_and_receive(pair, {&in_pair, 1});
    };
    return connections_.to_peer(peer, sends)
        ->launch(std::move(collective), title(sends ? "send" : "recv"));
  }

  // Unless init_process_group is given this backend's name alone, torch leaves the group with a
  // default backend that it does not have, and then warns or fails wherever it looks that up.
  void become_default_if_missing() {
    if (default_checked_.exchange(true)) return;
    c10::intrusive_ptr<c10d::ProcessGroup> group;
    try {
      group = c10d::resolve_process_group(getGroupUid());
      group->getDefaultBackend();
    } catch (const c10::Error&) {
      if (group) group->setDefaultBackend(c10d::ProcessGroup::BackendType::CUSTOM);
    }
  }

  void check_tensors(const Collective& collective) {
    become_default_if_missing();
    for (const Tensors* tensors : {&collective.outputs, &collective.inputs}) {
      for (const at::Tensor& tensor : *tensors) {
        TORCH_CHECK_VALUE(tensor.is_privateuseone() && tensor.layout() == at::kStrided,
                          "The backend ", options_->backend, " takes dense ", backend.name,
                          " tensors, but got a ", tensor.layout(), " one on ", tensor.device(),
                          ".");
        check_within_storage(tensor);
        connections_.use_card(tensor.get_device());
      }
    }
  }

  std::string title(const char* name) const { return options_->backend + ":" + name; }

  WorkPointer launch(const char* name, bool asynchronous, Collective collective) {
    const WithoutGil unlocked;
    check_tensors(collective);
    if (!connections_.card()) return finished_work();  // a coalesced call without tensors
    const WorkPointer work = connections_.to_all()->launch(std::move(collective), title(name));
    ++collectives_;
    if (!asynchronous) work->wait();
    return work;
  }

  const c10::intrusive_ptr<GroupOptions> options_;
  Connections connections_;
  std::optional<std::vector<Transfer>> batch_;
  std::atomic<uint64_t> collectives_ = 0;
  std::atomic<bool> default_checked_ = false;
};

}  // namespace devicehub::distributed
