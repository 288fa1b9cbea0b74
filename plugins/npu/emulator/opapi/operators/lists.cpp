// Operators on lists of tensors, and optimiser steps.
#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <ATen/ops/_amp_update_scale.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/abs.h>
#include <ATen/ops/acos.h>
#include <ATen/ops/addcdiv.h>
#include <ATen/ops/addcmul.h>
#include <ATen/ops/asin.h>
#include <ATen/ops/atan.h>
#include <ATen/ops/clamp_max.h>
#include <ATen/ops/clamp_min.h>
#include <ATen/ops/cos.h>
#include <ATen/ops/cosh.h>
#include <ATen/ops/div.h>
#include <ATen/ops/erf.h>
#include <ATen/ops/erfc.h>
#include <ATen/ops/exp.h>
#include <ATen/ops/expm1.h>
#include <ATen/ops/log.h>
#include <ATen/ops/log10.h>
#include <ATen/ops/log1p.h>
#include <ATen/ops/log2.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/neg.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/reciprocal.h>
#include <ATen/ops/sigmoid.h>
#include <ATen/ops/sign.h>
#include <ATen/ops/sin.h>
#include <ATen/ops/sinh.h>
#include <ATen/ops/sqrt.h>
#include <ATen/ops/tan.h>
#include <ATen/ops/tanh.h>

#include "opapi/kernel.h"
#include "opapi/legacy_operators.h"

