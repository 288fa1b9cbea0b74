// Loss functions and their gradients. CANN numbers reductions as torch does.
#include <limits>

#include "kernel.h"

namespace npu {
namespace {

constexpr int64_t kNoReduction = 0;

const auto CtcLoss = aclnn<In, Aux, Ints, Ints, Int, Flag, Out, Out>("CtcLoss", kF32 | kF64);
const auto CtcLossBackward =
    aclnn<In, In, Aux, Ints, Ints, In, In, Int, Flag, Out>("CtcLossBackward", kF32 | kF64);

// CANN needs a weight for each class.
Tensor class_weights(Plan& plan, const Tensor& self, const Tensor& weight) {
  return weight ? weight : plan.full(self.dtype, {self.sizes[self.rank() > 1 ? 1 : 0]}, 1);
}

void nll_loss(Plan& plan, const Tensor& self, const Tensor& target, const Tensor& weight,
              int64_t reduction, Value ignore_index) {
  constexpr int64_t kMean = 1, kSum = 2;
  Tensor out = plan.out(), total_weight = plan.out(1);
  if (target.numel() == 0) {
    plan.fill(out, reduction == kMean ? std::numeric_limits<double>::quiet_NaN() : 0.0);
    return plan.fill(total_weight, 0);
  }
  // For one sample torch gives the total weight even without a reduction; otherwise it gives 0.
  if (self.rank() == 1 && reduction == kNoReduction) reduction = kSum;
  plan.call_listed(plan.kernel.aclnn, {self, target, class_weights(plan, self, weight), reduction,
                                       ignore_index, out, total_weight});
  if (reduction == kNoReduction) plan.fill(total_weight, 0);
}

void nll_loss_backward(Plan& plan, Value grad_output, const Tensor& self, Value target,
                       const Tensor& weight, Value reduction, int64_t ignore_index,
                       Value total_weight) {
  decline_if(ignore_index != int32_t(ignore_index), "CANN narrows the classes to int32");
  plan.call_listed(plan.kernel.aclnn, {grad_output, self, target, class_weights(plan, self, weight),
                                       reduction, ignore_index, total_weight, plan.out()});
}

// torch promotes the operands, where CANN takes only floats.
Tensor loss_operand(Plan& plan, const Tensor& tensor) {
  return tensor.is(kCoreFloats) ? tensor : plan.as(plan.out().dtype, tensor);
}

void mse_loss(Plan& plan, const Tensor& self, const Tensor& target, Value reduction) {
  plan.call_listed(plan.kernel.aclnn,
                   {loss_operand(plan, self), loss_operand(plan, target), reduction, plan.out()});
}

void smooth_l1_loss(Plan& plan, Tensor self, Tensor target, Value reduction, Value beta) {
  // CANN 8.5 broadcasts an operand as if it were contiguous.
  if (self.sizes != target.sizes) {
    self = plan.contiguous(self);
    target = plan.contiguous(target);
  }
  plan.call_listed(plan.kernel.aclnn, {loss_operand(plan, self), loss_operand(plan, target),
                                       reduction, beta, plan.out()});
}

// The binary cross entropy wants its target and weight in the input's shape, and so its format.
Tensor shaped_like_input(const Tensor& tensor, const Tensor& input) {
  return tensor ? tensor.expanded(input.sizes) : tensor;
}

void binary_cross_entropy(Plan& plan, const Tensor& self, Value target, const Tensor& weight,
                          Value reduction) {
  plan.call_listed(plan.kernel.aclnn,
                   {self, target, shaped_like_input(weight, self), reduction, plan.out()});
}

void binary_cross_entropy_backward(Plan& plan, Value grad_output, const Tensor& self,
                                   const Tensor& target, const Tensor& weight, Value reduction) {
  plan.call_listed(plan.kernel.aclnn, {grad_output, self, shaped_like_input(target, self),
                                       shaped_like_input(weight, self), reduction, plan.out()});
}

// CANN pads the last dimension of alpha to a multiple of 8.
Tensor padded_alpha(Plan& plan, const Tensor& alpha) {
  Dims sizes = alpha.sizes;
  sizes[-1] = (sizes[-1] + 7) / 8 * 8;
  return plan.scratch(alpha.dtype, sizes);
}

void ctc_loss(Plan& plan, Value log_probs, Value targets, Value input_lengths, Value target_lengths,
              Value blank, Value zero_infinity) {
  Tensor alpha = plan.out(1), padded = padded_alpha(plan, alpha);
  plan.call(CtcLoss, {log_probs, targets, input_lengths, target_lengths, blank, zero_infinity,
                      plan.out(), padded});
  plan.copy(alpha, padded.narrowed(-1, 0, alpha.sizes[-1]));
}

void ctc_loss_backward(Plan& plan, Value grad, Value log_probs, Value targets, Value input_lengths,
                       Value target_lengths, Value loss, const Tensor& alpha, Value blank,
                       Value zero_infinity) {
  Tensor padded = padded_alpha(plan, alpha);
  plan.fill(padded, -std::numeric_limits<double>::infinity());
  plan.copy(padded.narrowed(-1, 0, alpha.sizes[-1]), alpha);
  plan.call(CtcLossBackward, {grad, log_probs, targets, input_lengths, target_lengths, loss, padded,
                              blank, zero_infinity, plan.out()});
}

constexpr const char* kNll = "self target weight reduction ignore_index";
constexpr const char* kNllBackward =
    "grad_output self target weight reduction ignore_index total_weight";

const Kernels kernels{
    {"aten::nll_loss_forward", kNll, kStrided, nll_loss,
     aclnn<In, Aux, In, Int, Int, Out, Out>("NLLLoss", kCoreFloats)},
    {"aten::nll_loss2d_forward", kNll, kStrided, nll_loss,
     aclnn<In, Aux, In, Int, Int, Out, Out>("NLLLoss2d", kCoreFloats, 4)},
    {"aten::nll_loss_backward", kNllBackward, kStrided, nll_loss_backward,
     aclnn<In, In, Aux, In, Int, Int, In, Out>("NLLLossBackward", kCoreFloats)},
    {"aten::nll_loss2d_backward", kNllBackward, kStrided, nll_loss_backward,
     aclnn<In, In, Aux, In, Int, Int, In, Out>("NLLLoss2dBackward", kCoreFloats)},

    {"aten::mse_loss", "self target reduction", kStrided, mse_loss,
     aclnn<In, In, Int, Out>("MseLoss", kCoreFloats)},
    {"aten::mse_loss_backward", "grad_output self target reduction", kStrided,
     aclnn<In, In, In, Int, Out>("MseLossBackward", kCoreFloats)},
    {"aten::smooth_l1_loss", "self target reduction beta", kStrided, smooth_l1_loss,
     aclnn<In, In, Int, Float, Out>("SmoothL1Loss", kCoreFloats)},
    {"aten::smooth_l1_loss_backward", "grad_output self target reduction beta", kStrided,
     aclnn<In, In, In, Int, Float, Out>("SmoothL1LossBackward", kCoreFloats)},
    {"aten::soft_margin_loss", "self target reduction", kStrided,
     aclnn<In, In, Int, Out>("SoftMarginLoss", kCoreFloats)},
    {"aten::soft_margin_loss_backward", "grad_output self target reduction", kStrided,
     aclnn<In, In, In, Int, Out>("SoftMarginLossBackward", kCoreFloats)},
    {"aten::binary_cross_entropy", "self target weight reduction", kStrided, binary_cross_entropy,
     aclnn<In, In, In, Int, Out>("BinaryCrossEntropy", kCoreFloats)},
    {"aten::binary_cross_entropy_backward", "grad_output self target weight reduction", kStrided,
     binary_cross_entropy_backward,
     aclnn<In, In, In, In, Int, Out>("BinaryCrossEntropyBackward", kCoreFloats)},
    {"aten::binary_cross_entropy_with_logits", "self target weight pos_weight reduction", kStrided,
     aclnn<In, In, In, In, Int, Out>("BinaryCrossEntropyWithLogits", kCoreFloats)},
    {"aten::multilabel_margin_loss_forward", "self target reduction", kStrided,
     aclnn<In, Aux, Int, Out, Out>("MultilabelMarginLoss", kCoreFloats, 2)},

    {"aten::_ctc_loss", "log_probs targets input_lengths target_lengths blank zero_infinity",
     kStrided, ctc_loss},
    {"aten::_ctc_loss_backward",
     "grad log_probs targets input_lengths target_lengths neg_log_likelihood log_alpha blank "
     "zero_infinity",
     kStrided, ctc_loss_backward},
};

}  // namespace
}  // namespace npu
