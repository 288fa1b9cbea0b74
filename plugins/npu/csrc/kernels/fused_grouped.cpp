// torch_npu's grouped matrix product, which devicehub_npu/fused/grouped.py defines.
#include "quantized.h"

namespace npu {
namespace {

const auto GroupedMatmul =
    aclnn<InList, InList, AuxList, AuxList, AuxList, AuxList, AuxList, AuxList, Aux, AuxList,
          AuxList, AuxList, Int, Int, Int, Int, Ints, OutList, OutList, OutList>("GroupedMatmulV5",
                                                                                 kCoreFloats);

constexpr int64_t kMostGroups = 1024;
constexpr int kLongestList = 128;

enum GroupType { kByRows = 0, kByDepth = 2 };

// CANN writes nothing for rows after the last group, nor for a group without depth.
void grouped_matmul(Plan& plan, GroupType type, const Tensor& x, const std::vector<Tensor>& weights,
                    const std::vector<Tensor>& biases, const Tensor& ends, const Dims& sizes) {
  constexpr int kOneOutput = 2, kRunningTotals = 0, kNoActivation = 0;
  decline_if(ends.numel() > kMostGroups, "there are more than 1024 groups");
  Tensor out = plan.make_output(x.dtype, sizes);
  plan.fill(out, 0);
  const Arg none, bias = biases.empty() ? none : Arg(biases);
  plan.call(GroupedMatmul, {x,
                            weights,
                            bias,
                            none,
                            none,
                            none,
                            none,
                            none,
                            plan.contiguous(ends),
                            none,
                            none,
                            none,
                            kOneOutput,
                            int{type},
                            kRunningTotals,
                            kNoActivation,
                            Dims{},
                            out,
                            none,
                            none});
}

void check_factors(const Tensor& x, const Tensor& weight) {
  decline_if(x.rank() != 2 || weight.rank() < 2 || x.sizes[1] != weight.sizes[-2] ||
                 x.dtype != weight.dtype,
             "the matrices cannot be multiplied");
  decline_if(x.numel() == 0 || weight.numel() == 0, "a matrix is empty");
}

void matmul_by_rows(Plan& plan, const Tensor& x, Value weight, Value bias, const Tensor& ends) {
  decline_if(weight.size() == 0 || weight.size() > kLongestList, "it takes 1 to 128 weights");
  const Tensor first = weight[0].tensor();
  check_factors(x, first);
  const bool stacked = first.rank() == 3 && weight.size() == 1;
  decline_if((stacked ? first.sizes[0] : weight.size()) != ends.numel() ||
                 first.rank() != 2 + stacked || (bias.size() && bias.size() != weight.size()),
             "each group needs one weight");
  const Dims bias_sizes = stacked ? Dims{ends.numel(), first.sizes[-1]} : Dims{first.sizes[-1]};

  // Weights are all contiguous, or all transposed.
  const bool transposed = !first.is_contiguous() && first.transposed().is_contiguous();
  // CANN takes a list of one weight for a stack.
  const bool lone = !stacked && weight.size() == 1;
  std::vector<Tensor> weights, biases;
  for (int index = 0; index < weight.size(); ++index) {
    Tensor item = weight[index].tensor();
    decline_if(item.sizes != first.sizes || item.dtype != x.dtype, "the weights are not alike");
    weights.push_back(laid_out(plan, lone ? item.unsqueezed(0) : item, transposed));
    if (bias.size() == 0) continue;
    item = bias[index].tensor();
    decline_if(item.sizes != bias_sizes, "a bias does not suit its weight");
    if (lone) item = item.unsqueezed(0);
    biases.push_back(plan.contiguous(plan.as(x.is(kBf16) ? DH_FLOAT32 : x.dtype, item)));
  }
  grouped_matmul(plan, kByRows, laid_out(plan, x), weights, biases, ends,
                 {x.sizes[0], first.sizes[-1]});
}

// Here CANN wants x transposed in memory, as it is in a weight's gradient.
void matmul_by_depth(Plan& plan, const Tensor& x, const Tensor& weight, const Tensor& ends) {
  check_factors(x, weight);
  grouped_matmul(plan, kByDepth, laid_out(plan, x, true), {laid_out(plan, weight)}, {}, ends,
                 {ends.numel(), x.sizes[0], weight.sizes[-1]});
}

const Kernels kernels{
    {"npu::_matmul_by_rows", "x weight bias ends", kOwnOutputs, matmul_by_rows},
    {"npu::_matmul_by_depth", "x weight ends", kOwnOutputs, matmul_by_depth},
};

}  // namespace
}  // namespace npu
