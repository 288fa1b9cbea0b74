// Losses and their gradients. Reductions are numbered as in torch: none, mean, sum.
#include <ATen/ops/_ctc_loss.h>
#include <ATen/ops/_ctc_loss_backward.h>
#include <ATen/ops/binary_cross_entropy.h>
#include <ATen/ops/binary_cross_entropy_backward.h>
#include <ATen/ops/binary_cross_entropy_with_logits.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/kl_div.h>
#include <ATen/ops/l1_loss.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/multilabel_margin_loss_forward.h>
#include <ATen/ops/nll_loss2d_backward.h>
#include <ATen/ops/nll_loss2d_forward.h>
#include <ATen/ops/nll_loss_backward.h>
#include <ATen/ops/nll_loss_forward.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/smooth_l1_loss.h>
#include <ATen/ops/soft_margin_loss.h>

#include "opapi/operators/common.h"

namespace emulator {
namespace {

// A reduced loss goes into an output of shape [] or [1].
Tensor fit(In loss, In out) {
  return loss.numel() == 1 && out.dim() <= 1 ? loss.reshape_as(out) : loss;
}

Tensor share(In gradient, int64_t reduction) {
  return reduction == at::Reduction::Mean ? gradient / gradient.numel() : gradient;
}

std::tuple<Tensor, Tensor> fit(const std::tuple<Tensor, Tensor>& results, In loss, In total) {
  return {fit(std::get<0>(results), loss), fit(std::get<1>(results), total)};
}

// Without a reduction the total weight is left unwritten.
std::tuple<Tensor, Tensor> fitNll(const std::tuple<Tensor, Tensor>& results, int64_t reduction,
                                  In loss, In total) {
  if (reduction != at::Reduction::None) return fit(results, loss, total);
  return {fit(std::get<0>(results), loss), Tensor()};
}

// The gradient's kernel gets its classes as int32.
Tensor classesAsInt32(In target) { return wide(target.to(at::kInt)); }

void reducedLossHasNoAxis(const Call& call) {
  if (call.arguments[2].word.integer != at::Reduction::None) agree::withShape(call, {3}, {});
}

// 8.5 broadcasts the operands before it makes them contiguous.
void smoothL1BroadcastsDenseOperands(const Call& call) {
  const Layout &x = call.tensor(0), &target = call.tensor(1);
  require(settings.cann >= kCann90 || x.shape == target.shape ||
              (x.contiguous() && target.contiguous()),
          kRefused, "operands that broadcast must be contiguous: a card would read them as if so");
}

template <size_t scores>
void oneClassForEachSample(const Call& call) {
  const Shape& shape = call.tensor(scores).shape;
  require(shape.size() == 1 || shape.size() == 2, kRefused, "the scores must have 1 or 2 axes");
  agree::withShape(call, {scores + 1}, Shape(shape.begin(), shape.end() - 1));
  agree::withShape(call, {scores + 2}, {shape.back()});
}

// Targets that are empty or very long, or very many classes, go to the AI CPU.
template <size_t scores, size_t alpha>
bool ctcLeavesTheAiCores(const Call& call) {
  constexpr int64_t kLongestTarget = 1000, kMostClasses = 200000;
  const Shape &x = call.tensor(scores).shape, &paths = call.tensor(alpha).shape;
  return call.tensor(scores + 1).numel() == 0 || (!x.empty() && x.back() > kMostClasses) ||
         (!paths.empty() && (paths.back() - 1) / 2 > kLongestTarget);
}

void ctcAlphaIsPadded(const Call& call) {
  int64_t width = 1;
  for (const int64_t length : call.arguments[4].integers) width = std::max(width, 2 * length + 1);
  const Layout& alpha = call.tensor(6);
  require(alpha.rank() == 3 && alpha.shape[2] == width + (-width & 7), kRefused,
          "alpha is not padded to a multiple of 8");
}

// The logits are the first tensor with two axes, and the target and the weights follow them.
template <size_t logits, size_t reduction>
void suitsCrossEntropy(const Call& call) {
  const Shape& shape = call.tensor(logits).shape;
  const auto holds = [&](size_t argument, int64_t count) {
    return !call.arguments[argument].present || call.tensor(argument).shape == Shape{count};
  };
  require(shape.size() == 2 && holds(logits + 1, shape[0]) && holds(logits + 2, shape[1]),
          byTiling(call), "it takes a matrix, a target for each row and a weight for each column");
  const std::string& name = call.arguments[reduction].string;
  require(name == "none" || name == "mean" || name == "sum", byTiling(call),
          "there is no reduction ", name);
  const double smoothing = call.arguments[reduction + 2].word.real;
  require(smoothing >= 0 && smoothing <= 1, byTiling(call), "the smoothing must be from 0 to 1");
}

// What each log-probability counts for in the loss of its row.
Tensor lossWeights(In log_prob, In target, Opt weight, Text reduction, int64_t ignored,
                   double smoothing) {
  const int64_t classes = log_prob.size(1);
  const Tensor counted = (target != ignored).unsqueeze(1);
  const Tensor weights = weight ? *weight * counted : counted.to(at::kFloat);
  const Tensor own =
      log_prob.new_zeros(log_prob.sizes()).scatter_(1, target.unsqueeze(1) * counted, 1) * weights;
  const Tensor shares = own * (1 - smoothing) + weights * (smoothing / classes);
  return reduction == "mean" ? shares / own.sum() : shares;
}

}  // namespace

ACLNN(MseLoss, takes({FLOATS}).check(reducedLossHasNoAxis),
      [](In x, In target, int64_t reduction, Out out) {
        return fit(at::mse_loss(x, target, reduction), out);
      });
ACLNN(MseLossBackward, takes({FLOATS}).check(agree::inDtype<0, 1, 2>).check(broadcasts),
      [](In grad, In x, In target, int64_t reduction, Out) {
        return share((x - target) * 2 * grad, reduction);
      });
ACLNN(L1Loss, takes({FLOATS | I64}), [](In x, In target, int64_t reduction, Out out) {
  return fit(at::l1_loss(x, target, reduction), out);
});
ACLNN(L1LossBackward, takes({FLOATS}), [](In grad, In x, In target, int64_t reduction, Out) {
  return share((x - target).sgn() * grad, reduction);
});
ACLNN(SmoothL1Loss, takes({FLOATS}).check(smoothL1BroadcastsDenseOperands),
      [](In x, In target, int64_t reduction, float beta, Out out) {
        return fit(at::smooth_l1_loss(x, target, reduction, beta), out);
      });
ACLNN(SmoothL1LossBackward, takes({FLOATS}).check(broadcasts),
      [](In grad, In x, In target, int64_t reduction, float beta, Out) {
        const Tensor error = x - target;
        return share((beta > 0 ? (error / beta).clamp(-1, 1) : error.sign()) * grad, reduction);
      });
ACLNN(SoftMarginLoss, takes({FLOATS}).check(reducedLossHasNoAxis),
      [](In x, In target, int64_t reduction, Out out) {
        return fit(at::soft_margin_loss(x, target, reduction), out);
      });
ACLNN(SoftMarginLossBackward, takes({FLOATS}).check(broadcasts),
      [](In grad, In x, In target, int64_t reduction, Out) {
        return share(-target * (-target * x).sigmoid() * grad, reduction);
      });
ACLNN(BinaryCrossEntropy,
      takes({FLOATS}).check(agree::inDtype<0, 1, 2, 4>).check(agree::inShape<0, 1, 2>),
      [](In x, In target, Opt weight, int64_t reduction, Out out) {
        return fit(at::binary_cross_entropy(x, target, weight, reduction), out);
      });
ACLNN(BinaryCrossEntropyBackward,
      takes({FLOATS}).check(agree::inFormat<1, 2, 3>).check(agree::inShape<1, 5>),
      [](In grad, In x, In target, Opt weight, int64_t reduction, Out) {
        return at::binary_cross_entropy_backward(grad, x, target, weight, reduction);
      });
ACLNN(BinaryCrossEntropyWithLogits,
      takes({FLOATS}).check(agree::inDtype<1, 5>).check(agree::inShape<0, 1>),
      [](In x, In target, Opt weight, Opt positive, int64_t reduction, Out out) {
        return fit(at::binary_cross_entropy_with_logits(x, target, weight, positive, reduction),
                   out);
      });
ACLNN(BinaryCrossEntropyWithLogitsBackward, takes({FLOATS}),
      [](In grad, In x, In target, Opt weight, Opt positive, int64_t reduction, Out) {
        const Tensor hit = positive ? *positive * target : target;
        const Tensor slope = ((hit + 1 - target) * x.sigmoid() - hit) * grad;
        return share(weight ? slope * *weight : slope, reduction);
      });
ACLNN(KlDiv, takes({FLOATS}), [](In x, In target, int64_t reduction, bool log_target, Out out) {
  return fit(at::kl_div(x, target, reduction, log_target), out);
});
ACLNN(KlDivBackward, takes({FLOATS}),
      [](In grad, In x, In target, int64_t reduction, bool log_target, Out) {
        return share(-(log_target ? target.exp() : target) * grad * at::ones_like(x), reduction)
            .sum_to_size(x.sizes());
      });
ACLNN(KlDivTargetBackward, takes({FLOATS}).since(kCann90),
      [](In grad, In x, In target, int64_t reduction, bool log_target, Out) {
        const Tensor slope = log_target ? target.exp() * (target + 1 - x)
                                        : (target.log() + 1 - x).masked_fill(target == 0, 0);
        return share(slope * grad, reduction).sum_to_size(target.sizes());
      });

// The weight is not optional here.
ACLNN(NLLLoss,
      takes({FLOATS, INDEX | U8, FLOATS})
          .rank(1, 2)
          .check(agree::inDtype<0, 2>)
          .check(oneClassForEachSample<0>),
      [](In x, In target, In weight, int64_t reduction, int64_t ignored, Out out, Out total) {
        return fitNll(at::nll_loss_forward(x, wide(target), weight, reduction, ignored), reduction,
                      out, total);
      });
ACLNN(NLLLoss2d, takes({FLOATS, INDEX | U8, FLOATS}).rank(4, 4).check(agree::inDtype<0, 2>),
      [](In x, In target, In weight, int64_t reduction, int64_t ignored, Out out, Out total) {
        return fitNll(at::nll_loss2d_forward(x, wide(target), weight, reduction, ignored),
                      reduction, out, total);
      });
ACLNN(NLLLossBackward,
      takes({FLOATS, FLOATS, INDEX | U8, FLOATS})
          .rank(0, 1)
          .check(agree::inDtype<0, 1, 3, 6>)
          .check(oneClassForEachSample<1>),
      [](In grad, In x, In target, In weight, int64_t reduction, int64_t ignored, In total, Out) {
        return at::nll_loss_backward(grad, x, classesAsInt32(target), weight, reduction, ignored,
                                     total);
      });
ACLNN(NLLLoss2dBackward,
      takes({FLOATS, FLOATS, INDEX | U8, FLOATS}).check(agree::inDtype<0, 1, 3, 6, 7>),
      [](In grad, In x, In target, In weight, int64_t reduction, int64_t ignored, In total, Out) {
        return at::nll_loss2d_backward(grad, x, classesAsInt32(target), weight, reduction, ignored,
                                       total);
      });
ACLNN(MultilabelMarginLoss,
      takes({FLOATS, INDEX, FLOATS})
          .rank(0, 2)
          .check(agree::inDtype<0, 3, 4>)
          .check(agree::inShape<1, 4>),
      [](In x, In target, int64_t reduction, Out out, Out is_target) {
        return fit(at::multilabel_margin_loss_forward(x, wide(target), reduction), out, is_target);
      });

// A card pads the last axis of alpha to a multiple of 8.
ACLNN(CtcLoss,
      takes({FLOATS | F64, INDEX | F32 | F16 | BOOL, FLOATS | F64})
          .rank(2, 3)
          .check(agree::inDtype<0, 6, 7>)
          .once(ctcLeavesTheAiCores<0, 7>),
      [](In log_probs, In targets, Ints input_lengths, Ints target_lengths, int64_t blank,
         bool zero_infinity, Out, Out) {
        const auto [loss, alpha] =
            at::_ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, zero_infinity);
        return std::tuple(loss, at::constant_pad_nd(alpha, {0, -alpha.size(-1) & 7}));
      });
