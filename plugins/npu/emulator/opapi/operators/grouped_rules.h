// What phase one of the grouped matrix product refuses.
#pragma once

#include "nnopbase/operator.h"

namespace emulator {

enum GroupType { kUngrouped = -1, kByRows = 0, kByDepth = 2 };

// For the versions whose group list is a tensor.
void suitsGroupedMatmul(const Call& call);

}  // namespace emulator
