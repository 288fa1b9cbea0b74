// What the groups of shape rules share.
#pragma once

#include <ATen/ExpandUtils.h>
#include <c10/core/WrapDimMinimal.h>

#include "shape_rules/rules.h"

namespace devicehub {

// Input `index` in its own shape and dtype.
inline Spec contiguous_like(const Inputs& in, size_t index) {
  return contiguous_spec(in.tensor(index).sizes(), in.dtype(index));
}

// With the dtype of `like`, and channels last if that is.
inline Spec in_memory_format_of(const at::Tensor& like, c10::IntArrayRef sizes) {
  return contiguous_spec(sizes, like.scalar_type(), like.suggest_memory_format());
}

// The result of an in-place operator, whose rule only checks.
inline Results unchanged(const Inputs& in) { return Specs{spec_of(in.tensor(0))}; }

inline void require_floating(const Inputs& in, size_t index) {
  require(c10::isFloatingType(in.dtype(index)));
}

// Those of the inputs that are given have the dtype of the first.
inline void require_one_dtype(const Inputs& in, std::initializer_list<size_t> positions) {
  for (size_t i : positions) require(!in.given(i) || in.dtype(i) == in.dtype(*positions.begin()));
}

inline void require_sizes(const Inputs& in, std::initializer_list<size_t> positions,
                          c10::IntArrayRef sizes) {
  for (size_t i : positions) require(!in.given(i) || in.tensor(i).sizes() == sizes);
}

// Of a floating-point dtype; of any other, as of float64.
inline int64_t largest_exact_integer(at::ScalarType dtype) {
  return int64_t{1} << (dtype == at::kHalf       ? 11
                        : dtype == at::kBFloat16 ? 8
                        : dtype == at::kFloat    ? 24
                                                 : 53);
}

inline bool broadcasts_to(c10::IntArrayRef sizes, c10::IntArrayRef target) {
  return sizes.size() <= target.size() &&
         std::equal(sizes.rbegin(), sizes.rend(), target.rbegin(),
                    [](int64_t size, int64_t wanted) { return size == 1 || size == wanted; });
}

inline int64_t wrapped_dim(const Inputs& in, size_t tensor, size_t dim) {
  return c10::maybe_wrap_dim(in[dim].toInt(), in.tensor(tensor).dim());
}

// Leaves out the results that the bool list `mask` does not ask for.
inline Results masked(Specs specs, const c10::IValue& mask) {
  for (size_t i = 0; i < specs.size(); ++i) {
    if (!mask.toListRef()[i].toBool()) specs[i] = Spec{};
  }
  return specs;
}

}  // namespace devicehub
