// Batch, layer, group and RMS normalization. CANN keeps statistics and parameter gradients in
// float32.
#include <cfloat>

#include "device.h"
#include "kernel.h"
#include "kernels/rms_norm.h"

namespace npu {
namespace {

const auto BatchNorm = aclnn<In, Aux, Aux, Aux, Aux, Flag, Double, Double, Out, AuxOut, AuxOut>(
    "BatchNorm", kCoreFloats);
const auto BatchNormBackward =
    aclnn<In, In, Aux, Aux, Aux, Aux, Aux, Flag, Double, Flags, Out, AuxOut, AuxOut>(
        "BatchNormBackward", kCoreFloats);
const auto LayerNorm =
    aclnn<In, Ints, Aux, Aux, Double, Out, AuxOut, AuxOut>("LayerNorm", kCoreFloats);
const auto LayerNormBackward = aclnn<In, In, Ints, Aux, Aux, Aux, Aux, Flags, Out, AuxOut, AuxOut>(
    "LayerNormBackward", kCoreFloats);
const auto GroupNorm =
    aclnn<In, In, In, Int, Int, Int, Int, Double, Out, Out, Out>("GroupNorm", kCoreFloats);
const auto GroupNormBackward = aclnn<In, In, In, In, In, Int, Int, Int, Int, Flags, Out, Out, Out>(
    "GroupNormBackward", kCoreFloats);

// The second and third outputs of a call, in the dtype that CANN writes them in.
class SideOutputs {
 public:
  SideOutputs(Plan& plan, dh_dtype dtype)
      : first(plan.staged(dtype, plan.out(1))),
        second(plan.staged(dtype, plan.out(2))),
        plan_(plan) {}

  void deliver() const {
    plan_.copy(plan_.out(1), first);
    plan_.copy(plan_.out(2), second);
  }

  const Tensor first;
  const Tensor second;

