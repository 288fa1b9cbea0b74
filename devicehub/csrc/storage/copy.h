// Copies between host and cards, with any strides, dtypes and formats.
#pragma once

#include <ATen/core/Tensor.h>

namespace devicehub {

// `Tensor.copy_`, where at least one side is on the device.
void copy(const at::Tensor& to, const at::Tensor& from, bool non_blocking = false);

// The value of the tensor's first element.
at::Scalar read_first(const at::Tensor& tensor);

}  // namespace devicehub
