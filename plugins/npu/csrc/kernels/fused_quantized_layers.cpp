// The operators inside torch_npu's norms and gates with quantized results. Their functions in
// devicehub_npu/fused/quantized_layers.py have checked the shapes.
#include "quantized.h"

namespace npu {
namespace {

const auto AddRmsNormQuant =
    aclnn<In, In, In, Aux, Aux, Aux, Aux, In, Int, Double, Flag, AuxOut, AuxOut, Out, Out>(
        "AddRmsNormQuantV2", kHalves);
const auto AddRmsNormDynamicQuant =
    aclnn<In, In, In, In, In, In, Double, Flags, AuxOut, AuxOut, Out, AuxOut, AuxOut>(
        "AddRmsNormDynamicQuantV2", kHalves);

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

const Kernels kernels{
    {"npu::_add_rms_norm_quant", "x1 x2 gamma beta scale zero scale2 zero2 epsilon divides",
     kOwnOutputs, add_rms_norm_quant},
    {"npu::_add_rms_norm_dynamic_quant", "x1 x2 gamma beta factors factors2 epsilon both dtype",
     kOwnOutputs, add_rms_norm_dynamic_quant},
};

}  // namespace
}  // namespace npu
