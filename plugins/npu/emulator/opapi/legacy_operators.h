// The two operators that torch_npu can reach on an A2 only through the legacy interface. Their
// parameters are the inputs, the outputs, and then the attributes.
#pragma once

#include "nnopbase/operator.h"

namespace emulator {

// A copy between any two formats.
__attribute__((visibility("default"))) const Operator& identity();
// What npu_apply_adam_w runs. Its attributes are amsgrad and maximize.
__attribute__((visibility("default"))) const Operator& applyAdamW();

}  // namespace emulator
