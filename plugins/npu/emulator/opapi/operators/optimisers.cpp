// Optimiser steps, and the scale of the loss.
#include <ATen/ops/_amp_update_scale.h>
#include <ATen/ops/_fused_sgd.h>

#include <algorithm>

#include "opapi/kernel.h"

namespace emulator {
namespace {

void scaleUpdateFits(const Call& call) {
  for (const size_t input : {0, 1, 2}) {
    require(call.tensor(input).shape == Shape{1}, byTiling(call), "the inputs must have shape [1]");
  }
  const int64_t interval = call.arguments[5].word.integer;
  require(interval >= 1 && interval <= INT32_MAX, byTiling(call),
          "the interval must be a positive int32");
}

// The weight, its averages and the gradient: all but the step.
std::span<const Layout> adamOperands(const Call& call) {
  return {call.tensors.data(), call.tensors.size() - 1};
}

void adamStateAgrees(const Call& call) {
  require(call.arguments[3].present || !call.arguments[11].word.integer, kNullPointer,
          "amsgrad needs the largest squares");
  for (const Layout& tensor : adamOperands(call)) {
    require(tensor.shape == call.tensors[0].shape, kRefused, "shapes ", call.tensors[0].shape,
            " and ", tensor.shape, " differ");
  }
  const Layout& step = call.tensor(5);
  require(step.numel() == 1, kRefused, "the step must be one element");
  require(settings.cann >= kCann91 || step.storage_shape == Shape{1}, byTiling(call),
          "the step must have a storage of its own");
}

// Phase one ends by copying each updated tensor back. One that needed neither a dense copy nor a
// cast to float32 is copied onto itself.
bool adamUpdatesInPlace(const Call& call) {
  const auto operands = adamOperands(call);
  const bool mixed = std::ranges::any_of(
      operands, [&](const Layout& tensor) { return tensor.dtype != operands[0].dtype; });
  return std::ranges::any_of(operands.first(operands.size() - 1), [&](const Layout& tensor) {
    return tensor.numel() > 0 && tensor.contiguous() && (!mixed || tensor.dtype == kFloat);
  });
}

void sgdOptionsAgree(const Call& call) {
  constexpr float kNearlyZero = 1e-6;
  const auto option = [&](size_t i) { return float(call.arguments[i].word.real); };
  const float decay = option(4), momentum = option(5), rate = option(6), dampening = option(7);
  require(!(decay < 0 || momentum < 0 || rate < 0), kRefused, "an option is negative");
  require(!call.arguments[8].word.integer || (momentum > 0 && std::abs(dampening) < kNearlyZero),
          kRefused, "Nesterov needs momentum and no dampening");
  require(call.arguments[2].tensors.empty() == (momentum < kNearlyZero), kRefused,
          "momentum and its buffers go together");
}

// Phase one flattens the members, so its copy back fails, unnoticed, for one of a higher rank.
bool sgdCopiesBack(const Layout& member) { return member.rank() <= 1 || member.numel() == 1; }

void sgdListsAgree(const Call& call) {
  const auto& weights = call.arguments[0].tensors;
  for (const size_t list : {0, 1, 2}) {
    const auto& members = call.arguments[list].tensors;
    require(members.size() == weights.size() || (list == 2 && members.empty()), kRefused,
            "the lists differ in length");
    for (size_t i = 0; i < members.size(); ++i) {
      require(members[i] != Argument::kAbsent, kNullPointer, "member ", i, " is null");
      const Layout& member = call.tensors[members[i]];
      require(
          member.dtype == call.tensors[0].dtype && member.shape == call.tensors[weights[i]].shape,
          kRefused, "member ", i, " differs in dtype or shape");
      // Gradients change only where there is a scale.
      const bool updated = list != 1 || call.arguments[3].present;
      require(!updated || member.contiguous() || sgdCopiesBack(member), kRefused, "member ", i,
              " must be contiguous: a card would update only a copy");
    }
  }
}

bool sgdCopiesOntoItself(const Call& call) {
  const std::span members(call.tensors.data(),
                          call.tensors.size() - call.arguments[3].tensors.size());
  return std::ranges::any_of(members, [](const Layout& member) {
    return member.numel() > 0 && member.contiguous() && sgdCopiesBack(member);
  });
}

}  // namespace

ACLNN(AmpUpdateScale,
      takes({FLOATS, I32, FLOATS, FLOATS, I32})
          .rank(0, 1)
          .check(scaleUpdateFits)
          .since(kCann91)
          .generated(),
      [](In scale, In tracker, In found, double growth, double backoff, int64_t interval, Out,
         Out) {
        Tensor new_scale = scale.clone(), new_tracker = tracker.clone();
        at::_amp_update_scale_(new_scale, new_tracker, found, growth, backoff, interval);
        return std::tuple(new_scale, new_tracker);
      });

// The step counts those already taken, so the first is 0, where torch's is 1.
ACLNN(ApplyAdamWV2,
      takes({FLOATS, FLOATS, FLOATS, FLOATS, FLOATS, F32 | I64})
          .dense({5})
          .check(adamStateAgrees)
          .once(adamUpdatesInPlace),
      [](InOut weight, InOut mean, InOut square, OptInOut largest, In given, In taken, float rate,
         float beta1, float beta2, float decay, float eps, bool amsgrad, bool maximize) {
        const Tensor grad = maximize ? -given : given;
        const double step = taken.item<double>() + 1;
        weight.mul_(1 - double{rate} * decay);
        mean.lerp_(grad, 1 - beta1);
        square.mul_(beta2).addcmul_(grad, grad, 1 - beta2);
        if (amsgrad) largest.clamp_min_(square);
        const Tensor spread =
            ((amsgrad ? In(largest) : In(square)) / (1 - std::pow(beta2, step))).sqrt_().add_(eps);
        weight.addcdiv_(mean, spread, -rate / (1 - std::pow(beta1, step)));
      });
ACLNN(FusedSgd,
      takes({FLOATS})
          .since(kCann91)
          .check(sgdOptionsAgree)
          .check(sgdListsAgree)
          .once(sgdCopiesOntoItself),
      [](InOutList weights, InOutList grads, OptInOutList buffers, Opt scale, float decay,
         float momentum, float rate, float dampening, bool nesterov, bool maximize, bool first) {
        at::_fused_sgd_(weights, grads, buffers, decay, momentum, double{rate}, dampening, nesterov,
                        maximize, first, scale);
      });

// The powers are those of the step before.
LEGACY(ApplyAdamW, "amsgrad maximize", takes({FLOATS}),
       [](In weight, In mean, In square, In power1, In power2, In rate, In decay, In beta1,
          In beta2, In eps, In given, Opt, Out, Out, Out, bool amsgrad, bool maximize) {
         require(!amsgrad, kNotEmulated, "an A2 has no amsgrad here");
         const Tensor grad = maximize ? -given : given;
         const Tensor new_mean = grad.lerp(mean, beta1),
                      new_square = grad.square().lerp(square, beta2);
         const Tensor spread = (new_square / (1 - power2 * beta2)).sqrt() + eps;
         return std::tuple(
             weight * (1 - rate * decay) - rate / (1 - power1 * beta1) * new_mean / spread,
             new_mean, new_square);
       });
// BERT's Adam, which corrects no bias. The largest norm only switches the clipping to norm 1 on.
LEGACY(ApplyAdamV2, "adam_mode", takes({F16 | F32}),
       [](In weight, In mean, In square, In rate, In beta1, In beta2, In eps, In given,
          In largest_norm, In norm, In decay, Opt step_size, Out, Out, Out, Text mode) {
         const bool mbart = mode == "mbart_adam";
         const bool clips = !mbart && largest_norm.item<double>() > 0 && norm.item<double>() > 1;
         const Tensor grad = clips ? given / norm : given;
         const Tensor new_mean = grad.lerp(mean, beta1),
                      new_square = grad.square().lerp(square, beta2);
         const Tensor step =
             (mbart ? step_size.value_or(rate) : rate) * new_mean / (new_square.sqrt() + eps);
         return std::tuple(weight * (1 - rate * decay) - step, new_mean, new_square);
       });

}  // namespace emulator
