// How to carry out calls of one signature.
#pragma once

#include "plans/adapt.h"

namespace devicehub {

struct Plan : AdaptedCall, std::enable_shared_from_this<Plan> {
  enum class Step {
    kAdapt,  // the call to a kernel that has not yet declined
    kKernel,
    kNothing,    // no result has elements
    kResize,     // `out=` tensors first; the call then has another signature
    kFlatten,    // a range fills an `out=` tensor of another shape, but as many elements
    kDecompose,  // or else the CPU
    kCpu,
  };

  // Checks the call and works out its results.
  Plan(const Call& call, bool reused);

  // Goes on to the next kernel that takes the call, or the next way of adapting it to one.
  void find_kernel(const Call& call);

  const bool reused;  // kept in the cache
  Step step = Step::kAdapt;
  std::string reason;  // why no kernel takes it
  const Results results;
  int next_adaptation = 0;
};

}  // namespace devicehub
