// The operators that the core serves itself: factories, views, copies, set_ and resize_.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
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

#include "dispatch/dispatch.h"
#include "storage/copy.h"
#include "storage/graph.h"
#include "storage/lazy_clone.h"
#include "storage/tensors.h"
#include "torch_glue/install.h"

namespace devicehub {
namespace {

// In deterministic mode torch fills new memory, so that reading it by mistake is repeatable too.
void fill_if_deterministic(const at::Tensor& tensor, size_t from_byte) {
  const at::Context& context = at::globalContext();
  if (!context.deterministicAlgorithms()) [[likely]] {
    return;
  }
  const auto first = static_cast<int64_t>(from_byte / tensor.itemsize());
  const auto count = static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize()) - first;
  if (!context.deterministicFillUninitializedMemory() || thread_state.inferring_shapes ||
      count <= 0)
    return;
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
        at::Tensor tensor = new_tensor(sizes, strides, chosen, card);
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
  return set_storage(self, new_storage(self.get_device(), 0), 0, {0}, {1});
}

at::Tensor clone_lazily(const at::Tensor& self) {
  if (Capture* capture = Stream::current(self.get_device()).capture()) note_use(*capture, self);
  return rebased(self, lazy_clone(self.storage()), self.storage_offset());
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

at::Tensor& copy_in_place(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  naming_failures([&] { copy(self, source, non_blocking); },
                  [&] {
                    return c10::str("aten::copy_(", describe(self), " on ", self.device(), ", ",
                                    describe(source), " on ", source.device(), ")");
                  });
  return self;
}

at::Scalar read_scalar(const at::Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "a Tensor with 0 elements cannot be converted to Scalar");
  return naming_failures([&] { return read_first(self); },
                         [&] { return "aten::item(" + describe(self) + ")"; });
}

}  // namespace

void install_tensor_operators() {
  auto& library = new_library("aten", c10::DispatchKey::PrivateUse1);
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("_efficientzerotensor", TORCH_FN(efficient_zeros));
  library.impl("resize_", TORCH_FN(resize));
  library.impl("set_", TORCH_FN(set_empty));
  library.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  library.impl("_lazy_clone", TORCH_FN(clone_lazily));
  library.impl("copy_", TORCH_FN(copy_in_place));
  library.impl("_local_scalar_dense", TORCH_FN(read_scalar));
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
    new_library("aten", key).impl("_has_compatible_shallow_copy_type", TORCH_FN(can_take_data_of));
  }
}

}  // namespace devicehub
