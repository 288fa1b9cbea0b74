#include "storage/tensors.h"

#include <ATen/EmptyTensor.h>

#include "runtime/capture.h"
#include "runtime/copy_bytes.h"
#include "storage/kernels.h"

namespace devicehub {

size_t bytes_needed(c10::IntArrayRef sizes, c10::IntArrayRef strides, size_t item_size,
                    int64_t offset) {
  at::detail::check_size_nonnegative(sizes);
  for (int64_t stride : strides) TORCH_CHECK(stride >= 0, "Strides cannot be negative: ", strides);
  return at::detail::computeStorageNbytes(sizes, strides, item_size, offset);
}

at::Tensor new_tensor(c10::IntArrayRef sizes, c10::IntArrayRef strides, at::ScalarType dtype,
                      int card) {
  const auto type = c10::scalarTypeToTypeMeta(dtype);
  const size_t bytes = bytes_needed(sizes, strides, type.itemsize(), 0);
  auto tensor =
      at::detail::make_tensor<c10::TensorImpl>(new_storage(card, bytes), kDeviceKeys, type);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

c10::Storage storage_over(c10::DataPtr memory, size_t bytes) {
  return c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), bytes,
                                               std::move(memory), device_allocator(), true);
}

at::Tensor new_tensor(const Spec& spec, int card) {
  return spec.defined() ? new_tensor(spec.sizes, spec.strides, spec.dtype, card) : at::Tensor();
}

at::Tensor tensor_on(c10::Storage storage, caffe2::TypeMeta dtype, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides, int64_t offset) {
  const auto keys = storage.device_type() == kDeviceType
                        ? kDeviceKeys
                        : c10::DispatchKeySet(c10::DispatchKey::CPU);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

at::Tensor rebased(const at::Tensor& like, c10::Storage storage, int64_t offset) {
  at::Tensor tensor =
      tensor_on(std::move(storage), like.dtype(), like.sizes(), like.strides(), offset);
  if (like.is_conj()) tensor._set_conj(true);
  if (like.is_neg()) tensor._set_neg(true);
  return tensor;
}

void check_within_storage(const at::TensorBase& tensor) {
  if (tensor.numel() == 0) return;
  const size_t needed = tensor.storage_offset() * tensor.itemsize() +
                        (tensor.is_contiguous() ? tensor.nbytes() : span_bytes(tensor));
  TORCH_CHECK(needed <= tensor.storage().nbytes(), "A tensor of shape ", tensor.sizes(), " needs ",
              needed, " bytes, but its storage has been resized to ", tensor.storage().nbytes(),
              ".");
}

void repack(const c10::Storage& to, const c10::Storage& from) {
  if (from.nbytes() == 0) return;
  const dh_packing* packing = packed_layout(to) ? packed_layout(to) : packed_layout(from);
  const Spec whole = contiguous_spec(c10::IntArrayRef(packing->sizes, packing->rank),
                                     static_cast<at::ScalarType>(packing->dtype));
  const auto dtype = c10::scalarTypeToTypeMeta(whole.dtype);
  storage_kernels.repack(tensor_on(to, dtype, whole.sizes, whole.strides, 0),
                         tensor_on(from, dtype, whole.sizes, whole.strides, 0));
}

c10::Storage unpacked(const c10::Storage& storage) {
  if (!packed_layout(storage)) return storage;
  c10::Storage base = new_storage(storage.device().index(), storage.nbytes());
  repack(base, storage);
  return base;
}

c10::DataPtr copy_of(const c10::Storage& storage, size_t bytes) {
  const Stream stream = Stream::current(resolve_card(storage.device().index()));
  c10::DataPtr memory = allocate(stream.card, bytes);
  const size_t kept = std::min(bytes, storage.nbytes());
  if (kept > 0 && memory)
    copy_bytes(memory.get(), unpacked(storage).data(), kept, DH_ON_DEVICE, stream, false);
  return memory;
}

void prepare_to_move(const c10::Storage& storage) {
  if (!storage.data()) return;
  TORCH_CHECK(!capture_of_this_thread() || is_in_graph_pool(storage.data_ptr()),
              "Resizing a tensor from before the capture, or changing its format, cannot be "
              "captured into a graph: move it out of the capture.");
  ++storage_moves;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  prepare_to_move(storage);
  c10::DataPtr memory = copy_of(storage, bytes);
  if (memory) record_stream(storage.data_ptr(), Stream::current(memory.device().index()));
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

void seal_loaded(const c10::Storage& storage) {
  if (!storage.data()) storage.set_data_ptr_noswap(allocate(storage.device().index(), 1));
  mark_from_file(storage.data_ptr());
}

void restride(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const size_t bytes = bytes_needed(sizes, strides, tensor.itemsize(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

}  // namespace devicehub
