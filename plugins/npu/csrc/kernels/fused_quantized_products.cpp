// torch_npu's products of small integers. A call that a kernel declines goes to its definition in
// devicehub_npu/fused/quantized/products.py, which names what is wrong with it.
#include <algorithm>

#include "kernels/quantized.h"

namespace npu {
namespace {

auto integer_product(const char* name) {
  return aclnn<In, Aux, Aux, Aux, Aux, Aux, Aux, Aux, Aux, Flag, Flag, Int, AuxOut>(name,
                                                                                    kI8 | kI32, 6);
}
const auto QuantMatmul = integer_product("QuantMatmulV5");
const auto QuantMatmulNz = integer_product("QuantMatmulWeightNz");
const auto TransQuantParam = aclnn<In, Aux, Int, AuxOut>("TransQuantParamV3", kF32, 2).generated();
const auto WeightQuantMatmul =
    aclnn<In, Aux, Aux, Aux, Aux, Aux, Aux, Int32, Out>("WeightQuantBatchMatmulV2", kHalves, 2);

// The shape of the words that hold these scales and offsets.
Dims word_sizes(const Tensor& scale, const Tensor& offset) {
  const auto is_row = [](const Tensor& tensor) {
    return tensor.is(kF32) && tensor.numel() > 0 &&
           (tensor.rank() == 1 || (tensor.rank() == 2 && tensor.sizes[0] == 1));
  };
  const Tensor& other = offset ? offset : scale;
  const bool spreads = scale.sizes == Dims{1} && other.rank() == 1;
  decline_if(!is_row(scale) || !is_row(other) ||
                 (other.sizes != scale.sizes && other.numel() != 1 && !spreads),
             "it takes rows of float32");
  return spreads ? other.sizes : scale.sizes;
}

void write_words(Plan& plan, const Tensor& out, const Tensor& scale, const Tensor& offset,
                 int64_t mode) {
  plan.call(TransQuantParam, {plan.contiguous(scale), plan.contiguous(offset), mode, out});
}

Tensor as_words(Plan& plan, const Tensor& scale, const Tensor& offset) {
  const Tensor words = plan.scratch(DH_INT64, word_sizes(scale, offset));
  write_words(plan, words, scale, offset, 0);
  return words;
}

void trans_quant_param(Plan& plan, const Tensor& scale, const Tensor& offset, int64_t mode) {
  decline_if(mode != 0 && mode != 1, "there is no such rounding");
  write_words(plan, plan.make_output(DH_INT64, word_sizes(scale, offset)), scale, offset, mode);
}

Dims product_sizes(const Tensor& x, const Weight& weight) {
  const Dims& other = weight.tensor.sizes;
  Dims sizes = x.rank() >= other.size() ? x.sizes : other;
  for (int axis = -3; axis >= -std::min(x.rank(), other.size()); --axis) {
    const auto [least, most] = std::minmax({x.sizes[axis], other[axis]});
    decline_if(least != 1 && least != most, "the batches do not broadcast");
    sizes[axis] = most;
  }
  sizes[-2] = x.sizes[-2];
  sizes[-1] = weight.columns;
  return sizes;
}

// int8 against a weight of 4 bits, whose scales may serve 256 rows each.
void mixed_product(Plan& plan, const Tensor& x, const Weight& weight, const Tensor& scale,
                   const Tensor& offset, const Tensor& by_token, const Dims& groups,
                   const Tensor& out) {
  constexpr int64_t kGroup = 256, kDeepest = 29576;
  const int64_t m = x.sizes[0], k = x.sizes[1], n = weight.columns;
  decline_if(x.rank() != 2 || weight.transposed || weight.tensor.packing || k % kGroup != 0 ||
                 k > kDeepest || groups != Dims{0, 0, kGroup} || !out.is(kHalves) ||
                 !scale.is(kI64) || scale.sizes != Dims{k / kGroup, n} || !offset ||
                 !offset.is(kF32) || offset.sizes != Dims{n} || !by_token ||
                 by_token.sizes != Dims{m, 1},
             "CANN multiplies int8 and int4 in groups of 256, with an offset and scales by token");
  const Arg none;
  plan.call(QuantMatmul, {laid_out(plan, x), weight.tensor, by_token, laid_out(plan, scale), none,
                          none, none, plan.contiguous(offset), none, false, false, kGroup, out});
}

void quant_matmul(Plan& plan, const Tensor& x, const Tensor& given, const Tensor& given_scale,
                  const Tensor& offset, const Tensor& by_token, const Tensor& bias, Value wanted) {
  enum { kFirstDtype = 7, kGroups = 11, kOutScale };
  decline_other_formats(plan, 1);
  for (int index = kFirstDtype; index <= kOutScale; ++index) {
    decline_if(index != kGroups && !plan.argument(index).is_none(), "an A2 lacks this option");
  }
  const int64_t number = wanted.integer(DH_INT8);
  decline_if(
      number < 0 || number > DH_BFLOAT16 || !(only(dh_dtype(number)) & (kHalves | kI8 | kI32)),
      "an A2 has no such result");
  decline_if(x.rank() < 2 || x.numel() == 0 || !x.is(kI8 | kI32) || !given.is(kI8 | kI32) ||
                 given.rank() > QuantMatmul->max_rank || (given.is(kI32) && given.rank() != 2) ||
                 (by_token && !by_token.is(kF32)),
             "it takes matrices of int8 or int4");
  const int64_t m = x.sizes[-2], k = x.sizes[-1] * (x.is(kI32) ? kNumbersInWord : 1);
  const Weight weight(plan, given, k);
  const int64_t n = weight.columns;
  const Tensor out = plan.make_output(dh_dtype(number), product_sizes(x, weight));
  const Dims groups = plan.argument(kGroups).dims();
  const bool any_length = cann_release() >= Release{9, 1} && by_token && given.is(kI8);
  decline_if(std::max(k, weight.transposed ? 0 : n) > kLongestRow && !any_length,
             "a row has more than 65535 numbers");
  if (x.is(kI8) && given.is(kI32) && !bias)
    return mixed_product(plan, x, weight, given_scale, offset, by_token, groups, out);

  const auto by_column = [&](const Tensor& row) {
    return !row || row.sizes == Dims{1} || row.sizes == Dims{n};
  };
  const bool batched_bias = x.is(kI8) && out.rank() == 3 && bias.sizes == Dims{out.sizes[0], 1, n};
  decline_if(x.dtype != given.dtype || !groups.empty() || !by_column(given_scale) ||
                 !by_column(offset) || (by_token && by_token.sizes != Dims{m}) ||
                 (bias && bias.sizes != Dims{n} && !batched_bias),
             "it takes a scale for each column and each token");
  // Without scales by token, the matrix unit itself scales float16 and int8 results.
  const bool in_words = !by_token && out.is(kF16 | kI8);
  const Dtypes scales = in_words ? kF32 | kI64 : kF32 | kBf16;
  const Dtypes biases = in_words || out.is(kI32) ? kI32 : kI32 | kF32 | only(out.dtype);
  decline_if(!given_scale.is(scales) || (bias && !bias.is(biases)) ||
                 (by_token && !out.is(kHalves)) || (x.is(kI32) && !by_token && !out.is(kF16)) ||
                 (offset && !(out.is(kI8) && given_scale.is(kF32))),
             "an A2 has no product of these dtypes");
  const Tensor scale = given_scale.is(kI64) ? given_scale
                       : in_words           ? as_words(plan, given_scale, offset)
                       : out.is(kF16)       ? plan.as(DH_FLOAT32, given_scale)
                                            : given_scale;
  const Arg none;
  plan.call(given.packing ? QuantMatmulNz : QuantMatmul,
            {laid_out(plan, x), weight.tensor, by_token, scale, none, none, offset, none, bias,
             false, false, 0, out});
}

void weight_quant_matmul(Plan& plan, const Tensor& x, const Tensor& given, const Tensor& scale,
                         const Tensor& offset, const Tensor& out_scale, const Tensor& out_offset,
                         const Tensor& bias, int64_t group, int64_t precision, Value dtype) {
  decline_other_formats(plan, 1);
  decline_if(x.rank() != 2 || given.rank() != 2 || x.numel() == 0 || !x.is(kHalves) ||
                 !given.is(kI8 | kI32) || !dtype.is_none() || (precision != 0 && precision != 1),
             "it takes a half-precision matrix, and one of int8 or int4");
  const int64_t k = x.sizes[1];
  const Weight weight(plan, given, k);
  const int64_t n = weight.columns;
  const auto is_row = [&](const Tensor& row) {
    return row.sizes == Dims{n} || row.sizes == Dims{1, n};
  };
  const auto by_column = [&](const Tensor& row) {
    return is_row(row) || row.sizes == Dims{1} || row.sizes == Dims{1, 1};
  };
  decline_if(std::max(k, n) > kLongestRow, "a size is above 65535");
  decline_if(group < 0 || group % 32 != 0 || group >= k, "it has no such group size");
  decline_if(scale.dtype != x.dtype ||
                 !(group ? scale.sizes == Dims{(k + group - 1) / group, n} : by_column(scale)) ||
                 (offset && (offset.dtype != x.dtype || offset.sizes != scale.sizes)) ||
                 (bias && !(is_row(bias) && bias.is(x.is(kBf16) ? kCoreFloats : kF16))),
             "the scale, offset or bias does not suit the weight");
  decline_if(out_scale
                 ? !by_column(out_scale) || !out_scale.is(kF32 | kI64) ||
                       (out_offset && (out_scale.is(kI64) || out_offset.sizes != out_scale.sizes))
                 : bool(out_offset),
             "the result's scale or offset does not suit the weight");
  const bool each_column = !group && scale.numel() != 1;
  const bool aligned = (group == 64 || group == 128) && k % group == 0 && n % 64 == 0;
  decline_if(
      given.packing && (out_scale || !(given.is(kI8) || weight.transposed ? each_column : aligned)),
      "CANN does not read FRACTAL_NZ with these scales");
  // CANN takes the factors to lie as the weight does, whatever their strides.
  const auto like_weight = [&](const Tensor& factors) {
    return factors.rank() == 2 ? laid_out(plan, factors, weight.transposed)
                               : plan.contiguous(factors);
  };
  const Tensor words =
      out_scale.is(kF32) && out_scale ? as_words(plan, out_scale, out_offset) : out_scale;
  plan.call(WeightQuantMatmul,
            {laid_out(plan, x), weight.tensor, like_weight(scale), like_weight(offset),
             plan.contiguous(words), plan.contiguous(out_offset),
             plan.contiguous(plan.as(x.is(kBf16) ? DH_FLOAT32 : x.dtype, bias)), group,
             plan.make_output(out_scale ? DH_INT8 : x.dtype, {x.sizes[0], n})});
}

const Kernels kernels{
    {"npu::npu_trans_quant_param", "scale offset round_mode", kOwnOutputs, trans_quant_param},
    {"npu::npu_quant_matmul",
     "x1 x2 scale offset pertoken_scale bias output_dtype x1_dtype x2_dtype pertoken_scale_dtype "
     "scale_dtype group_sizes y_scale",
     kOwnOutputs | DH_TAKES_FORMATS, quant_matmul},
    {"npu::npu_weight_quant_batchmatmul",
     "x weight antiquant_scale antiquant_offset quant_scale quant_offset bias antiquant_group_size "
     "inner_precise weight_dtype",
     kOwnOutputs | DH_TAKES_FORMATS, weight_quant_matmul},
};

}  // namespace

Tensor laid_out(Plan& plan, const Tensor& matrices, bool transposed) {
  const Tensor stored = transposed ? matrices.transposed() : matrices;
  // CANN would take the offset of words for one of the numbers in them.
  const bool stays = stored.is_contiguous() && !(stored.is(kI32) && stored.offset);
  const Tensor dense = stays ? stored : plan.scratch_like(stored);
  plan.copy(dense, stored);
  const Tensor exact = dense.reshaped(dense.sizes);
  return transposed ? exact.transposed() : exact;
}

Weight::Weight(Plan& plan, const Tensor& given, int64_t depth) {
  constexpr int64_t kBlockRowBytes = 32;
  decline_if(given.rank() < 2 || given.numel() == 0, "the weight is empty, or no matrix");
  // Words hold neighbours in memory, so the depth tells how they lie.
  const bool words = given.is(kI32);
  transposed = words ? given.sizes[-2] != depth : lies_transposed(given);
  decline_if(given.sizes[-2] * (words && transposed ? kNumbersInWord : 1) != depth,
             "the matrices cannot be multiplied");
  decline_if(words && transposed && given.numel() == 1, "CANN cannot tell how one word lies");
  columns = given.sizes[-1] * (words && !transposed ? kNumbersInWord : 1);
  if (const dh_packing* packing = given.packing) {
    const Tensor stored = transposed ? given.transposed() : given;
    const int item = facts(packing->dtype).size;
    Dims whole = stored.sizes;
    whole[-1] = whole[-1] * facts(given.dtype).size / item;
    decline_if(acl::Format(packing->format) != acl::Format::kFractalNz || !stored.is_contiguous() ||
                   whole != Dims(std::span(packing->sizes, packing->rank)) ||
                   packing->storage_sizes[packing->storage_rank - 1] * item != kBlockRowBytes ||
                   given.sizes[-1] < 2 || given.sizes[-2] < 2,
               "CANN reads only whole matrices in FRACTAL_NZ");
  }
  tensor = laid_out(plan, given, transposed);
}

void decline_other_formats(const Plan& plan, int weight_argument) {
  for (int index = 0; index < plan.argument_count(); ++index) {
    const Value argument = plan.argument(index);
    for (int item = 0; index != weight_argument && item < std::max(argument.size(), 1); ++item) {
      const Value value = argument.size() ? argument[item] : argument;
      decline_if(value.is_tensor() && value.raw().tensor->packing, "only the weight can be packed");
    }
  }
}

}  // namespace npu
