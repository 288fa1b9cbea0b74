// The grouped matrix product: a product for each expert's tokens.
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "opapi/operators/common.h"
#include "opapi/operators/grouped_rules.h"

namespace emulator {
namespace {

// The results are one tensor if the split item is 2 or 3, and otherwise one for each group.
void groupedMatmul(List out, List x, List weight, List bias, Ints ends, int64_t split,
                   int64_t type) {
  const Tensors weights = weight.at(0).dim() == 3 ? weight[0].unbind() : weight;
  const bool cut = x.size() == 1 && !ends.empty();
  Tensors results;
  for (size_t i = 0; i < (cut ? ends.size() : x.size()); ++i) {
    const auto part = [&](In whole, int64_t axis) {
      return whole.slice(axis, i ? ends[i - 1] : 0, ends[i]);
    };
    results.push_back(type == kByDepth ? part(x[0], 1).mm(part(weights[0], 0))
                                       : (cut ? part(x[0], 0) : x[i]).matmul(weights.at(i)));
    if (!bias.empty()) results.back() += bias[0].dim() == 2 ? bias[0][i] : bias.at(i);
  }
  if (split >= 2) results = {type == kByDepth ? at::stack(results) : at::cat(results)};
  require(results.size() == out.size(), kRefused, "there must be ", results.size(), " outputs");
  // A card leaves the rows after the last group unwritten.
  const bool stops_early = cut && split >= 2 && type != kByDepth;
  for (size_t i = 0; i < out.size(); ++i)
    assign(stops_early ? out[i].slice(0, 0, ends.back()) : out[i], results[i]);
}

// The list holds where the groups end (type 0), or how long they are (type 1).
Shape groupEnds(Opt list, int64_t list_type) {
  require(list_type == 0 || list_type == 1, kUnsupported, "group list type ", list_type,
          " is not emulated");
  if (!list) return {};
  const Tensor ends = list_type ? list->cumsum(0) : list->contiguous();
  return {ends.data_ptr<int64_t>(), ends.data_ptr<int64_t>() + ends.numel()};
}

void groupedInto(List out, List x, List weight, List bias, Opt list, int64_t split, int64_t type,
                 int64_t list_type, int64_t activation) {
  require(activation == 0, kUnsupported, "fused activations are not emulated");
  groupedMatmul(out, x, weight, bias, groupEnds(list, list_type), split, type);
}

// Quantised products are not emulated: their scales and offsets take no dtype.
constexpr Limits kGrouped = takes({FLOATS, FLOATS, FLOATS, 0, 0, 0, 0, 0, I64, 0, 0, 0, FLOATS, 0})
                                .check(suitsGroupedMatmul);

}  // namespace

ACLNN(GroupedMatmul, takes({FLOATS, FLOATS, FLOATS, 0, 0, 0, 0, FLOATS}),
      [](List x, List weight, OptList bias, OptList, OptList, OptList, OptList, OptInts ends,
         int64_t split,
         OutList out) { groupedMatmul(out, x, weight, bias, ends, split, kByRows); });
ACLNN(GroupedMatmulV4, kGrouped,
      [](List x, List weight, OptList bias, OptList, OptList, OptList, OptList, OptList, Opt list,
         OptList, OptList, OptList, int64_t split, int64_t type, int64_t list_type,
         int64_t activation, OutList out, OptOutList, OptOutList) {
        groupedInto(out, x, weight, bias, list, split, type, list_type, activation);
      });
ACLNN(GroupedMatmulV5, kGrouped,
      [](List x, List weight, OptList bias, OptList, OptList, OptList, OptList, OptList, Opt list,
         OptList, OptList, OptList, int64_t split, int64_t type, int64_t list_type,
         int64_t activation, OptInts, OutList out, OptOutList, OptOutList) {
        groupedInto(out, x, weight, bias, list, split, type, list_type, activation);
      });
ACLNN(GroupedMatmulWeightNz, kGrouped.packed({1}),
      [](List x, List weight, OptList bias, OptList, OptList, OptList, OptList, OptList, Opt list,
         OptList, OptList, OptList, int64_t split, int64_t type, int64_t list_type,
         int64_t activation, OptInts, int64_t, OutList out, OptOutList, OptOutList) {
        groupedInto(out, x, weight, bias, list, split, type, list_type, activation);
      });

}  // namespace emulator