ACLNN(CtcLossBackward,
      takes({FLOATS | F64, FLOATS | F64, INDEX, FLOATS | F64})
          .rank(1, 1)
          .check(agree::inDtype<0, 1, 5, 6, 9>)
          .check(ctcAlphaIsPadded)
          .once(ctcLeavesTheAiCores<1, 6>),
      [](In grad, In log_probs, In targets, Ints input_lengths, Ints target_lengths, In loss,
         In padded, int64_t blank, bool zero_infinity, Out) {
        const int64_t width = 2 * std::ranges::max(target_lengths) + 1;
        return at::_ctc_loss_backward(grad, log_probs, targets, input_lengths, target_lengths, loss,
                                      padded.narrow(-1, 0, width).contiguous(), blank,
                                      zero_infinity);
      });

// An A2 has no z-loss: it takes the arguments, and leaves the last two outputs unwritten.
ACLNN(CrossEntropyLoss,
      takes({FLOATS, I64, F32, FLOATS})
          .generated()
          .check(suitsCrossEntropy<0, 3>)
          .check(agree::inDtype<0, 8, 9, 10, 11>),
      [](In x, In target, Opt weight, Text reduction, int64_t ignored, double smoothing, double,
         bool, Out, Out, Out, Out) {
        const Tensor log_prob = x.log_softmax(1);
        const Tensor shares = lossWeights(log_prob, target, weight, reduction, ignored, smoothing);
        // A class that counts for nothing may have a logit of minus infinity.
        const Tensor losses = -(log_prob.masked_fill(shares == 0, 0) * shares).sum(1);
        return std::tuple(reduction == "none" ? losses : losses.sum(0, true), log_prob, Tensor(),
                          Tensor());
      });
ACLNN(CrossEntropyLossGrad,
      takes({FLOATS, FLOATS, I64, F32, FLOATS})
          .generated()
          .check(suitsCrossEntropy<1, 6>)
          .check(agree::inDtype<0, 1, 4, 5, 10>),
      [](In grad, In log_prob, In target, Opt weight, Opt, Opt, Text reduction, int64_t ignored,
         double smoothing, double, Out) {
        const Tensor shares = lossWeights(log_prob, target, weight, reduction, ignored, smoothing);
        return (log_prob.exp() * shares.sum(1, true) - shares) * grad.reshape({-1, 1});
      });

}  // namespace emulator
