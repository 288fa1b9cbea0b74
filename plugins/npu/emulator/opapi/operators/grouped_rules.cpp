#include "opapi/operators/grouped_rules.h"

#include "opapi/operators/quantisation.h"

namespace emulator {

void suitsGroupedMatmul(const Call& call) {
  constexpr int64_t kLongestRow = 65535, kMostGroups = 1024, kLongestList = 128;
  const auto &xs = call.arguments[0].tensors, &weights = call.arguments[1].tensors;
  require(!xs.empty() && !weights.empty() && std::ssize(weights) <= kLongestList, kRefused,
          "it takes 1 to ", kLongestList, " weights");
  const Layout &x = call.tensor(0), &weight = call.tensor(1);
  require(x.dtype == weight.dtype && x.rank() >= 2 && weight.rank() >= 2, kRefused,
          "the factors must be matrices of one dtype");
  const int64_t type = call.arguments[13].word.integer;
  for (const int index : call.arguments[2].tensors) {
    if (index == Argument::kAbsent || call.tensors[index].numel() == 0) continue;
    const DataType dtype = x.dtype == kBFloat16 ? kFloat : x.dtype;
    require(type != kByDepth && call.tensors[index].dtype == dtype, kRefused, "a bias must be ",
            nameOf(dtype), ", and groups by depth take none");
  }
  const bool x_turned = liesTransposed(x) && (type == kByDepth || x.numel() != 1);
  const bool weight_turned = liesTransposed(weight) && (type != kByDepth || weight.numel() != 1);
  require(x_turned == (type == kByDepth) && !(x_turned && weight_turned), kRefused,
          "x must lie transposed for groups by depth, and only then, and never with the weight");
  require(x.shape.end()[-1 - x_turned] <= kLongestRow &&
              (weight_turned || weight.shape.back() <= kLongestRow),
          kRefused, "a row in memory has more than ", kLongestRow, " elements");
  if (type == kUngrouped) return;
  require(weight.rank() == (type == kByRows && weights.size() == 1 ? 3 : 2), kRefused,
          "groups by rows take one stack of weights or several matrices, and by depth a matrix");
  require(call.arguments[8].present ? call.tensor(8).numel() <= kMostGroups : xs.size() > 1,
          kRefused, "it takes a list of at most ", kMostGroups, " groups");
}

}  // namespace emulator
