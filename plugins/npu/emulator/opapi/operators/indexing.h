// What the operators that select and reduce share.
#pragma once

#include "opapi/operators/common.h"

namespace emulator {

// These arguments have the dtype of the first: phase one casts none of them.
template <size_t... arguments>
void dtypeOfFirst(const Call& call) {
  for (const size_t argument : {arguments...}) {
    const DataType dtype = call.tensor(argument).dtype;
    require(dtype == call.tensors[0].dtype, kRefused, "argument ", argument, " must be ",
            nameOf(call.tensors[0].dtype), ", not ", nameOf(dtype));
  }
}

// An argument that names an axis of the first tensor, counted from the front.
inline int64_t axisArgument(const Call& call, size_t argument) {
  const int64_t axis = call.arguments[argument].word.integer;
  return axis < 0 ? axis + std::max<int64_t>(call.tensors[0].rank(), 1) : axis;
}

}  // namespace emulator
