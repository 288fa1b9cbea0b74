// Checks a call and works out its results, without running anything.
#pragma once

#include "calls/call.h"

namespace devicehub {

// Uses the operator's rule, or else runs torch's own composite kernel while tensors get no memory
// and nested operators give only their shapes. The Meta key would be fifty times slower.
// Throws c10::Error for a call that is, or may be, invalid.
Results infer_results(const Call& call);

// What the boxed kernel does in place of a call that such a composite kernel makes.
void answer_with_shapes(Call& call);

}  // namespace devicehub
