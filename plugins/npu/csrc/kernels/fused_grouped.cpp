// torch_npu's grouped matrix products, which devicehub_npu/fused/experts/grouped*.py define and
// check.
#include "kernels/packed_product.h"
#include "kernels/quantized.h"

namespace npu {
namespace {

template <Parameter... Tuning>
auto grouped_product(const char* name) {
  return aclnn<InList, AuxList, AuxList, AuxList, AuxList, AuxList, AuxList, AuxList, Aux, AuxList,
               AuxList, AuxList, Int, Int, Int, Int, Tuning..., OutList, OutList, OutList>(
      name, kCoreFloats | kI8 | kI32);
}
const auto GroupedMatmul = grouped_product<Ints>("GroupedMatmulV5");
const auto GroupedMatmulNz = grouped_product<Ints, Int>("GroupedMatmulWeightNz");

auto gated_product(const char* name) {
  return aclnn<In, AuxList, AuxList, AuxList, Aux, Aux, Aux, Aux, Int, Int, Int, Int, Ints, AuxOut,
               AuxOut>(name, kI8 | kI32, 2);
}
const auto GatedProduct = gated_product("GroupedMatmulSwigluQuantV2");
const auto GatedProductNz = gated_product("GroupedMatmulSwigluQuantWeightNzV2");

constexpr int64_t kMostGroups = 1024;
constexpr int kLongestList = 128;
constexpr int kSeparateOutputs = 0, kOneOutput = 2;

enum GroupType { kUngrouped = -1, kByRows = 0, kByDepth = 2 };
using Tensors = std::vector<Tensor>;

struct Grouped {
  GroupType type;
  Tensor x, groups;
  Tensors weights, biases, scales, offsets;
  Tensor by_token;
  bool groups_are_sizes = false;
  int64_t activation = 0, numbers_in_group = 0;
};

// CANN writes nothing for rows after the last group, nor for a group without depth.
void grouped_matmul(Plan& plan, const Grouped& call, dh_dtype dtype, const Dims& sizes) {
  decline_if(call.groups.numel() > kMostGroups, "there are more than 1024 groups");
  const Tensor out = plan.make_output(dtype, sizes), groups = plan.contiguous(call.groups);
  plan.fill(out, 0);
  const Arg none;
  const Dims untuned;
  const bool floats = call.x.is(kCoreFloats), packed = call.weights[0].packing;
  decline_if(packed && call.x.is(kF32), "CANN reads no float32 weight in FRACTAL_NZ");
  const auto list = [&](const Tensors& members, bool here = true) {
    return members.empty() || !here ? none : Arg(members);
  };
  std::vector<Arg> arguments{call.x,
                             call.weights,
                             list(call.biases),
                             list(call.scales, !floats),
                             none,
                             list(call.scales, floats),
                             list(call.offsets),
                             call.by_token,
                             groups};
  arguments.insert(arguments.end(), {none, none, none, kOneOutput, int{call.type},
                                     int{call.groups_are_sizes}, call.activation, untuned});
  if (packed) arguments.push_back(call.numbers_in_group);
  arguments.insert(arguments.end(), {out, none, none});
  plan.call(packed ? *GroupedMatmulNz.op : *GroupedMatmul.op, arguments);
}

void require_full_blocks(const Weight& weight) {
  const Tensor& matrices = weight.tensor;
  const Tensor stored = weight.transposed ? matrices.transposed() : matrices;
  decline_if(matrices.packing && (stored.sizes[-2] % 16 != 0 ||
                                  stored.sizes[-1] * facts(stored.dtype).size % 32 != 0),
             "the weight does not fill the blocks of its format");
}

// The weights of a call by rows: one stack, or a matrix for each group.
struct Experts {
  Experts(Plan& plan, const Tensor& x, Value list, int64_t groups)
      : plan(plan), groups(groups), count(list.size()) {
    decline_if(count == 0 || count > kLongestList, "it takes 1 to 128 weights");
    decline_if(x.rank() != 2 || x.numel() == 0, "x is empty, or no matrix");
    const Tensor first = list[0].tensor();
    stacked = first.rank() == 3 && count == 1;
    decline_if((stacked ? first.sizes[0] : count) != groups || first.rank() != 2 + stacked,
               "each group needs one weight");
    depth = x.sizes[1] * (x.is(kI32) ? kNumbersInWord : 1);
    for (int index = 0; index < count; ++index) {
      const Tensor item = list[index].tensor();
      decline_if(
          item.sizes != first.sizes || item.dtype != first.dtype || !item.packing != !first.packing,
          "the weights are not alike");
      decline_if(item.packing && is_lone(), "a single packed weight must be a stack");
      const Weight weight(plan, is_lone() ? item.unsqueezed(0) : item, depth);
      require_full_blocks(weight);
      if (index == 0) transposed = weight.transposed, columns = weight.columns;
      // Weights are all contiguous, or all transposed.
      decline_if(item.packing && weight.transposed != transposed, "the weights lie differently");
      weights.push_back(laid_out(plan, weight.tensor, transposed));
    }
    decline_if(std::max(depth, columns) > kLongestRow, "a size is above 65535");
  }

