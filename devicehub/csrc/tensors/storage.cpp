#include "tensors/storage.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_efficientzerotensor_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include "dispatch/dispatch.h"
#include "runtime/allocator.h"
#include "runtime/capture.h"
#include "tensors/copy.h"
#include "tensors/formats.h"

namespace devicehub {
namespace {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

size_t bytes_needed(c10::IntArrayRef sizes, c10::IntArrayRef strides, size_t item_size,
                    int64_t offset) {
  at::detail::check_size_nonnegative(sizes);
  for (int64_t stride : strides) TORCH_CHECK(stride >= 0, "Strides cannot be negative: ", strides);
  return at::detail::computeStorageNbytes(sizes, strides, item_size, offset);
}

at::Tensor make_empty(c10::IntArrayRef sizes, c10::IntArrayRef strides, at::ScalarType dtype,
                      int card) {
  const auto type = c10::scalarTypeToTypeMeta(dtype);
  const size_t bytes = bytes_needed(sizes, strides, type.itemsize(), 0);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(storage_over(allocate(card, bytes), bytes),
                                                         kDeviceKeys, type);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

// In deterministic mode torch fills new memory, so that reading it by mistake is repeatable too.
void fill_if_deterministic(const at::Tensor& tensor, size_t from_byte) {
  const at::Context& context = at::globalContext();
  if (!context.deterministicAlgorithms()) [[likely]] {
    return;
  }
  const auto first = static_cast<int64_t>(from_byte / tensor.itemsize());
  const auto count = static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize()) - first;
  if (!context.deterministicFillUninitializedMemory() || thread_state.probing || count <= 0) return;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const at::Tensor fresh = tensor_on(tensor.storage(), tensor.dtype(), {count}, {1}, first);
  const auto filled = [&](int64_t size) {
    return at::native::empty_cpu({size}, tensor.scalar_type());
  };
  if (!try_fill_kernel(fresh, filled(1).item())) copy(fresh, filled(count));
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  const at::ScalarType chosen = c10::dtype_or_default(dtype);
  const int card = resolve_card(device ? device->index() : -1);
  return naming_failures(
      [&] {
        at::Tensor tensor = make_empty(sizes, strides, chosen, card);
        fill_if_deterministic(tensor, 0);
        return tensor;
      },
      [&] { return "aten::empty(" + describe(chosen, sizes) + ")"; });
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  at::Tensor tensor =
      empty_strided(sizes, c10::contiguous_strides(sizes), dtype, layout, device, pin_memory);
  if (format && *format != at::MemoryFormat::Contiguous) {
    tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  return tensor;
}

at::Tensor efficient_zeros(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                           std::optional<at::Layout> layout, std::optional<at::Device> device,
                           std::optional<bool> pin_memory) {
  const int card = resolve_card(device ? device->index() : -1);
  at::Tensor zeros = at::native::_efficientzerotensor(sizes, dtype, layout, at::kCPU, pin_memory);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      storage_over(allocate(card, 0), zeros.storage().nbytes()),
      kDeviceKeys | c10::DispatchKeySet(c10::DispatchKey::ZeroTensor), zeros.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format", *format);
  if (self.sizes() != sizes) {
    naming_failures(
        [&] {
          const size_t before = self.storage().nbytes();
          restride(self, sizes, c10::contiguous_strides(sizes));
          fill_if_deterministic(self, before);
        },
        [&] { return c10::str("aten::resize_(", describe(self), ", ", sizes, ")"); });
  }
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, int64_t offset,
                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == self.device(),
              "Attempted to set the storage of a tensor on device \"", self.device(),
              "\" to a storage on different device \"", storage.device(),
              "\". The devices must match.");
  TORCH_CHECK(offset >= 0, "Tensor: invalid storage offset ", offset);
  TORCH_CHECK(!strides.data() || strides.size() == sizes.size(), "unequal size length (",
              sizes.size(), ") and stride length (", strides.size(), ")");
  const c10::DimVector steps =
      strides.data() ? c10::DimVector(strides) : c10::contiguous_strides(sizes);
  const size_t bytes = bytes_needed(sizes, steps, self.itemsize(), offset);
  if (bytes > storage.nbytes()) {
    TORCH_CHECK(!is_from_file(storage.data_ptr()), "A tensor of shape ", sizes, " needs ", bytes,
                " bytes, but its storage was loaded with ", storage.nbytes(),
                ": the file is damaged.");
    resize_storage(storage, bytes);
  }
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, steps, offset);
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  return set_storage(self, storage_over(allocate(self.get_device(), 0), 0), 0, {0}, {1});
}

// torch can copy on write only memory without a context, and ours has its block.
at::Tensor clone_at_once(const at::Tensor& self) {
  const c10::Storage source = unpacked(self.storage());
  const Stream stream = Stream::current(self.get_device());
  if (Capture* capture = stream.capture()) capture->use(self);
  c10::DataPtr memory = allocate(stream.card, source.nbytes());
  copy_bytes(memory.get(), source.data(), source.nbytes(), DH_ON_DEVICE, stream, false);
  return rebased(self, storage_over(std::move(memory), source.nbytes()), self.storage_offset());
}

void record_tensor_stream(at::Tensor& self, c10::Stream stream) {
  record_stream(self.storage().data_ptr(), Stream::from(stream));
}

// Otherwise `Module.to` makes new parameters, which unties shared weights and strands optimizers.
bool can_take_data_of(const at::Tensor& self, const at::Tensor& from) {
  const auto ordinary = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || tensor.is_privateuseone()) && !tensor.is_nested() &&
           !tensor.is_quantized();
  };
  return (ordinary(self) && ordinary(from) && self.layout() == from.layout()) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

