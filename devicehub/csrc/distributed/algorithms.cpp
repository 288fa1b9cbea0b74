#include "distributed/algorithms.h"

#include <ATen/ATen.h>

#include <deque>

#include "storage/tensors.h"

namespace devicehub::distributed {
namespace {

using Op = c10d::ReduceOp;

// Whether its bytes are its elements in order. Other ranks may have other strides and formats.
bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
         !packed_layout(tensor.storage());
}

at::Tensor new_flat(int64_t count, const at::Tensor& like) {
  return at::empty({count}, like.options());
}

at::Tensor as_row(const at::Tensor& plain) { return plain.as_strided({plain.numel()}, {1}); }

at::Tensor flat_copy(const at::Tensor& tensor) {
  return as_row(at::empty(tensor.sizes(), tensor.options()).copy_(tensor));
}

at::Tensor flat(const at::Tensor& tensor) {
  return is_plain(tensor) ? as_row(tensor) : flat_copy(tensor);
}

// Flat memory to receive a tensor's elements in: its own where possible.
struct Destination {
  explicit Destination(const at::Tensor& target)
      : tensor(target),
        buffer(is_plain(target) ? as_row(target) : new_flat(target.numel(), target)) {}

  void deliver() const {
    if (!buffer.is_alias_of(tensor)) tensor.copy_(buffer.view(tensor.sizes()));
  }

  at::Tensor tensor;
  at::Tensor buffer;
};

bool all_alike(at::TensorList tensors) {
  return std::ranges::all_of(
      tensors, [&](const at::Tensor& tensor) { return tensor.numel() == tensors[0].numel(); });
}

std::optional<dh_reduce_op> primitive_for(Op::RedOpType op) {
  switch (op) {
    case Op::SUM:
      return DH_SUM;
    case Op::PRODUCT:
      return DH_PRODUCT;
    case Op::MIN:
      return DH_MIN;
    case Op::MAX:
      return DH_MAX;
    default:
      return std::nullopt;
  }
}

void combine(Op::RedOpType op, at::Tensor to, const at::Tensor& other) {
  switch (op) {
    case Op::SUM:
      to.add_(other);
      break;
    case Op::PRODUCT:
      to.mul_(other);
      break;
    case Op::MIN:
      at::minimum_out(to, to, other);
      break;
    case Op::MAX:
      at::maximum_out(to, to, other);
      break;
    case Op::BAND:
      to.bitwise_and_(other);
      break;
    case Op::BOR:
      to.bitwise_or_(other);
      break;
    default:
      to.bitwise_xor_(other);
  }
}

// Where the library lacks a reduction, each rank collects and reduces one part of the data. That
// takes the traffic of a ring, and memory that does not grow with the number of ranks.
void reduce_flat(Communicator& ranks, Reduce kind, const at::Tensor& to, const at::Tensor& from,
                 Op::RedOpType op, int root) {
  const auto primitive = primitive_for(op);
  if (primitive && ranks.reduce(kind, to, from, *primitive, root)) return;
  if (kind == Reduce::kToRoot) return reduce_flat(ranks, Reduce::kAll, to, from, op, root);

  const int64_t part = (from.numel() + ranks.size - 1) / ranks.size;
  const at::Tensor parts = new_flat(part * ranks.size, from);
  // The last parts may be short. No kernel gets to see the bytes that pad them.
  std::vector<int64_t> sent(ranks.size);
  for (int rank = 0; rank < ranks.size; ++rank) {
    sent[rank] = std::clamp<int64_t>(from.numel() - rank * part, 0, part);
  }
  const int64_t own = sent[ranks.rank];
  all_to_all(ranks, parts.narrow(0, 0, own * ranks.size), from, std::vector(ranks.size, own), sent);
  const at::Tensor reduced = parts.narrow(0, 0, own);
  for (int rank = 1; rank < ranks.size; ++rank) {
    combine(op, reduced, parts.narrow(0, rank * own, own));
  }
  if (kind == Reduce::kScatter) {
    to.copy_(reduced);
  } else {
    const at::Tensor gathered = new_flat(parts.numel(), parts);
    ranks.all_gather(gathered, parts.narrow(0, 0, part));
    to.copy_(gathered.narrow(0, 0, to.numel()));
  }
}

at::Tensor premultiplied(const at::Tensor& tensor, const Op& op) {
  const auto& factor = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  if (!factor.tensor_factor.defined()) return tensor * factor.double_factor;
  return tensor * factor.tensor_factor.reshape({});
}

// Turns every reduction into a plain one on real numbers.
void reduce_any(Communicator& ranks, Reduce kind, const at::Tensor& to, const at::Tensor& from,
                const Op& op, int root) {
  if (from.is_complex()) {
    reduce_any(ranks, kind, at::view_as_real(to).view(-1), at::view_as_real(from).view(-1), op,
               root);
  } else if (from.scalar_type() == at::kBool && op.op_ != Op::BXOR) {
    const bool any = op.op_ == Op::SUM || op.op_ == Op::MAX || op.op_ == Op::BOR;
    reduce_flat(ranks, kind, to.view(at::kChar), from.view(at::kChar), any ? Op::MAX : Op::MIN,
                root);
  } else if (op.op_ == Op::PREMUL_SUM) {
    reduce_flat(ranks, kind, to, premultiplied(from, op), Op::SUM, root);
  } else if (op.op_ != Op::AVG) {
    reduce_flat(ranks, kind, to, from, op.op_, root);
  } else if (from.scalar_type() == at::kHalf) {
    // The sum may overflow where the mean does not.
    reduce_flat(ranks, kind, to, from / ranks.size, Op::SUM, root);
  } else if (from.is_floating_point()) {
    reduce_flat(ranks, kind, to, from, Op::SUM, root);
    to.div_(ranks.size);
  } else {
    const at::Tensor sum = at::empty(to.sizes(), to.options().dtype(at::kLong));
    reduce_flat(ranks, kind, sum, from.to(at::kLong), Op::SUM, root);
    to.copy_(sum.div_(ranks.size, "trunc"));
  }
}

}  // namespace

