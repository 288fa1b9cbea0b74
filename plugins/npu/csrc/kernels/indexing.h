// What the kernels that index share with those that reduce.
#pragma once

#include "kernel.h"

namespace npu {

inline const auto Gather = aclnn<In, Int, Aux, Out>("Gather", kReals | kWideUnsigned);

}  // namespace npu
