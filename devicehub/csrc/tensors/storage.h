// Making, aliasing and resizing device tensors. None of it runs a kernel.
#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/backend.h"
#include "tensors/spec.h"

namespace devicehub {

at::Tensor new_tensor(const Spec& spec, int card);

c10::Storage storage_over(c10::DataPtr memory, size_t bytes);

// A plain tensor on `storage`, on the CPU or the device.
at::Tensor tensor_on(c10::Storage storage, caffe2::TypeMeta dtype, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides, int64_t offset);

// `like`, with its conjugate and negative bits, moved onto another storage.
at::Tensor rebased(const at::Tensor& like, c10::Storage storage, int64_t offset);

inline char* storage_address(const at::TensorBase& tensor) {
  return static_cast<char*>(tensor.unsafeGetTensorImpl()->unsafe_storage().data_ptr().get());
}

// Raises if the tensor reaches past its storage, as after `untyped_storage().resize_(0)`.
void check_within_storage(const at::TensorBase& tensor);

// To be called before a storage's data moves to another address, which graphs cannot follow.
void prepare_to_move(const c10::Storage& storage);

void resize_storage(const c10::Storage& storage, size_t bytes);

// `set_` then refuses to grow the storage. torch.load rebuilds tensors with it, and a damaged file
// would otherwise give one that ends in whatever the memory held.
void seal_loaded(const c10::Storage& storage);

// Gives a tensor new sizes and strides, growing its storage if need be.
void restride(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides);

// Factories, views, set_, resize_ and record_stream.
void install_tensor_operators();

}  // namespace devicehub