void check_reduction(const Op& op, at::ScalarType dtype) {
  const bool bitwise = op.op_ == Op::BAND || op.op_ == Op::BOR || op.op_ == Op::BXOR;
  const bool additive = op.op_ == Op::SUM || op.op_ == Op::AVG || op.op_ == Op::PREMUL_SUM;
  const bool integral = at::isIntegralType(dtype, /*includeBool=*/true);
  TORCH_CHECK_VALUE(op.op_ < Op::UNUSED, "Unknown ReduceOp ", static_cast<int>(op.op_), ".");
  TORCH_CHECK_TYPE(!bitwise || integral, "BAND, BOR and BXOR need integers, not ", dtype, ".");
  TORCH_CHECK_TYPE(additive || !at::isComplexType(dtype),
                   "Complex tensors can only be summed or averaged across ranks.");
  TORCH_CHECK_TYPE(op.op_ != Op::AVG || dtype != at::kBool, "Bool tensors cannot be averaged.");
  TORCH_CHECK_TYPE(op.op_ != Op::PREMUL_SUM || (op.supplement_ && !integral),
                   "PREMUL_SUM needs a factor, and floating-point tensors.");
}

void broadcast(Communicator& ranks, const at::Tensor& tensor, int root) {
  if (tensor.numel() == 0) return;
  if (ranks.rank == root) return ranks.broadcast(flat(tensor), root);
  const Destination destination(tensor);
  ranks.broadcast(destination.buffer, root);
  destination.deliver();
}

void all_gather(Communicator& ranks, const at::Tensor& to, const at::Tensor& from) {
  if (from.numel() == 0) return;
  const Destination destination(to);
  ranks.all_gather(destination.buffer, flat(from));
  destination.deliver();
}

