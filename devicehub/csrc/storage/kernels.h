// Running a kernel may take copies, and a copy may take a kernel. So that the includes still go one
// way, dispatch/ fills in the functions by which this layer asks for one.
#pragma once

#include <ATen/core/Tensor.h>

namespace devicehub {

// The two tensors are on one card.
struct StorageKernels {
  // For the base format. The first takes the CPU route if it has to.
  void (*copy)(const at::Tensor& to, const at::Tensor& from);
  bool (*try_copy)(const at::Tensor& to, const at::Tensor& from);
  void (*repack)(const at::Tensor& to, const at::Tensor& from);
};

inline StorageKernels storage_kernels;

}  // namespace devicehub