c10::Storage storage_over(c10::DataPtr memory, size_t bytes) {
  return c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), bytes,
                                               std::move(memory), device_allocator(), true);
}

at::Tensor new_tensor(const Spec& spec, int card) {
  return spec.defined() ? make_empty(spec.sizes, spec.strides, spec.dtype, card) : at::Tensor();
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

void prepare_to_move(const c10::Storage& storage) {
  if (!storage.data()) return;
  TORCH_CHECK(!Capture::of_this_thread() || is_in_graph_pool(storage.data_ptr()),
              "Resizing a tensor from before the capture, or changing its format, cannot be "
              "captured into a graph: move it out of the capture.");
  ++storage_moves;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  prepare_to_move(storage);
  const Stream stream = Stream::current(resolve_card(storage.device().index()));
  c10::DataPtr memory = allocate(stream.card, bytes);
  const size_t kept = std::min(bytes, storage.nbytes());
  if (kept > 0 && memory) {
    copy_bytes(memory.get(), unpacked(storage).data(), kept, DH_ON_DEVICE, stream, false);
    record_stream(storage.data_ptr(), stream);
  }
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

void install_tensor_operators() {
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1,
                                      __FILE__, __LINE__);
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("_efficientzerotensor", TORCH_FN(efficient_zeros));
  library.impl("resize_", TORCH_FN(resize));
  library.impl("set_", TORCH_FN(set_empty));
  library.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  library.impl("_lazy_clone", TORCH_FN(clone_at_once));
  library.impl("record_stream", TORCH_FN(record_tensor_stream));

  // torch's own, which touch only metadata.
  using SetStorage = at::Tensor& (*)(at::Tensor&, c10::Storage);
  library.impl("set_.source_Storage", static_cast<SetStorage>(at::native::set_));
  library.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  library.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  library.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  library.impl("view", TORCH_FN(at::native::view));
  library.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  library.impl("unfold", TORCH_FN(at::native::unfold));
  library.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  library.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));

  for (auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1}) {
    (new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__))
        ->impl("_has_compatible_shallow_copy_type", TORCH_FN(can_take_data_of));
  }
}

}  // namespace devicehub
