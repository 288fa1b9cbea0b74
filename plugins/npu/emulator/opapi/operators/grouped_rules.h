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

}  // namespace emulator
