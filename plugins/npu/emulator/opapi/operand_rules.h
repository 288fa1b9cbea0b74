// Checks of dtypes that arithmetic and data movement share.
#pragma once

#include "opapi/kernel.h"

namespace emulator {

// The first `count` tensors have one dtype.
template <size_t count>
void leadingDtypesMatch(const Call& call) {
  for (size_t i = 1; i < std::min(count, call.tensors.size()); ++i) {
    require(call.tensors[i].dtype == call.tensors[0].dtype, kRefused, "the dtypes differ");
  }
}

// The first tensor promotes with the number after it. The wide unsigned types promote with no other
// real type.
inline void promotesWithNumber(const Call& call) {
  const DataType tensor = call.tensors[0].dtype, number = call.arguments[1].numbers[0].dtype;
  const Dtypes both = only(tensor) | only(number);
  require(tensor == number || !(both & WIDE_UINTS) || both & COMPLEX, kRefused, nameOf(tensor),
          " and ", nameOf(number), " have no common dtype");
}

}  // namespace emulator
