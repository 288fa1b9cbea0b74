// What several groups of operators share.
#pragma once

#include "opapi/kernel.h"

namespace emulator {

inline Tensor wide(In indices) { return indices.to(at::kLong); }

inline Text approximation(int64_t mode) {
  require(mode == 0 || mode == 1, kRefused, "there is no approximation ", mode);
  return mode ? "tanh" : "none";
}

}  // namespace emulator
