// The grouped matrix product: a product for each expert's tokens.
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>

#include "opapi/operators/grouped_rules.h"
#include "opapi/operators/quantization.h"

namespace emulator {
namespace {

Tensor wideProduct(In left, In right) { return left.to(at::kFloat).matmul(right.to(at::kFloat)); }

struct GroupedFactors {
  List weight, bias, scale, weight_scale, weight_offset, by_token;

  // A list has a member for each group, or one stack.
  Tensor of(List list, size_t group) const {
    if (list.empty() || !list[0].defined() || list[0].sizes() == Ints{0}) return {};
    return weight[0].dim() == 3 ? list[0][group] : list.at(group);
  }

  Tensor product(In x, size_t group, In tokens, Dtype dtype) const {
    Tensor matrix = of(weight, group);
    const Tensor added = of(bias, group), factors = of(weight_scale, group);
    if (!x.is_floating_point()) {
      Scaling scaling{.scale = of(scale, group), .by_token = tokens};
      (x.scalar_type() == matrix.scalar_type() ? scaling.bias : scaling.correction) = added;
      return scaledProduct(x, matrix, scaling, dtype);
    }
    if (factors.defined()) {
      const int64_t size = factors.dim() == 2 ? x.size(-1) / factors.size(0) : 0;
      matrix = dequantized(matrix, factors, of(weight_offset, group), size);
    }
    const Tensor y = wideProduct(x, matrix);
    return added.defined() ? y + added : y;
  }
};

Tensor activated(In y, int64_t activation) {
  switch (activation) {
    case kRelu:
      return y.relu();
    case kGeluTanh:
      return at::gelu(y, "tanh");
    case kFastGelu:
      return y * (1.702 * y).sigmoid();
    case kSilu:
      return at::silu(y);
    default:
      return y;
  }
}

// The results are one tensor if the split item is 2 or 3, and otherwise one for each group.
void groupedMatmul(List out, List x, const GroupedFactors& factors, Ints ends, int64_t split,
                   int64_t type, int64_t activation = kNoActivation) {
  const bool cut = x.size() == 1 && !ends.empty();
  const Tensor tokens = factors.by_token.empty() ? Tensor() : unlessEmpty(factors.by_token[0]);
  Tensors results;
  for (size_t i = 0; i < (cut ? ends.size() : x.size()); ++i) {
    const auto part = [&](In whole, int64_t axis = 0) {
      return cut && whole.defined() ? whole.slice(axis, i ? ends[i - 1] : 0, ends[i]) : whole;
    };
    const Tensor& rows = x[cut ? 0 : i];
    const Tensor y = type == kByDepth
                         ? wideProduct(part(rows, 1), part(factors.weight[0]))
                         : factors.product(part(rows), i, part(tokens), out.at(0).scalar_type());
    results.push_back(activated(y, activation));
  }
  if (split >= 2) results = {type == kByDepth ? at::stack(results) : at::cat(results)};
  require(results.size() == out.size(), kRefused, "there must be ", results.size(), " outputs");
  // A card leaves the rows after the last group unwritten.
  const bool stops_early = cut && split >= 2 && type != kByDepth;
  for (size_t i = 0; i < out.size(); ++i)
    assign(stops_early ? out[i].slice(0, 0, ends.back()) : out[i], results[i]);
}

// The versions differ in arguments that only choose how a card divides the work.
template <class... Tuning>
struct GroupedByTensor {
  static void run(List x, List weight, OptList bias, OptList scale, OptList, OptList weight_scale,
                  OptList weight_offset, OptList by_token, Opt list, OptList, OptList, OptList,
                  int64_t split, int64_t type, int64_t list_type, int64_t activation, Tuning...,
                  OutList out, OptOutList, OptOutList) {
    const int64_t limit = x.size() == 1 ? x[0].size(type == kByDepth) : INT64_MAX;
    groupedMatmul(out, x, {weight, bias, scale, weight_scale, weight_offset, by_token},
                  list ? groupEnds(*list, list_type, limit) : Shape(), split, type, activation);
  }
};

constexpr Dtypes kGroupedData = FLOATS | I8 | I32;
constexpr Limits kGrouped =
    moves({kGroupedData, kGroupedData, FLOATS | I32, F32 | BF16 | FIXED_SCALES, F32, HALVES, HALVES,
           F32, I64, 0, 0, 0, kGroupedData, 0})
        .check(suitsGroupedFactors)
        .check(suitsGroupedMatmul);

}  // namespace

ACLNN(GroupedMatmul,
      moves({FLOATS | I8, FLOATS | I8, FLOATS | I32, FIXED_SCALES, F32, HALVES, HALVES,
             FLOATS | I8})
          .check(suitsGroupedFactors),
      [](List x, List weight, OptList bias, OptList scale, OptList, OptList weight_scale,
         OptList weight_offset, OptInts ends, int64_t split, OutList out) {
        groupedMatmul(out, x, {weight, bias, scale, weight_scale, weight_offset, {}}, ends, split,
                      kByRows);
      });
ACLNN(GroupedMatmulV4, kGrouped, GroupedByTensor<>::run);
ACLNN(GroupedMatmulV5, kGrouped, GroupedByTensor<OptInts>::run);
ACLNN(GroupedMatmulWeightNz, kGrouped.packed({1}).check(suitsGroupedMatmulNz),
      GroupedByTensor<OptInts, int64_t>::run);

}  // namespace emulator
