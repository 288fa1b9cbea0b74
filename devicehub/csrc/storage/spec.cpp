#include "storage/spec.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <c10/util/strides.h>

namespace devicehub {

bool Spec::contiguous() const {
  return empty() || same_layout(sizes, strides, c10::contiguous_strides(sizes));
}

Spec spec_of(const at::TensorBase& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.scalar_type(), c10::DimVector(tensor.sizes()), c10::DimVector(tensor.strides())};
}

Spec contiguous_spec(c10::IntArrayRef sizes, at::ScalarType dtype, at::MemoryFormat format) {
  Spec spec{dtype, c10::DimVector(sizes), c10::contiguous_strides(sizes)};
  if (format == at::MemoryFormat::ChannelsLast) {
    spec.strides = c10::DimVector(c10::get_channels_last_strides_2d(sizes));
  } else if (format == at::MemoryFormat::ChannelsLast3d) {
    spec.strides = c10::DimVector(c10::get_channels_last_strides_3d(sizes));
  }
  return spec;
}

Spec dense_like(const at::TensorBase& tensor, at::ScalarType dtype) {
  Spec spec = spec_of(tensor);
  spec.dtype = dtype;
  if (!tensor.is_non_overlapping_and_dense()) {
    spec.strides = c10::DimVector(at::infer_dense_strides(tensor.sizes(), tensor.strides()));
  }
  return spec;
}

bool same_layout(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::IntArrayRef other_strides) {
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > 1 && strides[i] != other_strides[i]) return false;
  }
  return true;
}

size_t span_bytes(const at::TensorBase& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

bool same_view(const at::TensorBase& a, const at::TensorBase& b) {
  return a.dtype() == b.dtype() && a.storage_offset() == b.storage_offset() &&
         a.sizes() == b.sizes() && same_layout(a.sizes(), a.strides(), b.strides());
}

bool spans_meet(const at::TensorBase& a, const at::TensorBase& b) {
  const size_t a_begin = a.storage_offset() * a.itemsize();
  const size_t b_begin = b.storage_offset() * b.itemsize();
  return a_begin < b_begin + span_bytes(b) && b_begin < a_begin + span_bytes(a);
}

std::string describe(at::ScalarType dtype, c10::IntArrayRef sizes) {
  return c10::str(c10::getDtypeNames(dtype).first, sizes);
}

std::string describe(const at::TensorBase& tensor) {
  return describe(tensor.scalar_type(), tensor.sizes());
}

std::string describe(const Spec& spec) {
  if (!spec.defined()) return "none";
  return c10::str(describe(spec.dtype, spec.sizes), " by ", c10::IntArrayRef(spec.strides));
}

}  // namespace devicehub
