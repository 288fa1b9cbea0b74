// torch_npu's norms and gates with quantized results. devicehub_npu/fused/quantized/layers.py and
// gates.py have checked the shapes for the operators whose names start with an
// underscore.
#include "kernels/quantized.h"

namespace npu {
namespace {

const auto AddRmsNormQuant =
    aclnn<In, In, In, Aux, Aux, Aux, Aux, In, Int, Double, Flag, AuxOut, AuxOut, Out, Out>(
        "AddRmsNormQuantV2", kHalves);
const auto AddRmsNormDynamicQuant =
    aclnn<In, In, In, In, In, In, Double, Flags, AuxOut, AuxOut, Out, AuxOut, AuxOut>(
        "AddRmsNormDynamicQuantV2", kHalves);
const auto RmsNormQuant = aclnn<In, In, In, In, Aux, Double, AuxOut>("RmsNormQuant", kHalves);
const auto SwiGluQuant =
    aclnn<In, Aux, Aux, Aux, Flag, Text, Int, Int, AuxOut, AuxOut>("SwiGluQuantV2", kCoreFloats)
        .generated();
template <Parameter... Options>
auto dequant_swiglu(const char* name) {
  return aclnn<In, Aux, Aux, Aux, Aux, Aux, Aux, Flag, Text, Options..., AuxOut, AuxOut>(
             name, kHalves | kI32)
      .generated();
}
const auto DequantSwigluQuant = dequant_swiglu<>("DequantSwigluQuant");
const auto DequantSwigluQuantV2 =
    dequant_swiglu<Int, Text, Int, Int, Double, Double, Double>("DequantSwigluQuantV2");

void require_alike(const Tensor& x, std::initializer_list<Tensor> others) {
  decline_if(x.numel() == 0, "the input is empty");
  for (const Tensor& other : others)
    decline_if(other && other.dtype != x.dtype, "the dtypes differ");
}

void add_rms_norm_quant(Plan& plan, const Tensor& x1, const Tensor& x2, const Tensor& gamma,
                        const Tensor& beta, const Tensor& scale, const Tensor& zero,
                        const Tensor& scale2, const Tensor& zero2, double epsilon, bool divides) {
  require_alike(x1, {x2, gamma, beta});
  bool narrow = true;
  for (const Tensor& each : {x1, scale, zero, scale2, zero2}) narrow &= !each || each.is(kBf16);
  for (const Tensor& each : {zero, zero2}) {
    decline_if(each && !narrow && !each.is(kI8 | kI32), "the zero points are not integers");
  }
  const bool one_scale = gamma.rank() == 1 && scale.sizes == Dims{1} && zero &&
                         zero.sizes == Dims{1} && beta && divides && !scale2;
  const auto fitted = [&](dh_dtype dtype, const Tensor& each) {
    const Tensor cast = narrow ? each : plan.as(dtype, each);
    return !each || one_scale ? cast : cast.expanded(gamma.sizes);
  };
  const Tensor sum = plan.make_output(x1.dtype, x1.sizes), y1 = plan.make_output(DH_INT8, x1.sizes);
  const Tensor y2 = scale2 ? plan.make_output(DH_INT8, x1.sizes) : plan.scratch_like(y1);
  plan.call(AddRmsNormQuant, {x1, x2, gamma, fitted(DH_FLOAT32, scale), fitted(DH_FLOAT32, scale2),
                              fitted(DH_INT32, zero), fitted(DH_INT32, zero2), beta, -1, epsilon,
                              divides, y1, y2, sum, Arg{}});
}

void add_rms_norm_dynamic_quant(Plan& plan, const Tensor& x1, const Tensor& x2, const Tensor& gamma,
                                const Tensor& beta, const Tensor& factors, const Tensor& factors2,
                                double epsilon, bool both, Value wanted) {
  require_alike(x1, {x2, gamma, beta, factors, factors2});
  decline_if(!(epsilon > 0), "epsilon is not positive");
  const dh_dtype dtype = holder_of(wanted);
  Dims rows = x1.sizes;
  rows.erase(x1.rank() - 1);
  const Tensor sum = plan.make_output(x1.dtype, x1.sizes);
  const Tensor y1 = make_numbers(plan, dtype, x1.sizes),
               scale1 = plan.make_output(DH_FLOAT32, rows);
  const Tensor y2 = both ? make_numbers(plan, dtype, x1.sizes) : plan.scratch(dtype, {});
  const Tensor scale2 = both ? plan.make_output(DH_FLOAT32, rows) : plan.scratch(DH_FLOAT32, {});
  plan.call(AddRmsNormDynamicQuant, {x1, x2, gamma, factors, factors2, beta, epsilon, Dims{1, both},
                                     y1, y2, sum, scale1, scale2});
}

void rms_norm_quant(Plan& plan, const Tensor& x, const Tensor& gamma, const Tensor& beta,
                    const Tensor& scale, const Tensor& offset, double epsilon, Value wanted) {
  require_alike(x, {gamma, beta, scale});
  const auto is_row = [&](const Tensor& row) {
    return x.rank() && (row.sizes == Dims{x.sizes[-1]} || row.sizes == Dims{1, x.sizes[-1]});
  };
  decline_if(!is_row(gamma) || !is_row(beta) || scale.sizes != Dims{1} || offset.sizes != Dims{1} ||
                 !offset.is(kI8),
             "it takes two rows, one scale and one int8 offset");
  plan.call(RmsNormQuant, {x, gamma, beta, scale, offset, epsilon,
                           make_numbers(plan, holder_of(wanted), x.sizes)});
}

// The numbers and scales of a gate. CANN writes neither for rows after the last group, and no
// scales in its static mode.
std::pair<Tensor, Tensor> make_gated(Plan& plan, const Tensor& x, bool grouped, bool dynamic,
                                     int64_t numbers_in_byte = 1) {
  decline_if(x.numel() == 0, "the input is empty");
  Dims sizes = x.sizes, rows = x.sizes;
  sizes[-1] /= 2 * numbers_in_byte;
  rows.erase(x.rank() - 1);
  const Tensor out = plan.make_output(DH_INT8, sizes), scales = plan.make_output(DH_FLOAT32, rows);
  if (grouped) plan.fill(out, 0);
  if (grouped || !dynamic) plan.fill(scales, 0);
  return {out, scales};
}

Tensor dense_floats(Plan& plan, const Tensor& tensor) {
  return plan.contiguous(plan.as(DH_FLOAT32, tensor));
}

void swiglu_quant(Plan& plan, const Tensor& x, const Tensor& factors, const Tensor& offsets,
                  const Tensor& groups, bool are_sizes, bool left, bool dynamic, bool four_bits) {
  constexpr int kCannInt4 = 29;
  decline_if(x.sizes[-1] > 8192 || groups.numel() > 1024,
             "it takes rows of up to 8192, in up to 1024 groups");
  const auto [out, scales] = make_gated(plan, x, bool(groups), dynamic, four_bits ? 2 : 1);
  plan.call(SwiGluQuant,
            {plan.contiguous(x), dense_floats(plan, factors), dense_floats(plan, offsets),
             plan.contiguous(plan.as(DH_INT32, groups)), left, dynamic ? "dynamic" : "static",
             int{are_sizes}, four_bits ? kCannInt4 : int(facts(DH_INT8).acl), out, scales});
}

void dequant_swiglu_quant(Plan& plan, const Tensor& given, const Tensor& weight_scale,
                          const Tensor& by_token, const Tensor& bias, const Tensor& scale,
                          const Tensor& offset, const Tensor& sizes, bool left, bool dynamic,
                          int64_t variant, double limit, double alpha, double shift) {
  constexpr int64_t kLongestGroupedRow = 7232;
  const int64_t length = given.sizes[-1];
  decline_if(variant == 2, "an A2 lacks this variant");
  decline_if(!given.is(kHalves | kI32) || (given.is(kI32) && !weight_scale) ||
                 (bias && !bias.is(kCoreFloats | kI32)) || (!dynamic && !offset),
             "an A2 takes halves, or int32 with scales, and in its static mode an offset");
  decline_if(
      (sizes || variant) && (given.is(kF16) || length % 64 != 0 || length > kLongestGroupedRow),
      "groups take int32 or bfloat16, in rows that are a multiple of 64 up to 7232");
  const auto [out, scales] = make_gated(plan, given, bool(sizes), dynamic);
  // CANN has its variant only for groups.
  const Tensor groups = sizes || !variant ? plan.contiguous(plan.as(DH_INT64, sizes))
                                          : plan.full(DH_INT64, {1}, given.numel() / length);
  const Tensor tensors[] = {plan.contiguous(given),
                            dense_floats(plan, weight_scale),
                            dense_floats(plan, by_token),
                            plan.contiguous(bias),
                            dense_floats(plan, scale),
                            dense_floats(plan, offset),
                            groups};
  std::vector<Arg> arguments(std::begin(tensors), std::end(tensors));
  arguments.insert(arguments.end(), {left, dynamic ? "dynamic" : "static"});
  const bool second = variant || DequantSwigluQuantV2->is_installed();
  if (second)
    arguments.insert(arguments.end(),
                     {facts(DH_INT8).acl, "rint", -1, variant, limit, alpha, shift});
  arguments.insert(arguments.end(), {out, scales});
  plan.call(second ? *DequantSwigluQuantV2.op : *DequantSwigluQuant.op, arguments);
}

const Kernels kernels{
    {"npu::npu_rms_norm_quant", "x gamma beta scale offset epsilon dst_dtype", kOwnOutputs,
     rms_norm_quant},
    {"npu::_swiglu_quant", "x factors offsets groups are_sizes left dynamic four_bits", kOwnOutputs,
     swiglu_quant},
    {"npu::_dequant_swiglu_quant",
     "x weight_scale by_token bias scale offset sizes left dynamic variant limit alpha shift",
     kOwnOutputs, dequant_swiglu_quant},
    {"npu::_add_rms_norm_quant", "x1 x2 gamma beta scale zero scale2 zero2 epsilon divides",
     kOwnOutputs, add_rms_norm_quant},
    {"npu::_add_rms_norm_dynamic_quant", "x1 x2 gamma beta factors factors2 epsilon both dtype",
     kOwnOutputs, add_rms_norm_dynamic_quant},
};

}  // namespace
}  // namespace npu
