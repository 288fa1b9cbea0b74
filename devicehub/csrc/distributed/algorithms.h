// Collectives on any tensors, made of a communicator's primitives. They run on the current stream,
// and their arguments have been checked.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "distributed/communicator.h"

namespace devicehub::distributed {

// Raises for a reduction that means nothing for the dtype.
void check_reduction(const c10d::ReduceOp& op, at::ScalarType dtype);

void broadcast(Communicator& ranks, const at::Tensor& tensor, int root);
void all_gather(Communicator& ranks, const at::Tensor& to, const at::Tensor& from);
void all_gather(Communicator& ranks, at::TensorList to, const at::Tensor& from);
// With Reduce::kToRoot, only the root's `to` is written.
void reduce(Communicator& ranks, Reduce kind, const at::Tensor& to, const at::Tensor& from,
            const c10d::ReduceOp& op, int root = 0);
void reduce_scatter(Communicator& ranks, const at::Tensor& to, at::TensorList from,
                    const c10d::ReduceOp& op);
// The counts are of elements, by rank.
void all_to_all(Communicator& ranks, const at::Tensor& to, const at::Tensor& from,
                at::IntArrayRef received, at::IntArrayRef sent);
// A rank's sends to itself must match its receives from itself.
void send_and_receive(Communicator& ranks, std::span<const Transfer> transfers);

}  // namespace devicehub::distributed
