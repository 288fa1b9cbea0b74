// The one boxed kernel behind every operator.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

namespace devicehub {

struct Operator;

void dispatch(Operator& op, torch::jit::Stack& stack);

// For two tensors on one card, in the base format. The first takes the CPU route if it has to.
void run_copy(const at::Tensor& to, const at::Tensor& from);
bool try_copy_kernel(const at::Tensor& to, const at::Tensor& from);

bool try_fill_kernel(const at::Tensor& tensor, const at::Scalar& value);

void run_repack(const at::Tensor& to, const at::Tensor& from);

}  // namespace devicehub
