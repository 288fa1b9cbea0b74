// Activation functions and their gradients.
#include <cfloat>
#include <cmath>

#include "kernel.h"

namespace npu {
namespace {

const auto GeluV2 = aclnn<In, Int, Out>("GeluV2", kCoreFloats);
const auto LogSigmoid = aclnn<In, Out>("LogSigmoid", kCoreFloats);
const auto Prelu = aclnn<In, In, Out>("Prelu", kCoreFloats);

// aclnnGelu is always the tanh approximation.
void gelu(Plan& plan, Value self, std::string_view approximate) {
  plan.call(GeluV2, {self, approximate == "tanh" ? 1 : 0, plan.out()});
}

// CANN makes the threshold a float32, and takes one within an epsilon of 0 for 0.
void threshold_backward(Plan& plan, Value, const Tensor& self, double threshold) {
  float rounded = threshold;
  decline_if(threshold != 0 && std::abs(rounded) <= FLT_EPSILON, "CANN takes this threshold for 0");
  decline_if(self.is(kIntegers) && rounded != threshold, "CANN rounds this threshold to float32");
  in_schema_order(plan);
}

void elu(Plan& plan, Value, double alpha, Value, double input_scale) {
  decline_if(!std::isfinite(float(alpha)) || !std::isfinite(float(input_scale)),
             "CANN has another formula for factors that are not finite");
  in_schema_order(plan);
}

// The forward result is the same either way, but for the sign of a zero.
void hardshrink_backward(Plan& plan, Value, Value, double lambd) {
  decline_if(lambd < 0, "CANN takes a negative lambda for 0");
  in_schema_order(plan);
}

// torch's buffer is exp(-|x|). CANN neither writes nor reads one, but other routes do.
void log_sigmoid(Plan& plan, const Tensor& self) {
  plan.call(LogSigmoid, {self, plan.out()});
  Tensor buffer = plan.out(1);
  if (buffer.numel() == 0) return;
  plan.call(Abs, {self, buffer});
  plan.call(Muls, {buffer, -1, buffer});
  plan.call(Exp, {buffer, buffer});
}

// torch has reshaped the weight to broadcast; CANN wants one number a channel.
void prelu(Plan& plan, const Tensor& self, const Tensor& weight) {
  decline_if(weight.numel() != 1 &&
                 (self.rank() < 2 || weight.rank() != self.rank() ||
                  weight.sizes[1] != weight.numel() || weight.sizes[1] != self.sizes[1]),
             "the weight varies along more than the channels");
  plan.call(Prelu, {self, plan.contiguous(weight).reshaped({weight.numel()}), plan.out()});
}

void softmax(Plan& plan, const Tensor& self, Value dim) {
  Tensor out = plan.out();
  plan.call_listed(plan.kernel.aclnn, {plan.as(out.dtype, self), dim, out});
}

void softmax_backward(Plan& plan, const Tensor& grad_output, const Tensor& output, Value dim) {
  Tensor result = plan.staged(output.dtype, plan.out());
  plan.call_listed(plan.kernel.aclnn, {plan.as(output.dtype, grad_output), output, dim, result});
  plan.copy(plan.out(), result);
}

Kernel plain(const char* op, const char* name, Dtypes dtypes = kCoreFloats) {
  return {op, "self", kPointwise, aclnn<In, Out>(name, dtypes)};
}

Kernel with_number(const char* op, const char* arguments, const char* name) {
  return {op, arguments, kPointwise, aclnn<In, Scalar, Out>(name, kCoreFloats)};
}

Kernel gradient(const char* op, const char* arguments, const char* name,
                Dtypes dtypes = kCoreFloats) {
  return {op, arguments, kStrided, aclnn<In, In, Out>(name, dtypes)};
}

const Kernels kernels{
    plain("aten::relu", "Relu", kCoreFloats | kI8 | kIndices),
    // CANN would round the threshold to a 16-bit float before it compares.
    {"aten::threshold", "self threshold value", kPointwise,
     aclnn<In, Scalar, Scalar, Out>("Threshold", kF32 | kIntegers)},
    {"aten::threshold_backward", "grad_output self threshold", kStrided, threshold_backward,
     aclnn<In, In, Scalar, Out>("ThresholdBackward", kCoreFloats | kI8 | kU8 | kI32)},
    {"aten::hardtanh_backward", "grad_output self min_val max_val", kStrided,
     aclnn<In, In, Scalar, Scalar, Out>("HardtanhBackward", kCoreFloats)},
    with_number("aten::leaky_relu", "self negative_slope", "LeakyRelu"),
    // CANN takes float64 too, but with the slope as a float32.
    {"aten::leaky_relu_backward", "grad_output self negative_slope self_is_result", kStrided,
     aclnn<In, In, Scalar, Flag, Out>("LeakyReluBackward", kCoreFloats)},
    {"aten::_prelu_kernel", "self weight", kStrided | DH_TAKES_BROADCAST, prelu},
    {"aten::elu", "self alpha scale input_scale", kPointwise, elu,
     aclnn<In, Scalar, Scalar, Scalar, Out>("Elu", kCoreFloats)},
    {"aten::elu_backward", "grad_output alpha scale input_scale is_result self_or_result", kStrided,
     aclnn<In, Scalar, Scalar, Scalar, Flag, In, Out>("EluBackward", kCoreFloats)},
    {"aten::gelu", "self approximate", kPointwise, gelu},
    {"aten::gelu_backward", "grad_output self approximate", kStrided,
     aclnn<In, In, Text, Out>("GeluBackwardV2", kCoreFloats)},

    plain("aten::sigmoid", "Sigmoid"),
    gradient("aten::sigmoid_backward", "grad_output output", "SigmoidBackward", kFloats | kComplex),
    gradient("aten::tanh_backward", "grad_output output", "TanhBackward", kFloats),
    plain("aten::silu", "Silu"),
    gradient("aten::silu_backward", "grad_output self", "SiluBackward"),
    plain("aten::mish", "Mish"),
    gradient("aten::mish_backward", "grad_output self", "MishBackward"),
    plain("aten::hardsigmoid", "Hardsigmoid"),
    gradient("aten::hardsigmoid_backward", "grad_output self", "HardsigmoidBackward"),
    plain("aten::hardswish", "Hardswish"),
    // The first version takes the other side at -3 and 3.
    gradient("aten::hardswish_backward", "grad_output self", "HardswishBackwardV2"),
    {"aten::log_sigmoid_forward", "self", kStrided, log_sigmoid},
    {"aten::log_sigmoid_backward", "grad_output self buffer", kStrided,
     aclnn<In, In, In, Out>("LogSigmoidBackward", kCoreFloats)},

    {"aten::softplus", "self beta threshold", kPointwise,
     aclnn<In, Scalar, Scalar, Out>("Softplus", kCoreFloats)},
    // CANN takes float64 too, but computes it in float32.
    {"aten::softplus_backward", "grad_output self beta threshold", kStrided,
     aclnn<In, In, Scalar, Scalar, Out>("SoftplusBackward", kCoreFloats)},
    with_number("aten::hardshrink", "self lambd", "Hardshrink"),
    {"aten::hardshrink_backward", "grad_out self lambd", kStrided, hardshrink_backward,
     aclnn<In, In, Scalar, Out>("HardshrinkBackward", kCoreFloats)},
    with_number("aten::softshrink", "self lambd", "Softshrink"),
    {"aten::softshrink_backward", "grad_output self lambd", kStrided,
     aclnn<In, In, Scalar, Out>("SoftshrinkBackward", kCoreFloats)},
    {"aten::glu", "self dim", kStrided, aclnn<In, Int, Out>("Glu", kFloats)},
    {"aten::glu_backward", "grad_output self dim", kStrided,
     aclnn<In, In, Int, Out>("GluBackward", kFloats)},

    {"aten::_softmax", "self dim half_to_float", kStrided, softmax,
     aclnn<In, Int, Out>("Softmax", kFloats)},
    {"aten::_log_softmax", "self dim half_to_float", kStrided, softmax,
     aclnn<In, Int, Out>("LogSoftmax", kFloats)},
    {"aten::_softmax_backward_data", "grad_output output dim input_dtype", kStrided,
     softmax_backward, aclnn<In, In, Int, Out>("SoftmaxBackward", kCoreFloats)},
    {"aten::_log_softmax_backward_data", "grad_output output dim input_dtype", kStrided,
     softmax_backward, aclnn<In, In, Int, Out>("LogSoftmaxBackward", kCoreFloats)},
};

}  // namespace
}  // namespace npu
