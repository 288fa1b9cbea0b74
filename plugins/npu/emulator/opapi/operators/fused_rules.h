// What phase one of the fused transformer operators refuses.
#pragma once

#include "nnopbase/operator.h"

namespace emulator {

enum GroupType { kUngrouped = -1, kByRows = 0, kByDepth = 2 };

// Each serves an operator and its gradient.
void halvesForGate(const Call& call);
void suitsRotary(const Call& call);
void suitsRouting(const Call& call);

void suitsInitRouting(const Call& call);
// For the versions whose group list is a tensor.
void suitsGroupedMatmul(const Call& call);

}  // namespace emulator