namespace emulator {
namespace {

constexpr Limits lists(std::initializer_list<Dtypes> sets) {
  return takes(sets).check(parallelLists);
}

Tensors map(List list, c10::function_ref<Tensor(size_t)> function) {
  Tensors results;
  for (size_t i = 0; i < list.size(); ++i) results.push_back(function(i));
  return results;
}

template <Tensor (*function)(In)>
Tensors each(List x, OutList) {
  return map(x, [&](size_t i) { return function(x[i]); });
}

template <Tensor (*function)(In, In)>
Tensors withList(List a, List b, OutList) {
  return map(a, [&](size_t i) { return function(a[i], b[i]); });
}

template <Tensor (*function)(In, Scalar)>
Tensors eachWithScalar(List a, Scalar b, OutList) {
  return map(a, [&](size_t i) { return function(a[i], b); });
}

template <Tensor (*function)(In, Scalar)>
Tensors withScalars(List a, Scalars b, OutList) {
  return map(a, [&](size_t i) { return function(a[i], b[i]); });
}

using Ternary = Tensor (*)(In, In, In, Scalar);

template <Ternary function>
Tensors scaled(List x, List a, List b, Scalar value, OutList) {
  return map(x, [&](size_t i) { return function(x[i], a[i], b[i], value); });
}

template <Ternary function>
Tensors scaledEach(List x, List a, List b, In values, OutList) {
  return map(x, [&](size_t i) { return function(x[i], a[i], b[i], values[i].item()); });
}

Tensor plus(In a, Scalar b) { return a.add(b); }
Tensor minus(In a, Scalar b) { return a.sub(b); }

Tensor rounded(In x, int64_t mode) {
  switch (mode) {
    case 1:
      return x.round();
    case 2:
      return x.floor();
    case 3:
      return x.ceil();
    case 5:
      return x.trunc();
    case 7:
      return x.frac();
    default:
      fail(kUnsupported, "rounding mode ", mode, " is not emulated");
  }
}

}  // namespace

ACLNN(ForeachAbs, lists({FLOATS}).generated(), each<at::abs>);
ACLNN(ForeachAcos, lists({FLOATS}).generated(), each<at::acos>);
ACLNN(ForeachAsin, lists({FLOATS}).generated(), each<at::asin>);
ACLNN(ForeachAtan, lists({FLOATS}).generated(), each<at::atan>);
ACLNN(ForeachCos, lists({FLOATS}).generated(), each<at::cos>);
ACLNN(ForeachCosh, lists({FLOATS}).generated(), each<at::cosh>);
ACLNN(ForeachErf, lists({FLOATS}).generated(), each<at::erf>);
ACLNN(ForeachErfc, lists({FLOATS}).generated(), each<at::erfc>);
ACLNN(ForeachExp, lists({FLOATS | BYTES | I16}).generated(), each<at::exp>);
ACLNN(ForeachExpm1, lists({FLOATS | BYTES | I16}).generated(), each<at::expm1>);
ACLNN(ForeachLog, lists({FLOATS}).generated(), each<at::log>);
ACLNN(ForeachLog10, lists({FLOATS}).generated(), each<at::log10>);
ACLNN(ForeachLog1p, lists({FLOATS}).generated(), each<at::log1p>);
ACLNN(ForeachLog2, lists({FLOATS}).generated(), each<at::log2>);
ACLNN(ForeachNeg, lists({FLOATS | BYTES | I16 | I32}).generated(), each<at::neg>);
ACLNN(ForeachReciprocal, lists({FLOATS}).generated(), each<at::reciprocal>);
ACLNN(ForeachSigmoid, lists({FLOATS}).generated(), each<at::sigmoid>);
ACLNN(ForeachSign, lists({FLOATS | INDEX | I8}).generated(), each<at::sign>);
ACLNN(ForeachSin, lists({FLOATS}).generated(), each<at::sin>);
ACLNN(ForeachSinh, lists({FLOATS}).generated(), each<at::sinh>);
ACLNN(ForeachSqrt, lists({FLOATS}).generated(), each<at::sqrt>);
ACLNN(ForeachTan, lists({FLOATS}).generated(), each<at::tan>);
ACLNN(ForeachTanh, lists({FLOATS}).generated(), each<at::tanh>);
ACLNN(ForeachAddListV2, lists({FLOATS | BYTES | I16 | I32}),
      [](List a, List b, Scalar alpha, OutList) {
        return map(a, [&](size_t i) { return a[i].add(b[i], alpha); });
      });
ACLNN(ForeachAddScalarV2, lists({FLOATS | BYTES | I16 | I32}).dense({1}), eachWithScalar<plus>);
ACLNN(ForeachAddScalarList, lists({FLOATS | I32}).generated(), withScalars<plus>);
ACLNN(ForeachSubListV2, lists({FLOATS | I32}).dense({2}),
      [](List a, List b, Scalar alpha, OutList) {
        return map(a, [&](size_t i) { return a[i].sub(b[i], alpha); });
      });
ACLNN(ForeachSubScalarV2, lists({FLOATS | I32}).dense({1}), eachWithScalar<minus>);
ACLNN(ForeachSubScalarList, lists({FLOATS | I32}).generated(), withScalars<minus>);
ACLNN(ForeachMulList, lists({FLOATS | BYTES | I16 | I32}).generated(), withList<at::mul>);
ACLNN(ForeachMulScalarV2, lists({FLOATS | I32}).dense({1}), eachWithScalar<at::mul>);
ACLNN(ForeachMulScalarList, lists({FLOATS | I32}).generated(), withScalars<at::mul>);
ACLNN(ForeachDivList, lists({FLOATS}).generated(), withList<at::div>);
ACLNN(ForeachDivScalarV2, lists({FLOATS}), eachWithScalar<at::div>);
ACLNN(ForeachDivScalarList, lists({FLOATS}).generated(), withScalars<at::div>);
ACLNN(ForeachMaximumList, lists({FLOATS | I32}).generated(), withList<at::clamp_min>);
ACLNN(ForeachMaximumScalarV2, lists({FLOATS | I32}).dense({1}), eachWithScalar<at::clamp_min>);
ACLNN(ForeachMaximumScalarList, lists({FLOATS | I32}).generated(), withScalars<at::clamp_min>);
ACLNN(ForeachMinimumList, lists({FLOATS | I32}).generated(), withList<at::clamp_max>);
ACLNN(ForeachMinimumScalarV2, lists({FLOATS | I32}).dense({1}), eachWithScalar<at::clamp_max>);
ACLNN(ForeachMinimumScalarList, lists({FLOATS | I32}).generated(), withScalars<at::clamp_max>);
ACLNN(ForeachPowList, lists({FLOATS | I32}).generated(), withList<at::pow>);
ACLNN(ForeachPowScalarV2, lists({FLOATS}).dense({1}), eachWithScalar<at::pow>);
ACLNN(ForeachPowScalarList, lists({FLOATS | I32}).generated(), withScalars<at::pow>);
ACLNN(ForeachPowScalarAndTensor, lists({FLOATS | I32}).generated(),
      [](Scalar base, List x, OutList) {
        return map(x, [&](size_t i) { return at::pow(base, x[i]); });
      });
ACLNN(ForeachAddcmulScalarV2, lists({FLOATS | I32}).dense({3}), scaled<at::addcmul>);
ACLNN(ForeachAddcdivScalarV2, lists({FLOATS}).dense({3}), scaled<at::addcdiv>);
ACLNN(ForeachAddcmulScalarList, lists({FLOATS | I32}).generated(), scaledEach<at::addcmul>);
ACLNN(ForeachAddcdivScalarList, lists({FLOATS}).generated(), scaledEach<at::addcdiv>);
ACLNN(ForeachLerpList, lists({FLOATS}).generated(), [](List a, List b, List weight, OutList) {
  return map(a, [&](size_t i) { return a[i].lerp(b[i], weight[i]); });
});
ACLNN(ForeachLerpScalar, lists({FLOATS}).generated(), [](List a, List b, Scalar weight, OutList) {
  return map(a, [&](size_t i) { return a[i].lerp(b[i], weight); });
});
ACLNN(ForeachRoundOffNumberV2, lists({FLOATS | I16}).dense({1}), [](List x, Scalar mode, OutList) {
  return map(x, [&](size_t i) { return rounded(x[i], mode.toLong()); });
});
ACLNN(ForeachCopy, moves({REALS | U16 | U32 | BOOL}).generated(),
      [](List x, OutList) { return x; });
ACLNN(ForeachZeroInplace, lists({FLOATS | I16 | I32}).exact().generated(), [](InOutList x) {
  for (In member : x) member.zero_();
});
ACLNN(ForeachNorm, takes({FLOATS}).generated(), [](List x, Scalar p, OutList out) {
  require(p.toDouble() == 1 || p.toDouble() == 2, kRefused, "only the 1-norm and the 2-norm exist");
  return map(x, [&](size_t i) { return x[i].norm(p).reshape_as(out.at(i)); });
});

ACLNN(ForeachNonFiniteCheckAndUnscale, takes({FLOATS, F32}).generated(),
      [](InOutList grads, InOut found, In inverse_scale) {
        at::_amp_foreach_non_finite_check_and_unscale_(grads, found, inverse_scale);
      });
ACLNN(AmpUpdateScale,
      takes({FLOATS, I32, FLOATS, FLOATS, I32}).rank(0, 1).since(kCann91).generated(),
      [](In scale, In tracker, In found, double growth, double backoff, int64_t interval, Out,
         Out) {
        Tensor new_scale = scale.clone(), new_tracker = tracker.clone();
        at::_amp_update_scale_(new_scale, new_tracker, found, growth, backoff, interval);
        return std::tuple(new_scale, new_tracker);
      });

// The step counts those already taken, so the first is 0, where torch's is 1.
ACLNN(ApplyAdamWV2, takes({FLOATS, FLOATS, FLOATS, FLOATS, FLOATS, F32 | I64}).dense({5}),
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
ACLNN(FusedSgd, takes({FLOATS}).since(kCann91),
      [](InOutList weights, InOutList grads, OptInOutList buffers, Opt scale, float decay,
         float momentum, float rate, float dampening, bool nesterov, bool maximize, bool first) {
        at::_fused_sgd_(weights, grads, buffers, decay, momentum, double{rate}, dampening, nesterov,
                        maximize, first, scale);
      });

// The powers are those of the step before.
const Operator& applyAdamW() {
  static constexpr auto kKernel = +[](In weight, In mean, In square, In power1, In power2, In rate,
                                      In decay, In beta1, In beta2, In eps, In given, Opt, Out, Out,
                                      Out, bool amsgrad, bool maximize) {
    require(!amsgrad, kUnsupported, "an A2 has no amsgrad here");
    const Tensor grad = maximize ? -given : given;
    const Tensor new_mean = grad.lerp(mean, beta1), new_square = grad.square().lerp(square, beta2);
    const Tensor spread = (new_square / (1 - power2 * beta2)).sqrt() + eps;
    return std::tuple(weight * (1 - rate * decay) - rate / (1 - power1 * beta1) * new_mean / spread,
                      new_mean, new_square);
  };
  using Kernel = Signature<decltype(kKernel)>;
  static constexpr Limits kLimits = takes({FLOATS});
  static constexpr Operator kOperator{"ApplyAdamW", "ApplyAdamWCompile", Kernel::kParameters,
                                      kLimits,      runKernel,           Kernel::invoke,
                                      &kKernel};
  return kOperator;
}

}  // namespace emulator
