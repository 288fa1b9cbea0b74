// What phase one of the rotary embeddings refuses.
#pragma once

#include "nnopbase/operator.h"

namespace emulator {

// It serves the gradient too.
void suitsRotary(const Call& call);
void suitsCachedRotary(const Call& call);

}  // namespace emulator
