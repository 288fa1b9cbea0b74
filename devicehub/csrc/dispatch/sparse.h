// Sparse tensors are dense tensors of indices and values, so every device has them.
#pragma once

#include <torch/library.h>

namespace devicehub {

// `boxed_kernel` gives the kernel for the operators that torch's own cannot serve.
void install_sparse_operators(torch::CppFunction (*boxed_kernel)());

}  // namespace devicehub
