// Copies between host and cards, with any strides, dtypes and formats.
#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/streams.h"

namespace devicehub {

void copy_bytes(void* to, const void* from, size_t bytes, dh_direction direction, Stream stream,
                bool blocking);

// The running total of bytes copied to the host.
uint64_t downloaded_bytes();

// `Tensor.copy_`, where at least one side is on the device.
void copy(const at::Tensor& to, const at::Tensor& from, bool non_blocking = false);

void install_copy_operators();

}  // namespace devicehub
