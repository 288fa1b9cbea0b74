// The one boxed kernel behind every operator.
#pragma once

#include "calls/operator.h"

namespace devicehub {

void dispatch(Operator& op, Stack& stack);

bool try_fill_kernel(const at::Tensor& tensor, const at::Scalar& value);

// Fills in storage/kernels.h.
void serve_storage_kernels();

}  // namespace devicehub
