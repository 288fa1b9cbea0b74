// What several groups of operators share.
#pragma once

#include "opapi/kernel.h"

namespace emulator {

inline Tensor wide(In indices) { return indices.to(at::kLong); }

// An argument that names an axis of the first tensor, counted from the front.
inline int64_t axisArgument(const Call& call, size_t argument) {
  const int64_t axis = call.arguments[argument].word.integer;
  return axis < 0 ? axis + std::max<int64_t>(call.tensors[0].rank(), 1) : axis;
}

inline Text approximation(int64_t mode) {
  require(mode == 0 || mode == 1, kRefused, "there is no approximation ", mode);
  return mode ? "tanh" : "none";
}

}  // namespace emulator
