// torch_npu's fused layers. devicehub_npu/fused/ defines these operators, and
// explains what is wrong with a call that is declined here as invalid.
#include "kernel.h"
#include "kernels/rms_norm.h"

namespace npu {
namespace {

const auto AddRmsNorm =
    aclnn<In, In, In, Double, Out, AuxOut, Out>("AddRmsNorm", kCoreFloats).generated();
const auto AddLayerNorm =
    aclnn<In, Aux, Aux, Aux, Aux, Double, Flag, AuxOut, AuxOut, AuxOut, AuxOut>("AddLayerNorm",
                                                                                kCoreFloats)
        .generated();
const auto GemmaRmsNorm =
    aclnn<In, In, Double, Out, AuxOut>("GemmaRmsNorm", kCoreFloats).generated();
const auto FastGelu = aclnn<In, Out>("FastGelu", kCoreFloats);
const auto FastGeluGrad = aclnn<In, In, Out>("FastGeluBackward", kCoreFloats);
const auto ClippedSwiGlu =
    aclnn<In, Aux, Int, Double, Double, Double, Flag, Out>("ClippedSwiglu", kCoreFloats)
        .generated();
const auto Rotary =
    aclnn<In, In, In, Int, Out>("RotaryPositionEmbedding", kCoreFloats, 4).generated();
const auto RotaryGrad =
    aclnn<In, In, In, In, Int, Out, Out, Out>("RotaryPositionEmbeddingGrad", kCoreFloats, 4)
        .generated();
const auto SwiGlu = aclnn<In, Int, Out>("SwiGlu", kCoreFloats).generated();
const auto SwiGluGrad = aclnn<In, In, Int, Out>("SwiGluGrad", kCoreFloats).generated();
const auto GeGlu = aclnn<In, Int, Int, Flag, Out, Out>("GeGluV3", kCoreFloats);
const auto GeGluGrad = aclnn<In, In, In, Int, Int, Flag, Out>("GeGluV3Backward", kCoreFloats);
// Their tiling keeps its results in a global.
const auto CrossEntropy = aclnn<In, Aux, Aux, Text, Int, Double, Double, Flag, Out, Out, Out, Out>(
                              "CrossEntropyLoss", kCoreFloats, 2)
                              .generated()
                              .not_reentrant();
const auto CrossEntropyGrad = aclnn<In, In, Aux, Aux, In, In, Text, Int, Double, Double, Out>(
                                  "CrossEntropyLossGrad", kCoreFloats, 2)
                                  .generated()
                                  .not_reentrant();

Tensor output_like(Plan& plan, const Tensor& tensor) {
  decline_if(tensor.numel() == 0, "the input is empty");
  return plan.make_output(tensor.dtype, tensor.sizes);
}

void require_alike(const Tensor& first, const Tensor& second) {
  decline_if(first.sizes != second.sizes || first.dtype != second.dtype,
             "the tensors differ in shape or dtype");
}

// The input's shape, with 1 for each normalized dimension.
Dims rstd_sizes(const Tensor& x, const Tensor& gamma) {
  decline_if(gamma.rank() == 0 || gamma.rank() > x.rank(), "gamma does not suit the input");
  decline_if(gamma.dtype != x.dtype && !gamma.is(kF32), "gamma has another, narrow dtype");
  Dims sizes = x.sizes;
  for (int dim = -gamma.rank(); dim < 0; ++dim) {
    decline_if(sizes[dim] != gamma.sizes[dim], "gamma does not suit the input");
    sizes[dim] = 1;
  }
  return sizes;
}

void rms_norm(Plan& plan, const Tensor& x, const Tensor& gamma, double epsilon) {
  decline_if(epsilon < 0, "CANN refuses a negative epsilon");
  Tensor y = output_like(plan, x), rstd = plan.make_output(DH_FLOAT32, rstd_sizes(x, gamma));
  plan.call_listed(plan.kernel.aclnn, {x, gamma, epsilon, y, rstd});
}

void gemma_rms_norm(Plan& plan, const Tensor& x, const Tensor& gamma, double epsilon) {
  decline_if(gamma.dtype != x.dtype, "gamma has another dtype");
  rms_norm(plan, x, gamma, epsilon);
}

void add_rms_norm(Plan& plan, const Tensor& x1, const Tensor& x2, const Tensor& gamma,
                  double epsilon) {
  decline_if(epsilon < 0, "CANN refuses a negative epsilon");
  require_alike(x1, x2);
  decline_if(gamma.dtype != x1.dtype, "gamma has another dtype");
  Tensor y = output_like(plan, x1), rstd = plan.make_output(DH_FLOAT32, rstd_sizes(x1, gamma));
  plan.call(AddRmsNorm, {x1, x2, gamma, epsilon, y, rstd, output_like(plan, x1)});
}

// The sum is always asked for, so that no result is left unwritten.
void add_layer_norm(Plan& plan, const Tensor& x1, const Tensor& x2, const Tensor& gamma,
                    const Tensor& beta, double epsilon) {
  require_alike(gamma, beta);
  const bool mixed = x1.dtype != x2.dtype;
  decline_if(x1.sizes != x2.sizes || x1.numel() == 0, "the inputs differ in shape, or are empty");
  decline_if(!x1.is(kCoreFloats) || !x2.is(kCoreFloats) ||
                 (mixed && (!gamma.is(kF32) || x1.is(kF32) == x2.is(kF32))),
             "CANN does not take these dtypes together");
  const Dims sizes = rstd_sizes(x1, gamma);
  const dh_dtype dtype = mixed ? DH_FLOAT32 : x1.dtype;
  Tensor y = plan.make_output(dtype, x1.sizes), mean = plan.make_output(DH_FLOAT32, sizes),
         rstd = plan.make_output(DH_FLOAT32, sizes), sum = plan.make_output(dtype, x1.sizes);
  plan.call(AddLayerNorm, {x1, x2, gamma, beta, {}, epsilon, true, y, mean, rstd, sum});
}

void rms_norm_backward(Plan& plan, const Tensor& dy, const Tensor& x, const Tensor& gamma,
                       const Tensor& rstd) {
  require_alike(dy, x);
  decline_if(rstd.sizes != rstd_sizes(x, gamma) || !rstd.is(kF32), "rstd does not suit the input");
  Tensor dx = output_like(plan, x), dgamma = plan.make_output(DH_FLOAT32, gamma.sizes);
  plan.call(RmsNormGrad, {dy, x, rstd, gamma, dx, dgamma});
}

Tensor with_four_dimensions(Tensor tensor) {
  while (tensor && tensor.rank() < 4) tensor = tensor.unsqueezed(0);
  return tensor;
}

// Returns CANN's number for the mode. Its kernels know only the broadcasts that the layouts BNSD,
// BSND and SBND need; `repeats` of a factor stands for their batch times heads.
int check_rotary(const Tensor& x, const Tensor& cos, const Tensor& sin, std::string_view mode,
                 int64_t most_repeats) {
  constexpr int64_t kHeadSizeLimit = 896, kBroadcastLimit = 1000;
  const bool halves = mode == "half";
  decline_if(!halves && mode != "interleave", "there is no such mode");
  decline_if(x.rank() != 4 || cos.rank() != 4 || cos.sizes != sin.sizes ||
                 cos.sizes[3] != x.sizes[3] || x.sizes[3] % 2 || x.sizes[3] >= kHeadSizeLimit,
             "CANN's rotary embedding does not take these shapes");
  int own_dimensions = 0;
  for (int dim = 0; dim < 3; ++dim) {
    own_dimensions += cos.sizes[dim] != 1;
    decline_if(
        cos.sizes[dim] != x.sizes[dim] && (cos.sizes[dim] != 1 || x.sizes[dim] >= kBroadcastLimit),
        "CANN's rotary embedding does not broadcast this far");
  }
  decline_if(own_dimensions > 1 && (!halves || cos.sizes[0] != x.sizes[0]),
             "CANN's rotary embedding does not broadcast this way");
  // CANN takes this, and then rotates no row.
  decline_if(own_dimensions == 0 && x.sizes[0] != 1 && x.sizes[1] != 1 && x.sizes[2] != 1,
             "CANN's rotary embedding does not broadcast along three dimensions");
  if (!halves) most_repeats = kBroadcastLimit - 1;
  decline_if(x.numel() / cos.numel() > most_repeats, "the factors are repeated too often");
  return halves ? 0 : 1;
}

void rotary_mul(Plan& plan, Tensor x, Tensor cos, Tensor sin, std::string_view mode, Value rotate) {
  decline_if(!rotate.is_none(), "CANN's rotary embedding takes no matrix");
  Tensor out = output_like(plan, x);
  for (Tensor* tensor : {&x, &cos, &sin, &out}) *tensor = with_four_dimensions(*tensor);
  int number = check_rotary(x, cos, sin, mode, x.numel());
  plan.call(Rotary, {x, plan.as(x.dtype, cos), plan.as(x.dtype, sin), number, out});
}

void rotary_mul_backward(Plan& plan, Tensor grad, Tensor x, Tensor cos, Tensor sin,
                         std::string_view mode) {
  constexpr int64_t kMostSummed = 1024;
  if (x) require_alike(grad, x);
  Tensor dx = output_like(plan, grad);
  Tensor dcos = plan.make_output(grad.dtype, x ? cos.sizes : Dims{0});
  Tensor dsin = plan.make_output(grad.dtype, x ? sin.sizes : Dims{0});
  if (!x) dcos = plan.scratch(grad.dtype, cos.sizes), dsin = plan.scratch_like(dcos);
  for (Tensor* tensor : {&grad, &x, &cos, &sin, &dx, &dcos, &dsin})
    *tensor = with_four_dimensions(*tensor);
  int number = check_rotary(grad, cos, sin, mode, x ? kMostSummed : grad.numel());
  plan.call(RotaryGrad,
            {grad, plan.as(grad.dtype, cos), plan.as(grad.dtype, sin), x, number, dx, dcos, dsin});
}

Tensor half_of(const Tensor& x, int64_t dim) {
  decline_if(dim < -x.rank() || dim >= x.rank() || x.sizes[dim] % 2, "it cannot be halved there");
  return x.narrowed(dim, 0, x.sizes[dim] / 2);
}

void swiglu(Plan& plan, const Tensor& x, int64_t dim) {
  plan.call(SwiGlu, {x, dim, output_like(plan, half_of(x, dim))});
}

void swiglu_backward(Plan& plan, const Tensor& grad, const Tensor& x, int64_t dim) {
  require_alike(grad, half_of(x, dim));
  plan.call(SwiGluGrad, {grad, x, dim, output_like(plan, x)});
}

// CANN writes nothing for rows after the groups.
void clipped_swiglu(Plan& plan, const Tensor& x, const Tensor& groups, int64_t dim, double alpha,
                    double limit, double bias, bool interleaved) {
  decline_if(groups && (!groups.is(kI64) || groups.rank() != 1 || groups.numel() == 0),
             "the groups are no int64 vector");
  Tensor out = output_like(plan, half_of(x, dim));
  if (groups) plan.fill(out, 0);
  plan.call(ClippedSwiGlu, {x, groups, dim, alpha, limit, bias, interleaved, out});
}

void fast_gelu(Plan& plan, const Tensor& x) { plan.call(FastGelu, {x, output_like(plan, x)}); }

void fast_gelu_backward(Plan& plan, const Tensor& grad, const Tensor& x) {
  require_alike(grad, x);
  plan.call(FastGeluGrad, {grad, x, output_like(plan, x)});
}

int64_t checked_approximation(int64_t number) {
  decline_if(number != 0 && number != 1, "there is no such approximation");
  return number;
}

void geglu(Plan& plan, const Tensor& x, int64_t dim, int64_t approximate, bool left) {
  Tensor out = output_like(plan, half_of(x, dim)), gelu = output_like(plan, out);
  plan.call(GeGlu, {x, dim, checked_approximation(approximate), left, out, gelu});
}

void geglu_grad(Plan& plan, const Tensor& grad, const Tensor& x, const Tensor& gelu, int64_t dim,
                int64_t approximate, bool left) {
  require_alike(grad, half_of(x, dim));
  require_alike(grad, gelu);
  plan.call(GeGluGrad,
            {grad, x, gelu, dim, checked_approximation(approximate), left, output_like(plan, x)});
}

void check_cross_entropy(const Tensor& x, const Tensor& target, const Tensor& weight) {
  constexpr int64_t kMostRows = 200000;
  decline_if(x.sizes[0] > kMostRows, "there are more than 200000 rows");
  decline_if(!target.is(kI64) || (weight && weight.is(kF64)),
             "CANN's cross entropy does not take these dtypes");
}

void cross_entropy(Plan& plan, const Tensor& x, const Tensor& target, const Tensor& weight,
                   Value reduction, Value ignored, Value smoothing) {
  check_cross_entropy(x, target, weight);
  Tensor loss = plan.make_output(x.dtype, {reduction.text() == "none" ? x.sizes[0] : 1});
  Tensor log_prob = output_like(plan, x), nothing = plan.scratch(x.dtype, {0});
  plan.call(CrossEntropy, {x, target, plan.as(DH_FLOAT32, weight), reduction, ignored, smoothing,
                           0.0, false, loss, log_prob, nothing, nothing});
}

void cross_entropy_backward(Plan& plan, const Tensor& grad, const Tensor& log_prob,
                            const Tensor& target, const Tensor& weight, Value reduction,
                            int64_t ignored, double smoothing) {
  constexpr int64_t kUsuallyIgnored = -100;
  check_cross_entropy(log_prob, target, weight);
  decline_if(grad.dtype != log_prob.dtype, "the gradient has another dtype");
  decline_if(
      smoothing != 0 || (reduction.text() == "mean" && (weight || ignored != kUsuallyIgnored)),
      "torch_npu's manual rules this gradient out");
  const Tensor nothing = plan.scratch(grad.dtype, {0});
  plan.call(CrossEntropyGrad, {grad,
                               log_prob,
                               target,
                               plan.as(DH_FLOAT32, weight),
                               {},
                               nothing,
                               reduction,
                               ignored,
                               0.0,
                               0.0,
                               output_like(plan, log_prob)});
}

const Kernels kernels{
    {"npu::_cross_entropy", "input target weight reduction ignored smoothing", kOwnOutputs,
     cross_entropy},
    {"npu::_cross_entropy_backward", "grad log_prob target weight reduction ignored smoothing",
     kOwnOutputs, cross_entropy_backward},
    {"npu::npu_rms_norm", "self gamma epsilon", kOwnOutputs, rms_norm, RmsNorm},
    {"npu::npu_gemma_rms_norm", "self gamma epsilon", kOwnOutputs, gemma_rms_norm, GemmaRmsNorm},
    {"npu::npu_add_rms_norm", "x1 x2 gamma epsilon", kOwnOutputs, add_rms_norm},
    {"npu::npu_add_layer_norm", "x1 x2 gamma beta epsilon additional_output", kOwnOutputs,
     add_layer_norm},
    {"npu::npu_rms_norm_backward", "dy self gamma rstd", kOwnOutputs, rms_norm_backward},
    {"npu::npu_rotary_mul", "self r1 r2 rotary_mode rotate", kOwnOutputs, rotary_mul},
    {"npu::npu_rotary_mul_backward", "grad self r1 r2 rotary_mode", kOwnOutputs,
     rotary_mul_backward},
    {"npu::npu_swiglu", "self dim", DH_MAKES_OUTPUTS, swiglu},
    {"npu::npu_swiglu_backward", "grad_output self dim", DH_MAKES_OUTPUTS, swiglu_backward},
    {"npu::npu_clipped_swiglu", "x group_index dim alpha limit bias interleaved", kOwnOutputs,
     clipped_swiglu},
    {"npu::npu_fast_gelu", "self", kOwnOutputs, fast_gelu},
    {"npu::npu_fast_gelu_backward", "grad self", kOwnOutputs, fast_gelu_backward},
    {"npu::npu_geglu", "self dim approximate activate_left", kOwnOutputs, geglu},
    {"npu::npu_geglu_grad", "grad_output self gelu dim approximate activate_left", kOwnOutputs,
     geglu_grad},
};

}  // namespace
}  // namespace npu