void all_gather(Communicator& ranks, at::TensorList to, const at::Tensor& from) {
  if (all_alike(to)) {
    const at::Tensor gathered = new_flat(from.numel() * ranks.size, from);
    all_gather(ranks, gathered, from);
    for (int rank = 0; rank < ranks.size; ++rank) {
      to[rank].copy_(gathered.narrow(0, rank * from.numel(), from.numel()).view(to[rank].sizes()));
    }
    return;
  }
  const at::Tensor own = flat(from);
  std::vector<Transfer> transfers;
  for (int rank = 0; rank < ranks.size; ++rank) {
    transfers.push_back({own, rank, true});
    transfers.push_back({to[rank], rank, false});
  }
  send_and_receive(ranks, transfers);
}

void reduce(Communicator& ranks, Reduce kind, const at::Tensor& to, const at::Tensor& from,
            const Op& op, int root) {
  if (from.numel() == 0) return;
  const bool kept = kind != Reduce::kToRoot || ranks.rank == root;
  const Destination destination(kept ? to : new_flat(from.numel(), from));
  reduce_any(ranks, kind, destination.buffer, flat(from), op, root);
  destination.deliver();
}

void reduce_scatter(Communicator& ranks, const at::Tensor& to, at::TensorList from, const Op& op) {
  if (!all_alike(from)) {
    // Through a copy, since `to` may be an input that a later round reads.
    const at::Tensor result = new_flat(to.numel(), to);
    for (int root = 0; root < ranks.size; ++root) {
      reduce(ranks, Reduce::kToRoot, result, from[root], op, root);
    }
    to.copy_(result.view(to.sizes()));
    return;
  }
  const at::Tensor joined = new_flat(to.numel() * ranks.size, to);
  for (int rank = 0; rank < ranks.size; ++rank) {
    joined.narrow(0, rank * to.numel(), to.numel()).view(from[rank].sizes()).copy_(from[rank]);
  }
  reduce(ranks, Reduce::kScatter, to, joined, op);
}

void all_to_all(Communicator& ranks, const at::Tensor& to, const at::Tensor& from,
                at::IntArrayRef received, at::IntArrayRef sent) {
  const Destination destination(to);
  const at::Tensor source = from.is_alias_of(to) ? flat_copy(from) : flat(from);
  const auto bytes = [&](at::IntArrayRef counts) {
    std::vector<uint64_t> result;
    for (const int64_t count : counts) result.push_back(count * from.itemsize());
    return result;
  };
  // A rank with nothing to send or receive still takes part.
  const auto never_empty = [](const at::Tensor& t) { return t.numel() ? t : new_flat(1, t); };
  if (!ranks.all_to_all(never_empty(destination.buffer), never_empty(source), bytes(received),
                        bytes(sent))) {
    const auto sends = source.split_with_sizes(sent);
    const auto receives = destination.buffer.split_with_sizes(received);
    std::vector<Transfer> transfers;
    for (int rank = 0; rank < ranks.size; ++rank) {
      transfers.push_back({sends[rank], rank, true});
      transfers.push_back({receives[rank], rank, false});
    }
    send_and_receive(ranks, transfers);
  }
  destination.deliver();
}

void send_and_receive(Communicator& ranks, std::span<const Transfer> transfers) {
  const auto overwritten = [&](const at::Tensor& sent) {
    return std::ranges::any_of(transfers, [&](const Transfer& other) {
      return !other.sends && other.tensor.is_alias_of(sent);
    });
  };
  std::vector<Transfer> remote;
  std::vector<Destination> destinations;
  std::deque<at::Tensor> to_self;
  for (const auto& [tensor, peer, sends] : transfers) {
    if (tensor.numel() == 0) continue;
    if (sends) {
      const at::Tensor source = overwritten(tensor) ? flat_copy(tensor) : flat(tensor);
      peer == ranks.rank ? to_self.push_back(source) : remote.push_back({source, peer, true});
    } else if (peer != ranks.rank) {
      remote.push_back({destinations.emplace_back(tensor).buffer, peer, false});
    }
  }
  if (!remote.empty()) ranks.exchange(remote);
  for (const Destination& destination : destinations) destination.deliver();
  for (const auto& [tensor, peer, sends] : transfers) {
    if (sends || peer != ranks.rank || tensor.numel() == 0) continue;
    tensor.copy_(to_self.front().view(tensor.sizes()));
    to_self.pop_front();
  }
}

}  // namespace devicehub::distributed
