// Presents a call to one kernel in the form that its flags ask for.
#pragma once

#include "dispatch/plan.h"

namespace devicehub {

struct Outcome {
  bool accepted = false;
  bool used_formats = false;
  bool used_host_scalars = false;
};

// Fills `plan.slots` and prepares `plan.kernel`.
Outcome offer(const Call& call, uint32_t flags, Plan& plan);

}  // namespace devicehub
