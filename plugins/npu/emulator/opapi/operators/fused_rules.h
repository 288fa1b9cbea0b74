// What phase one of the fused transformer operators refuses.
#pragma once

#include "nnopbase/operator.h"
#include "runtime/error.h"

namespace emulator {

// The first argument that is a number of this kind.
int64_t firstNumberOfKind(const Call& call, Kind kind);
void requireFirstDtypeThroughout(const Call& call, Status status);

// Each serves an operator and its gradient.
void halvesForGate(const Call& call);
void suitsRouting(const Call& call);

void suitsClippedGate(const Call& call);

}  // namespace emulator