  // CANN takes a list of one weight for a stack.
  bool is_lone() const { return !stacked && count == 1; }

  // A list with a row for each group, or with `parts` that many rows.
  Tensors rows(Value list, dh_dtype dtype, int64_t parts = 0) const {
    Dims sizes = parts ? Dims{parts, columns} : Dims{columns};
    if (stacked) sizes.insert(0, groups);
    decline_if(list.size() && list.size() != count, "each weight needs its own bias and scales");
    Tensors members;
    for (int index = 0; index < list.size(); ++index) {
      const Tensor item = list[index].tensor();
      decline_if(item.sizes != sizes, "a bias or scale does not suit its weight");
      members.push_back(plan.contiguous(plan.as(dtype, is_lone() ? item.unsqueezed(0) : item)));
    }
    return members;
  }

  Plan& plan;
  Tensors weights;
  int64_t groups, depth, columns = 0;
  int count;
  bool stacked, transposed = false;
};

bool holds(Value list, Dtypes dtypes) {
  for (int index = 0; index < list.size(); ++index) {
    if (!list[index].tensor().is(dtypes)) return false;
  }
  return true;
}

dh_dtype bias_dtype(const Tensor& x) { return x.is(kBf16) ? DH_FLOAT32 : x.dtype; }

void matmul_by_rows(Plan& plan, const Tensor& x, Value weight, Value bias, const Tensor& ends) {
  decline_other_formats(plan, 1);
  decline_if(!x.is(kCoreFloats) || !holds(weight, only(x.dtype)), "it takes floats of one dtype");
  const Experts experts(plan, x, weight, ends.numel());
  grouped_matmul(
      plan, {kByRows, laid_out(plan, x), ends, experts.weights, experts.rows(bias, bias_dtype(x))},
      x.dtype, {x.sizes[0], experts.columns});
}

// With a weight of 4 bits, CANN overwrites an x of int8.
Tensor spared(Plan& plan, const Tensor& x, const Tensor& weight) {
  if (!x.is(kI8) || !weight.is(kI32)) return laid_out(plan, x);
  const Tensor copy = plan.scratch_like(x);
  plan.copy(copy, x);
  return copy;
}

void quantized_by_rows(Plan& plan, const Tensor& x, Value weight, Value bias, Value scale,
                       Value offset, const Tensor& by_token, const Tensor& groups, bool are_sizes,
                       int64_t activation, Value wanted) {
  constexpr int64_t kGroup = 256, kDeepestMixed = 18432;
  decline_other_formats(plan, 1);
  const auto dtype = dh_dtype(wanted.integer());
  const Experts experts(plan, x, weight, groups.numel());
  const Tensor& first = experts.weights[0];
  const int64_t k = experts.depth;
  const bool bytes = x.is(kI8) && first.is(kI8), mixed = x.is(kI8) && first.is(kI32);
  const bool to_halves = only(dtype) & kHalves;
  const Tensor first_scale = scale.size() ? scale[0].tensor() : Tensor{};
  const int64_t parts = first_scale.rank() == 2 + experts.stacked ? first_scale.sizes[-2] : 0;
  decline_if(!first.is(kI8 | kI32) || (parts && (first.is(kI8) || k % (2 * parts) != 0)),
             "only a weight of 4 bits has scales by group, for an even number of rows each");
  decline_if((activation && !(bytes && to_halves)) ||
                 (by_token && (x.is(kCoreFloats) || !to_halves || !by_token.is(kF32) ||
                               by_token.numel() != x.sizes[0])),
             "CANN has no activation or scales by token for these dtypes");
  Grouped call{.type = kByRows,
               .x = spared(plan, x, first),
               .groups = groups,
               .weights = experts.weights,
               .by_token = plan.contiguous(by_token),
               .groups_are_sizes = are_sizes,
               .activation = activation};
  if (x.is(kCoreFloats)) {
    decline_if(!x.is(kHalves) || dtype != x.dtype || first.packing || !scale.size() ||
                   !offset.size() || !holds(scale, only(dtype)) || !holds(offset, only(dtype)),
               "floats take a plain weight, with scales and offsets of their own dtype");
    decline_if(parts > 1 && experts.transposed,
               "CANN has its own order for a transposed weight's scales");
    call.biases = experts.rows(bias, bias_dtype(x));
    call.scales = experts.rows(scale, dtype, parts);
    call.offsets = experts.rows(offset, dtype, parts);
  } else if (bytes) {
    const dh_dtype scales = dtype == DH_INT8 ? DH_INT64 : dtype == DH_FLOAT16 ? DH_FLOAT32 : dtype;
    decline_if(!(only(dtype) & (kHalves | kI8 | kI32)) || (dtype == DH_INT8 && first.packing) ||
                   !holds(scale, only(scales) | (dtype == DH_FLOAT16 ? kBf16 : 0)) ||
                   !holds(bias, kI32),
               "an A2 has no product of int8 with such scales, bias and result");
    call.biases = experts.rows(bias, DH_INT32);
    call.scales = experts.rows(scale, scales);
  } else {
    decline_if(!first.is(kI32) || !to_halves || !holds(scale, kI64) || experts.count != 1 ||
                   experts.transposed ||
                   (mixed ? !are_sizes || !by_token || k > kDeepestMixed ||
                                (parts != 1 && parts * kGroup != k)
                          : !x.is(kI32) || bias.size()),
               "an A2 has no such product of int4");
    call.biases = experts.rows(bias, DH_FLOAT32);
    call.scales = experts.rows(scale, DH_INT64, parts);
    call.numbers_in_group = mixed ? kGroup : 0;
  }
  if (!mixed) call.by_token = call.by_token.reshaped({x.sizes[0]});
  grouped_matmul(plan, call, dtype, {x.sizes[0], experts.columns});
}

void grouped_swiglu_quant(Plan& plan, const Tensor& x, const Tensor& stack, const Tensor& scale,
                          const Tensor& correction, const Tensor& by_token, const Tensor& smoothing,
                          const Tensor& groups, bool are_sizes) {
  constexpr int64_t kMostColumns = 10240, kDeepestOfFourBits = 19999;
  decline_other_formats(plan, 1);
  decline_if(x.numel() == 0, "x is empty");
  const int64_t m = x.sizes[0], k = x.sizes[1] * (x.is(kI32) ? kNumbersInWord : 1);
  const Weight weight(plan, stack, k);
  require_full_blocks(weight);
  const bool four_bits = stack.is(kI32);
  decline_if(weight.transposed || (!four_bits && !stack.packing),
             "CANN takes no transposed weight, and int8 only in FRACTAL_NZ");
  decline_if(weight.columns > kMostColumns || k > (four_bits ? kDeepestOfFourBits : kLongestRow),
             "the weight is too large");
  decline_if(!scale.is(four_bits ? kI64 : kCoreFloats) || (!four_bits && scale.rank() != 2) ||
                 (smoothing && !x.is(kI32)),
             "an A2 has no such scales");
  const Tensor out = plan.make_output(DH_INT8, {m, weight.columns / 2}),
               scales = plan.make_output(DH_FLOAT32, {m});
  plan.fill(out, 0);
  plan.fill(scales, 0);
  plan.call(
      stack.packing ? GatedProductNz : GatedProduct,
      {spared(plan, x, stack), weight.tensor, scale, plan.as(DH_FLOAT32, correction), Arg{},
       plan.as(DH_FLOAT32, by_token), plan.contiguous(plan.as(DH_FLOAT32, smoothing)), groups,
       int{scale.rank() == 3}, facts(DH_FLOAT32).acl, 0, int{are_sizes}, Dims{}, out, scales});
}

// Here CANN wants x transposed in memory, as it is in a weight's gradient.
void matmul_by_depth(Plan& plan, const Tensor& x, const Tensor& weight, const Tensor& ends) {
  decline_if(x.rank() != 2 || weight.rank() != 2 || x.sizes[1] != weight.sizes[0] ||
                 !x.is(kCoreFloats) || x.dtype != weight.dtype,
             "the matrices cannot be multiplied");
  decline_if(x.numel() == 0 || weight.numel() == 0, "a matrix is empty");
  grouped_matmul(plan, {kByDepth, laid_out(plan, x, true), ends, {laid_out(plan, weight)}}, x.dtype,
                 {ends.numel(), x.sizes[0], weight.sizes[-1]});
}

// CANN's list holds x once for each weight. It groups no packed weights of several widths.
void products(Plan& plan, const Tensor& x, Value weight, Value bias, bool stacked) {
  decline_other_formats(plan, 1);
  const int count = weight.size();
  decline_if(count < 2 || count > kLongestList || (bias.size() && bias.size() != count),
             "it takes 2 to 128 weights, and a bias for each or for none");
  decline_if(!x.is(kCoreFloats) || !holds(weight, only(x.dtype)), "it takes floats of one dtype");
  decline_if(x.rank() != 2 || x.numel() == 0, "x is empty, or no matrix");
  const Tensor first = weight[0].tensor();
  const bool transposed = first.rank() == 2 && lies_transposed(first);
  const int64_t rows = x.sizes[0], depth = x.sizes[1];
  Tensors weights, biases, outputs;
  for (int index = 0; index < count; ++index) {
    const Tensor item = weight[index].tensor();
    decline_if(item.rank() != 2 || item.sizes[0] != depth || std::min(depth, item.sizes[1]) < 2 ||
                   (stacked && item.sizes != first.sizes) || !item.packing != !first.packing,
               "a weight does not suit x, or the other weights");
    decline_if(std::max(depth, item.sizes[1]) > kLongestRow, "a size is above 65535");
    weights.push_back(item.packing ? item : laid_out(plan, item, transposed));
    if (!bias.size()) continue;
    const Tensor row = bias[index].tensor();
    decline_if(row.sizes != Dims{item.sizes[1]} || !row.is(only(x.dtype) | only(bias_dtype(x))),
               "a bias does not suit its weight");
    biases.push_back(item.packing ? row : plan.contiguous(plan.as(bias_dtype(x), row)));
  }
  const Tensor stack =
      stacked ? plan.make_output(x.dtype, {count, rows, first.sizes[1]}) : Tensor{};
  for (int index = 0; index < count; ++index) {
    outputs.push_back(stacked ? stack.selected(0, index)
                              : plan.make_output(x.dtype, {rows, weights[index].sizes[1]}));
    if (!first.packing) continue;
    packed_product(plan, x, weights[index], bias.size() ? biases[index] : Tensor{}, outputs[index]);
  }
  if (first.packing) return;
  if (stacked) outputs = {stack.reshaped({count * rows, first.sizes[1]})};
  const Tensors inputs(count, laid_out(plan, x));
  const Arg none;
  const Dims untuned;
  std::vector<Arg> arguments{inputs, weights, biases.empty() ? none : Arg(biases)};
  arguments.resize(12);  // no scales, offsets or list of groups
  arguments.insert(arguments.end(),
                   {stacked ? kOneOutput : kSeparateOutputs, int{stacked ? kByRows : kUngrouped}, 0,
                    0, untuned, outputs, none, none});
  plan.call(*GroupedMatmul.op, arguments);
}

const Kernels kernels{
    {"npu::_products", "x weight bias stacked", kOwnOutputs | DH_TAKES_FORMATS, products},
    {"npu::_matmul_by_rows", "x weight bias ends", kOwnOutputs | DH_TAKES_FORMATS, matmul_by_rows},
    {"npu::_quantized_by_rows",
     "x weight bias scale offset by_token groups are_sizes activation dtype",
     kOwnOutputs | DH_TAKES_FORMATS, quantized_by_rows},
    {"npu::_grouped_swiglu_quant", "x weight scale correction by_token smoothing groups are_sizes",
     kOwnOutputs | DH_TAKES_FORMATS, grouped_swiglu_quant},
    {"npu::_matmul_by_depth", "x weight ends", kOwnOutputs, matmul_by_depth},
};

}  // namespace
}  // namespace npu
