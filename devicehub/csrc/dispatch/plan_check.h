// A mode for tests, in which every call that finds a kept plan is planned again, and the two are
// compared. They differ if a plan depends on something that its signature does not hold.
#pragma once

#include "dispatch/plan.h"

namespace devicehub {

inline std::atomic<bool> checking_plans = false;

// All that the core has decided. It first offers the call to the kernels, if that is still to do.
std::string decisions_of(Plan& plan, const Call& call);
std::string describe(const Results& results);

void require_same_plan(const std::string& op, const std::string& kept, const std::string& fresh);

}  // namespace devicehub
