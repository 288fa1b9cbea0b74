// Matrix products. torch checks their dtypes in its CPU kernel, not with the shapes.
#include "shape_rules/common.h"

namespace devicehub {
namespace {

Results same_dtypes(const Inputs& in) {
  for (size_t i = 1; i < in.size(); ++i)
    require(!in[i].isTensor() || in.dtype(i) == in.dtype(0), "its dtypes differ");
  require(in.dtype(0) != at::kBool);
  return kUnknown;
}

// With kAdds, the first input is added to the product of the next two.
template <size_t kRank, bool kAdds>
Results product(const Inputs& in) {
  same_dtypes(in);
  const auto left = in.tensor(kAdds).sizes(), right = in.tensor(kAdds + 1).sizes();
  require(left.size() == kRank && right.size() == kRank && left.back() == right[kRank - 2] &&
          (kRank == 2 || left[0] == right[0]));
  c10::DimVector sizes(left);
  sizes.back() = right.back();
  require(!kAdds || broadcasts_to(in.tensor(0).sizes(), sizes));
  return Specs{contiguous_spec(sizes, in.dtype(0))};
}

const Rules kProducts{
    {"mm", product<2, false>},
    {"bmm", product<3, false>},
    {"addmm", product<2, true>},
    {"baddbmm addmv", same_dtypes},
};

}  // namespace
}  // namespace devicehub
