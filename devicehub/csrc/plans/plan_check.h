// What the check of plans compares: see `checking_plans`.
#pragma once

#include "plans/plan.h"

namespace devicehub {

// All that the core has decided. It first looks for a kernel, if that is still to do.
std::string decisions_of(Plan& plan, const Call& call);

}  // namespace devicehub
