// The operators inside torch_npu's functions for quantized numbers, which have checked the shapes.
#include "kernel.h"

namespace npu {
namespace {

const auto AntiQuant = aclnn<In, Aux, Aux, Int, Flag, AuxOut>("AscendAntiQuant", kI8 | kI32);

void anti_quant(Plan& plan, const Tensor& x, const Tensor& scale, const Tensor& offset,
                Value wanted) {
  const auto dtype = dh_dtype(wanted.integer());
  constexpr int64_t kNumbersInWord = 8;
  decline_if(x.numel() == 0, "the input is empty");
  decline_if(!(only(dtype) & (kF16 | kBf16)) || !scale.is(kF32 | kBf16) ||
                 (offset && offset.dtype != scale.dtype),
             "CANN does not dequantize in these dtypes");
  Dims sizes = x.sizes;
  if (x.is(kI32)) sizes[-1] *= kNumbersInWord;
  plan.call(AntiQuant, {x, scale, offset, facts(dtype).acl, false, plan.make_output(dtype, sizes)});
}

const Kernels kernels{
    {"npu::_anti_quant", "x scale offset dtype", kOwnOutputs, anti_quant},
};

}  // namespace
}  // namespace npu
