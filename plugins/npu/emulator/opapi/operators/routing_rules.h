// What phase one of the routing operators refuses.
#pragma once

#include "nnopbase/operator.h"

namespace emulator {

enum RowQuantization { kUnquantized = -1, kStaticRows = 0, kDynamicRows = 1 };

void suitsInitRouting(const Call& call);
void suitsNumberedRouting(const Call& call);
void suitsExpertEnds(const Call& call);
void suitsFinalising(const Call& call);

}  // namespace emulator
