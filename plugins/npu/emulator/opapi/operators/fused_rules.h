// What phase one of the fused transformer operators refuses.
#pragma once

#include "nnopbase/operator.h"

namespace emulator {

// Each serves an operator and its gradient.
void halvesForGate(const Call& call);
void suitsRotary(const Call& call);
void suitsRouting(const Call& call);

void suitsInitRouting(const Call& call);

}  // namespace emulator
