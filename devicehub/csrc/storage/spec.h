// A tensor's metadata without the tensor.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/DimVector.h>

namespace devicehub {

struct Spec {
  at::ScalarType dtype = at::ScalarType::Undefined;  // Undefined: an output that is left out
  c10::DimVector sizes;
  c10::DimVector strides;

  bool defined() const { return dtype != at::ScalarType::Undefined; }
  bool empty() const {
    return !defined() || std::find(sizes.begin(), sizes.end(), 0) != sizes.end();
  }
  bool contiguous() const;
};

Spec spec_of(const at::TensorBase& tensor);
Spec contiguous_spec(c10::IntArrayRef sizes, at::ScalarType dtype,
                     at::MemoryFormat format = at::MemoryFormat::Contiguous);
// Without gaps or overlap, and with the dimensions in the same order in memory as `tensor`'s.
Spec dense_like(const at::TensorBase& tensor, at::ScalarType dtype);

// Whether the two agree on every stride that matters.
bool same_layout(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::IntArrayRef other_strides);

// From the first element to just past the last.
size_t span_bytes(const at::TensorBase& tensor);

// Both are of two tensors on one storage.
bool same_view(const at::TensorBase& a, const at::TensorBase& b);
bool spans_meet(const at::TensorBase& a, const at::TensorBase& b);

// As in "float32[2, 3]".
std::string describe(at::ScalarType dtype, c10::IntArrayRef sizes);
std::string describe(const at::TensorBase& tensor);
std::string describe(const Spec& spec);  // with its strides

}  // namespace devicehub
