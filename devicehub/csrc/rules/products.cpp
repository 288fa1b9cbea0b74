// torch checks the dtypes of a matrix product in its CPU kernel, not with the shapes.
#include "rules/rules.h"

namespace devicehub {
namespace {

Results same_dtypes(const Inputs& in) {
  for (size_t i = 1; i < in.size(); ++i)
    require(!in[i].isTensor() || in.dtype(i) == in.dtype(0), "its dtypes differ");
  require(in.dtype(0) != at::kBool);
  return kUnknown;
}

const Rules kRules{{"mm bmm addmm baddbmm addmv", same_dtypes}};

}  // namespace
}  // namespace devicehub
