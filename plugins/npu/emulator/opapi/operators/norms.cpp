// Normalisation layers and their gradients.
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/native_group_norm.h>
#include <ATen/ops/native_group_norm_backward.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/var_mean.h>

#include "opapi/operators/common.h"

namespace emulator {
namespace {

Shape lastAxes(In x, int64_t count) {
  Shape axes(count);
  std::iota(axes.begin(), axes.end(), x.dim() - count);
  return axes;
}

Shape allButChannels(In x) {
  Shape axes = lastAxes(x, x.dim());
  axes.erase(axes.begin() + 1);
  return axes;
}

Tensor perChannel(In values, In x) {
  Shape shape(x.dim(), 1);
  shape[1] = -1;
  return values.reshape(shape);
}

Tensor orOnes(Opt weight, Ints shape, In like) {
  return weight ? weight->contiguous() : like.new_ones(shape);
}

auto layerNorm(In x, Ints shape, Opt weight, Opt bias, double eps, Out, OptOut, OptOut) {
  return at::native_layer_norm(x, shape, weight, bias, eps);
}

std::tuple<Tensor, Tensor> rmsNorm(In x, In gamma, double eps) {
  const Tensor rstd = (x.square().mean(lastAxes(x, gamma.dim()), true) + eps).rsqrt();
  return {x * rstd * gamma, rstd};
}

template <size_t input, size_t weight>
void normWeightSuits(const Call& call) {
  if (agree::given(call, weight) && call.tensor(weight).dtype != kFloat) {
    agree::inDtype<input, weight>(call);
  }
}

void layerNormRule(const Call& call) {
  normWeightSuits<0, 2>(call);
  normWeightSuits<0, 3>(call);
  agree::inDtype<2, 3>(call);
  agree::withShape(call, {2, 3}, call.arguments[1].integers);
  agree::inShape<0, 5>(call);
}

void layerNormBackwardRule(const Call& call) {
  agree::inDtype<0, 1>(call);
  normWeightSuits<1, 5>(call);
  agree::withShape(call, {5, 6}, call.arguments[2].integers);
  agree::inShape<0, 1, 8>(call);
  agree::inShape<3, 4>(call);
}

// An input of float32 may meet one of half precision, and then all else is float32.
void addLayerNormRule(const Call& call) {
  const Layout &x = call.tensor(0), &gamma = call.tensor(2);
  const DataType other = call.tensor(1).dtype, sum = x.dtype == other ? other : kFloat;
  require(x.dtype == sum || other == sum, kRefused, "the two kinds of half precision do not mix");
  agree::withDtype(call.tensor(7), sum);
  agree::inDtype<4, 7, 10>(call);
  agree::inDtype<2, 3>(call);
  normWeightSuits<7, 2>(call);
  require(x.numel() > 0 && gamma.rank() > 0 && gamma.rank() <= x.rank() &&
              std::equal(gamma.shape.rbegin(), gamma.shape.rend(), x.shape.rbegin()),
          byTiling(call), "gamma must have the last sizes of an input that is not empty");
  Shape statistics = x.shape;
  std::fill(statistics.end() - gamma.rank(), statistics.end(), 1);
  agree::withShape(call, {8, 9}, statistics);
  agree::inShape<0, 1, 7, 10>(call);
  agree::inShape<2, 3>(call);
}

void groupNormRule(const Call& call) {
  const auto number = [&](size_t i) { return call.arguments[i].word.integer; };
  require(call.arguments[7].word.real > 0, kRefused, "eps must be positive");
  agree::inDtype<0, 1, 2, 8, 9, 10>(call);
  agree::inFormat<0, 8>(call);
  agree::withShape(call, {1, 2}, {number(4)});
  agree::withShape(call, {9, 10}, {number(3), number(6)});
}

void groupNormBackwardRule(const Call& call) {
  constexpr int64_t kMostChannels = 240000, kMostInGroup = 8000;
  const int64_t channels = call.arguments[6].word.integer, groups = call.arguments[8].word.integer;
  require(groups > 0 && channels <= kMostChannels && channels / groups <= kMostInGroup, kRefused,
          "there are too many channels: ", channels, " in ", groups, " groups");
  agree::inDtype<0, 1, 2, 3, 4, 10, 11, 12>(call);
}

void batchNormRule(const Call& call) {
  const Layout& x = call.tensor(0);
  if (x.numel() == 0) return;
  if (x.rank() == 5) namedFormat(call);
  agree::inFormat<0, 8>(call);
  agree::inDtype<0, 8>(call);
  agree::withShape(call, {1, 2, 3, 4}, {x.shape[1]});
  if (!call.arguments[5].word.integer) return;
  require(call.arguments[9].present && call.arguments[10].present, kNullPointer,
          "training needs somewhere to save its statistics");
  agree::withShape(call, {9, 10}, {x.shape[1]});
}

// A running statistic that needs no conversion is updated where it lies, and then copied there.
bool updatesRunningStatisticsInPlace(const Call& call) {
  const auto direct = [&](size_t i) {
    return agree::given(call, i) && call.tensor(i).dtype == kFloat && call.tensor(i).contiguous();
  };
  return call.arguments[5].word.integer && (direct(3) || direct(4));
}

void batchNormBackwardRule(const Call& call) {
  if (call.tensor(1).numel() == 0) return;
  agree::inDtype<0, 1, 10>(call);
  agree::inFormat<0, 1, 10>(call);
  agree::inShape<0, 1, 10>(call);
  agree::withShape(call, {2, 3, 4}, {call.tensor(1).shape.at(1)});
}

template <size_t eps>
void rmsEpsIsNotNegative(const Call& call) {
  require(call.arguments[eps].word.real >= 0, byTiling(call), "eps must not be negative");
}

}  // namespace

ACLNN(LayerNorm, takes({FLOATS}).check(layerNormRule), layerNorm);
ACLNN(FastLayerNorm, takes({FLOATS}).since(kCann90), layerNorm);
ACLNN(AddLayerNorm,
      takes({FLOATS, FLOATS, FLOATS, FLOATS, FLOATS, FLOATS, F32, F32, FLOATS})
          .rank(1, 8)
          .generated()
          .check(addLayerNormRule),
      [](In a, In b, In gamma, In beta, Opt bias, double eps, bool with_sum, Out, Out, Out, Out) {
        const Tensor x = bias ? a + b + *bias : a + b;
        return std::tuple_cat(at::native_layer_norm(x, gamma.sizes(), gamma, beta, eps),
                              std::tuple(with_sum ? x : Tensor()));
      });
ACLNN(LayerNormBackward, takes({FLOATS}).check(layerNormBackwardRule),
      [](In grad, In x, Ints shape, In mean, In rstd, Opt weight, Opt, Flags<3> mask, OptOut,
         OptOut, OptOut) {
        return at::native_layer_norm_backward(grad, x, shape, mean.contiguous(), rstd.contiguous(),
                                              orOnes(weight, shape, x), x.new_zeros(shape), mask);
      });
ACLNN(GroupNorm, takes({FLOATS}).rank(2, 8).check(groupNormRule),
      [](In x, Opt weight, Opt bias, int64_t n, int64_t c, int64_t area, int64_t groups, double eps,
         Out, Out, Out) {
        return at::native_group_norm(x.contiguous(), orOnes(weight, c, x),
                                     bias ? bias->contiguous() : bias, n, c, area, groups, eps);
      });
ACLNN(GroupNormBackward, takes({FLOATS}).check(groupNormBackwardRule),
      [](In grad, In x, In mean, In rstd, Opt weight, int64_t n, int64_t c, int64_t area,
         int64_t groups, Flags<3> mask, OptOut, OptOut, OptOut) {
        return at::native_group_norm_backward(grad.contiguous(), x.contiguous(), mean.contiguous(),
                                              rstd.contiguous(), orOnes(weight, c, x), n, c, area,
                                              groups, mask);
      });

// What a card saves as "invstd", and reads back for the gradient, is the batch's biased variance.
// In evaluation it saves nothing.
ACLNN(BatchNorm,
      takes({FLOATS}).rank(2, 8).check(batchNormRule).once(updatesRunningStatisticsInPlace),
      [](In x, Opt weight, Opt bias, OptInOut running_mean, OptInOut running_var, bool training,
         double momentum, double eps, Out, OptOut, OptOut) {
        const auto [y, mean, invstd] = at::native_batch_norm(x, weight, bias, running_mean,
                                                             running_var, training, momentum, eps);
        if (!training) return std::tuple(y, Tensor(), Tensor());
        return std::tuple(y, mean, (invstd.to(at::kDouble).pow(-2) - eps).clamp_min(0));
      });
ACLNN(BatchNormBackward, takes({FLOATS}).rank(2, 8).check(batchNormBackwardRule),
      [](In grad, In x, Opt weight, Opt running_mean, Opt running_var, Opt mean, Opt variance,
         bool training, double eps, Flags<3> mask, OptOut, OptOut, OptOut) {
        const Tensor invstd = training ? (variance.value() + eps).rsqrt() : Tensor();
        return at::native_batch_norm_backward(grad, x, orOnes(weight, x.size(1), x), running_mean,
                                              running_var, training ? mean : std::nullopt, invstd,
                                              training, eps, mask);
      });

// The steps of a batch norm that is synchronised between cards.
ACLNN(BatchNormStats, takes({F32 | F16, F32}), [](In x, double eps, Out, Out) {
  const auto [variance, mean] = at::var_mean(x, allButChannels(x), false);
  return std::tuple(mean, (variance + eps).rsqrt());
});
ACLNN(BatchNormReduce, takes({FLOATS, F32}).rank(0, 4), [](In x, Out, Out) {
  return std::tuple(x.sum(allButChannels(x)), x.square().sum(allButChannels(x)));
});
ACLNN(BatchNormElemt, takes({FLOATS}),
      [](In x, Opt weight, Opt bias, In mean, In invstd, double, Out) {
        const Tensor y =
            (x - perChannel(mean, x)) * perChannel(weight ? invstd * *weight : invstd, x);
        return bias ? y + perChannel(*bias, x) : y;
      });
ACLNN(BatchNormGatherStatsWithCounts, takes({FLOATS}),
      [](In, In means, In invstds, OptInOut running_mean, OptInOut running_var, double momentum,
         double eps, In counts, Out, Out) {
        const Tensor total = counts.sum(), share = (counts / total).unsqueeze(1),
                     mean = (means * share).sum(0);
        const Tensor variance = ((invstds.pow(-2) - eps + (means - mean).square()) * share).sum(0);
        if (running_mean.defined()) running_mean.lerp_(mean, momentum);
        if (running_var.defined()) running_var.lerp_(variance * total / (total - 1), momentum);
        return std::tuple(mean, (variance + eps).rsqrt());
      });
ACLNN(BatchNormReduceBackward, takes({FLOATS}),
      [](In grad, In x, In mean, In invstd, Opt, bool for_input, bool for_weight, bool for_bias,
         OptOut, OptOut, OptOut, OptOut) {
        const Tensor sum = grad.sum(allButChannels(x)),
                     dot = (grad * (x - perChannel(mean, x))).sum(allButChannels(x)), none;
        return std::tuple(for_input ? sum : none, for_input ? dot : none,
                          for_weight ? dot * invstd : none, for_bias ? sum : none);
      });
ACLNN(BatchNormElemtBackward,
      takes({FLOATS, FLOATS, FLOATS, FLOATS, FLOATS, FLOATS, FLOATS, F32 | F16 | I32, FLOATS}),
      [](In grad, In x, In mean, In invstd, Opt weight, In sum, In dot, In counts, Out) {
        const Tensor total = counts.sum();
        const Tensor projection =
            (x - perChannel(mean, x)) * perChannel(invstd.square() * dot / total, x);
        return (grad - perChannel(sum / total, x) - projection) *
               perChannel(weight ? invstd * *weight : invstd, x);
      });

ACLNN(RmsNorm,
      takes({FLOATS, FLOATS, FLOATS, F32})
          .rank(1, 8)
          .generated()
          .check(agree::inDtype<0, 3>)
          .check(normWeightSuits<0, 1>)
          .check(rmsEpsIsNotNegative<2>),
      [](In x, In gamma, double eps, Out, Out) { return rmsNorm(x, gamma, eps); });
ACLNN(GemmaRmsNorm,
      takes({FLOATS, FLOATS, FLOATS, F32})
          .rank(1, 8)
          .generated()
          .check(agree::inDtype<0, 1, 3>)
          .check(rmsEpsIsNotNegative<2>),
      [](In x, In gamma, double eps, Out, Out) { return rmsNorm(x, gamma + 1, eps); });
ACLNN(AddRmsNorm,
      takes({FLOATS, FLOATS, FLOATS, FLOATS, F32, FLOATS})
          .rank(1, 8)
          .generated(kCann85)
          .check(agree::inDtype<0, 1, 2, 4, 6>)
          .check(agree::inShape<0, 1, 4, 6>)
          .check(rmsEpsIsNotNegative<3>),
      [](In a, In b, In gamma, double eps, Out, Out, Out) {
        const Tensor x = a + b;
        return std::tuple_cat(rmsNorm(x, gamma, eps), std::tuple(x));
      });
ACLNN(RmsNormGrad,
      takes({FLOATS, FLOATS, F32, FLOATS, FLOATS, F32})
          .rank(1, 8)
          .generated()
          .check(agree::inDtype<0, 1, 4>)
          .check(normWeightSuits<1, 3>),
      [](In grad, In x, In saved, In gamma, Out, Out) {
        Shape shape = x.sizes().vec();
        std::fill(shape.end() - gamma.dim(), shape.end(), 1);
        const Tensor rstd = saved.reshape(shape), unit = x * rstd, scaled = grad * gamma;
        const Tensor along = (scaled * unit).mean(lastAxes(x, gamma.dim()), true);
        return std::tuple((scaled - unit * along) * rstd, (grad * unit).sum_to_size(gamma.sizes()));
      });

}  // namespace emulator
