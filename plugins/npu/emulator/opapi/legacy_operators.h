// The operators that torch_npu can reach on an A2 only through the legacy interface. Their
// parameters are the inputs, the outputs, and then the attributes.
#pragma once

#include "nnopbase/operator.h"

namespace emulator {

struct LegacyOperator {
  const Operator& op;
  // The names of the attributes among its parameters, parted by spaces.
  const char* attributes;
};

bool enrol(const LegacyOperator& legacy);
// Null if it is not emulated.
__attribute__((visibility("default"))) const LegacyOperator* findLegacy(std::string_view name);

}  // namespace emulator
