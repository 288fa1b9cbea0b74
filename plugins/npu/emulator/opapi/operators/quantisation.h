// What the operators that quantise share.
#pragma once

#include "opapi/kernel.h"

namespace emulator {

// Each row as int8, with its largest magnitude at 127, and the scale that undoes that.
inline std::pair<Tensor, Tensor> quantiseRows(In rows) {
  const Tensor scale = rows.abs().amax(-1) / 127;
  return {(rows / scale.unsqueeze(-1)).nan_to_num().round().to(at::kChar), scale};
}

}  // namespace emulator
