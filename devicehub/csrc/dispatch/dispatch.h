// The one kernel behind every operator.
#pragma once

#include "calls/borrowed_stack.h"

namespace devicehub {

void dispatch(Operator& op, Stack& stack, BorrowedStack* borrowed = nullptr);

bool try_fill_kernel(const at::Tensor& tensor, const at::Scalar& value);

// Fills in storage/kernels.h.
void serve_storage_kernels();

}  // namespace devicehub
