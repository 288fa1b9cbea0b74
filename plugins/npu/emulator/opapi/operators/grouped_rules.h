// What phase one of the grouped matrix products refuses.
#pragma once

#include "nnopbase/operator.h"

namespace emulator {

enum GroupType { kUngrouped = -1, kByRows = 0, kByDepth = 2 };
enum Activation { kNoActivation, kRelu, kGeluTanh, kFastGelu = 4, kSilu };

// For every version: the dtypes and shapes of the bias, the scales and the offsets.
void suitsGroupedFactors(const Call& call);
// For the versions whose group list is a tensor.
void suitsGroupedMatmul(const Call& call);
// For the version that is named after FRACTAL_NZ.
void suitsGroupedMatmulNz(const Call& call);
// For x and the weights, here and before SwiGLU. CANN turns an int32 descriptor into one of int4,
// and scales neither its offset nor any gaps.
void hasPlainWords(const Call& call);

}  // namespace emulator