 private:
  Plan& plan_;
};

void require_saved_variance() {
  decline_if(!is_target_chip(), "what batch norm saves differs between chips");
}

// On an A2, what CANN calls saveInvstd is the variance.
void batch_norm_of(Plan& plan, const Tensor& input, Arg weight, Arg bias, Arg running_mean,
                   Arg running_var, bool training, double momentum, double eps) {
  require_saved_variance();
  if (!training) {
    Tensor unused = plan.scratch(input.dtype, {input.sizes[1]});
    return plan.call(BatchNorm, {input, weight, bias, running_mean, running_var, false, momentum,
                                 eps, plan.out(), unused, unused});
  }
  SideOutputs saved(plan, DH_FLOAT32);
  plan.call(BatchNorm, {input, weight, bias, running_mean, running_var, true, momentum, eps,
                        plan.out(), saved.first, saved.second});
  plan.call(Adds, {saved.second, eps, 1, saved.second});
  plan.call(Rsqrt, {saved.second, saved.second});
  saved.deliver();
}

void batch_norm(Plan& plan, const Tensor& input, Value weight, Value bias, Value running_mean,
                Value running_var, bool training, double momentum, double eps) {
  batch_norm_of(plan, input, weight, bias, running_mean, running_var, training, momentum, eps);
}

void batch_norm_backward(Plan& plan, Value grad_output, const Tensor& input, Value weight,
                         Value running_mean, Value running_var, const Tensor& saved_mean,
                         const Tensor& saved_invstd, bool training, double eps, Value mask) {
  require_saved_variance();
  Tensor mean = plan.scratch(DH_FLOAT32, {0}), variance = mean;
  if (training) {
    mean = plan.as(DH_FLOAT32, saved_mean);
    variance = plan.scratch_like(mean);
    plan.call(PowTensorScalar, {plan.as(DH_FLOAT32, saved_invstd), -2.0, variance});
    plan.call(Adds, {variance, -eps, 1, variance});
  }
  SideOutputs gradients(plan, DH_FLOAT32);
  plan.call(BatchNormBackward,
            {grad_output, input, weight, running_mean, running_var, mean, variance, training, eps,
             mask, plan.out(), gradients.first, gradients.second});
  gradients.deliver();
}

void layer_norm(Plan& plan, Value input, Value shape, Value weight, Value bias, Value eps) {
  SideOutputs statistics(plan, DH_FLOAT32);
  plan.call(LayerNorm,
            {input, shape, weight, bias, eps, plan.out(), statistics.first, statistics.second});
  statistics.deliver();
}

void zero_parameter_gradients(Plan& plan) {
  for (int index : {1, 2}) {
    if (Tensor gradient = plan.out(index)) plan.fill(gradient, 0);
  }
}

void layer_norm_backward(Plan& plan, Value grad_output, const Tensor& input, Value shape,
                         const Tensor& mean, const Tensor& rstd, Value weight, Value bias) {
  if (input.numel() == 0) return zero_parameter_gradients(plan);
  SideOutputs gradients(plan, DH_FLOAT32);
  Dims mask{bool(plan.out()), bool(gradients.first), bool(gradients.second)};
  plan.call(LayerNormBackward,
            {grad_output, input, shape, plan.as(DH_FLOAT32, mean), plan.as(DH_FLOAT32, rstd),
             weight, bias, mask, plan.out(), gradients.first, gradients.second});
  gradients.deliver();
}

// Group norm takes one dtype throughout, so mixed precision runs in float32.
void group_norm(Plan& plan, const Tensor& input, Value weight, Value bias, Value batch,
                Value channels, Value plane, Value groups, double eps) {
  decline_if(!(eps > 0), "CANN's group norm needs a positive eps");
  dh_dtype dtype = plan.out(1).dtype;
  Tensor out = plan.staged(dtype, plan.out());
  plan.call(GroupNorm,
            {plan.as(dtype, input), plan.as(dtype, weight.tensor()), plan.as(dtype, bias.tensor()),
             batch, channels, plane, groups, eps, out, plan.out(1), plan.out(2)});
  plan.copy(plan.out(), out);
}

void group_norm_backward(Plan& plan, const Tensor& grad_output, const Tensor& input,
                         const Tensor& mean, Value rstd, const Tensor& weight, Value batch,
                         int64_t channels, Value plane, int64_t groups, Value mask) {
  constexpr int64_t kMostChannels = 240000, kMostInGroup = 8000;
  if (input.numel() == 0) return zero_parameter_gradients(plan);
  decline_if(channels > kMostChannels || channels / groups > kMostInGroup,
             "CANN's group norm has no gradient for so many channels");
  dh_dtype dtype = mean.dtype;
  Tensor grad_input = plan.staged(dtype, plan.out());
  Tensor scale = weight ? plan.as(dtype, weight) : plan.full(dtype, {channels}, 1);
  SideOutputs gradients(plan, dtype);
  plan.call(GroupNormBackward,
            {plan.as(dtype, grad_output), plan.as(dtype, input), mean, rstd, scale, batch, channels,
             plane, groups, mask, grad_input, gradients.first, gradients.second});
  plan.copy(plan.out(), grad_input);
  gradients.deliver();
}

// CANN needs a weight, and finds the normalized dimensions from its shape.
Tensor rms_weight(Plan& plan, const Tensor& input, const Dims& shape, const Tensor& weight) {
  decline_if(input.numel() == 0 || !input.is(RmsNorm->dtypes),
             "the input is empty, or of another dtype");
  return weight ? weight : plan.full(input.dtype, shape, 1);
}

void rms_norm(Plan& plan, const Tensor& input, const Dims& shape, const Tensor& weight, Value eps) {
  decline_if(eps.real() < 0, "CANN's RMS norm takes no negative eps");
  plan.call(RmsNorm, {input, rms_weight(plan, input, shape, weight), eps.real(FLT_EPSILON),
                      plan.out(), plan.out(1)});
}

void rms_norm_backward(Plan& plan, Value grad_output, const Tensor& input, const Dims& shape,
                       Value rstd, const Tensor& weight) {
  Tensor grad_input = plan.out(), grad_weight = plan.out(1);
  Tensor summed =
      grad_weight ? plan.staged(DH_FLOAT32, grad_weight) : plan.scratch(DH_FLOAT32, shape);
  plan.call(RmsNormGrad, {grad_output, input, rstd, rms_weight(plan, input, shape, weight),
                          grad_input ? grad_input : plan.scratch_like(input), summed});
  plan.copy(grad_weight, summed);
}

void batch_norm_without_running(Plan& plan, const Tensor& input, Value weight, Value bias,
                                bool training, double momentum, double eps) {
  batch_norm_of(plan, input, weight, bias, {}, {}, training, momentum, eps);
}

constexpr const char* kBatchNormArguments =
    "input weight bias running_mean running_var training momentum eps";

const Kernels kernels{
    {"aten::native_batch_norm", kBatchNormArguments, kStrided, batch_norm},
    {"aten::_native_batch_norm_legit", kBatchNormArguments, kStrided, batch_norm},
    {"aten::_native_batch_norm_legit.no_stats", "input weight bias training momentum eps", kStrided,
     batch_norm_without_running},
    {"aten::native_batch_norm_backward",
     "grad_out input weight running_mean running_var save_mean save_invstd train eps output_mask",
     kStrided, batch_norm_backward},
    {"aten::native_layer_norm", "input normalized_shape weight bias eps", kStrided, layer_norm},
    {"aten::native_layer_norm_backward",
     "grad_out input normalized_shape mean rstd weight bias output_mask", kStrided,
     layer_norm_backward},
    {"aten::_fused_rms_norm", "input normalized_shape weight eps", kStrided, rms_norm},
    {"aten::_fused_rms_norm_backward", "grad_out input normalized_shape rstd weight output_mask",
     kStrided, rms_norm_backward},
    {"aten::native_group_norm", "input weight bias N C HxW group eps", kStrided, group_norm},
    {"aten::native_group_norm_backward",
     "grad_out input mean rstd weight N C HxW group output_mask", kStrided, group_norm_backward},
};

}  // namespace
}  // namespace npu
