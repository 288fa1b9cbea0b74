// Making, aliasing and resizing device tensors. A storage that is packed in one of the plugin's
// formats keeps the byte count of the contiguous tensor that it stands for, so views, bounds checks
// and files know nothing of the packing.
#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/allocator.h"
#include "storage/spec.h"

namespace devicehub {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

// Raises for negative sizes or strides.
size_t bytes_needed(c10::IntArrayRef sizes, c10::IntArrayRef strides, size_t item_size,
                    int64_t offset);

at::Tensor new_tensor(const Spec& spec, int card);
at::Tensor new_tensor(c10::IntArrayRef sizes, c10::IntArrayRef strides, at::ScalarType dtype,
                      int card);

c10::Storage storage_over(c10::DataPtr memory, size_t bytes);
[[gnu::always_inline]] inline c10::Storage new_storage(int card, size_t bytes) {
  return storage_over(allocate(card, bytes), bytes);
}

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

// Null in the base format, and for a format that is only a label.
[[gnu::always_inline]] inline const dh_packing* packed_layout(const c10::Storage& storage) {
  if (!has_packed.load(std::memory_order_relaxed)) return nullptr;
  const dh_packing* packing = packing_of(storage.data_ptr());
  return packing && !packing->plain ? packing : nullptr;
}

// The storage itself in the base format, otherwise a base-format copy of it.
c10::Storage unpacked(const c10::Storage& storage);

// Moves a whole storage's data; exactly one of the two is packed.
void repack(const c10::Storage& to, const c10::Storage& from);

// New memory of `bytes` bytes that starts with the storage's data, in the base format.
c10::DataPtr copy_of(const c10::Storage& storage, size_t bytes);

// To be called before a storage's data moves to another address, which graphs cannot follow.
void prepare_to_move(const c10::Storage& storage);

void resize_storage(const c10::Storage& storage, size_t bytes);

// `set_` then refuses to grow the storage. torch.load rebuilds tensors with it, and a damaged file
// would otherwise give one that ends in whatever the memory held.
void seal_loaded(const c10::Storage& storage);

// Gives a tensor new sizes and strides, growing its storage if need be.
void restride(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides);

}  // namespace devicehub
