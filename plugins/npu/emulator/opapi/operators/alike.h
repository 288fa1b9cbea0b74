// Rules for the operators that convert nothing, and so want their tensors alike.
#pragma once

#include "opapi/kernel.h"

namespace emulator::alike {

inline void requireDtype(const Layout& tensor, DataType dtype) {
  require(tensor.dtype == dtype, kRefused, "a tensor is ", nameOf(tensor.dtype), " where ",
          nameOf(dtype), " is due");
}

inline void dtypes(const Call& call) {
  for (const Layout& tensor : call.tensors) requireDtype(tensor, call.tensors[0].dtype);
}

// Of the first two tensors. The result is cast to the output.
inline void inputDtypes(const Call& call) { requireDtype(call.tensors[1], call.tensors[0].dtype); }

inline void formats(const Call& call) {
  const Format first = call.tensors.front().format, last = call.tensors.back().format;
  require(first == last, kRefused, "formats ", nameOf(first), " and ", nameOf(last), " differ");
}

// All tensors have one shape and one dtype.
constexpr Limits tensors(Dtypes taken) { return takes({taken}).check(sameShape).check(dtypes); }

}  // namespace emulator::alike
