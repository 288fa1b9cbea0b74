// Checks a call and works out its results, without running anything.
#pragma once

#include <exception>

#include "rules/rules.h"

namespace devicehub {

struct Call;

// Ends a probe that asks for a tensor's values.
struct ShapeDependsOnData : std::exception {};

// Uses the operator's rule, or else probes: runs torch's own composite kernel while tensors get no
// memory and nested operators give only their shapes. The Meta key would be fifty times slower.
// Throws c10::Error for a call that is, or may be, invalid.
Results infer_results(const Call& call);

// What the boxed kernel does in place of a call during a probe.
void answer_probe(Call& call);

}  // namespace devicehub
