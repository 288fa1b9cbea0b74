// Rewrites of metadata that leave an elementwise computation the same.
#pragma once

#include "storage/spec.h"

namespace devicehub {

inline c10::DimVector expanded_strides(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                                       c10::IntArrayRef shape) {
  c10::DimVector result(shape.size(), 0);
  const size_t added = shape.size() - sizes.size();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == shape[added + dim]) result[added + dim] = strides[dim];
  }
  return result;
}

// Brings tensors of one shape to as few dimensions as the strides of all of them allow, in the
// memory order of the last.
inline void collapse_dimensions(std::vector<Spec>& specs) {
  const Spec last = specs.back();
  std::vector<size_t> order;
  for (size_t dim = 0; dim < last.sizes.size(); ++dim) {
    if (last.sizes[dim] != 1) order.push_back(dim);
  }
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return last.strides[a] > last.strides[b]; });

  std::vector<bool> joins_previous(order.size(), false);
  for (size_t i = 1; i < order.size(); ++i) {
    joins_previous[i] = std::all_of(specs.begin(), specs.end(), [&](const Spec& spec) {
      return spec.strides[order[i - 1]] == spec.strides[order[i]] * last.sizes[order[i]];
    });
  }
  for (Spec& spec : specs) {
    Spec collapsed{spec.dtype};
    for (size_t i = 0; i < order.size(); ++i) {
      if (!joins_previous[i]) {
        collapsed.sizes.push_back(1);
        collapsed.strides.push_back(0);
      }
      collapsed.sizes.back() *= last.sizes[order[i]];
      collapsed.strides.back() = spec.strides[order[i]];
    }
    spec = std::move(collapsed);
  }
}

}  // namespace devicehub
