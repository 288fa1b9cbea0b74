// Upsampling and its gradients. Several of CANN's routes drop the caller's scales without a word,
// and work from the sizes.
#include <cstdio>

#include <ATen/ops/_upsample_bicubic2d_aa.h>
#include <ATen/ops/_upsample_bicubic2d_aa_backward.h>
#include <ATen/ops/_upsample_bilinear2d_aa.h>
#include <ATen/ops/_upsample_bilinear2d_aa_backward.h>
#include <ATen/ops/_upsample_nearest_exact1d.h>
#include <ATen/ops/_upsample_nearest_exact1d_backward.h>
#include <ATen/ops/_upsample_nearest_exact2d.h>
#include <ATen/ops/_upsample_nearest_exact2d_backward.h>
#include <ATen/ops/_upsample_nearest_exact3d.h>
#include <ATen/ops/_upsample_nearest_exact3d_backward.h>
#include <ATen/ops/upsample_bicubic2d.h>
#include <ATen/ops/upsample_bicubic2d_backward.h>
#include <ATen/ops/upsample_bilinear2d.h>
#include <ATen/ops/upsample_bilinear2d_backward.h>
#include <ATen/ops/upsample_linear1d.h>
#include <ATen/ops/upsample_linear1d_backward.h>
#include <ATen/ops/upsample_nearest1d.h>
#include <ATen/ops/upsample_nearest1d_backward.h>
#include <ATen/ops/upsample_nearest2d.h>
#include <ATen/ops/upsample_nearest2d_backward.h>
#include <ATen/ops/upsample_nearest3d.h>
#include <ATen/ops/upsample_nearest3d_backward.h>
#include <ATen/ops/upsample_trilinear3d.h>
#include <ATen/ops/upsample_trilinear3d_backward.h>

#include "opapi/operators/common.h"

namespace emulator {
namespace {

using Scale = std::optional<double>;

// A scale that is not positive stands for none.
Scale scaleIf(bool heeded, double scale) {
  return heeded && scale > 0 ? Scale(scale) : std::nullopt;
}
Scale given(double scale) { return scaleIf(true, scale); }

bool scaleFits(int64_t from, int64_t to, double scale) { return int64_t(from * scale) == to; }
bool scalesFit(Ints from, Ints to, double h, double w) {
  return scaleFits(from[2], to[0], h) && scaleFits(from[3], to[1], w);
}

// CANN 8.5 prints a float scale and reads it back.
double reprinted(const char* format, float scale) {
  char text[64];
  std::snprintf(text, sizeof text, format, scale);
  return settings.cann < kCann90 ? std::atof(text) : scale;
}

struct ResizedAxis {
  int64_t from, to;
  double scale;

  double zoom() const { return scale > 0 ? scale : double(to) / from; }
  bool fits() const { return scaleFits(from, to, scale); }
};

// Of the forward operator, also for a call of its gradient. The scales come just before the output.
std::vector<ResizedAxis> resizedAxes(const Call& call) {
  const bool backward = call.op->parameters[2].kind == Kind::kIntArray;
  const Shape &from = call.tensors[backward].shape, &to = call.tensors[!backward].shape;
  require(from.size() == to.size(), kRefused, "shapes ", from, " and ", to, " differ in rank");
  const size_t first_scale = call.arguments.size() + 1 - from.size();
  std::vector<ResizedAxis> axes;
  for (size_t axis = 2; axis < from.size(); ++axis) {
    axes.push_back({from[axis], to[axis], call.arguments[first_scale + axis - 2].word.real});
  }
  return axes;
}

template <int most>
bool zoomsPast(const Call& call) {
  return std::ranges::any_of(resizedAxes(call), [](auto axis) { return axis.zoom() > most; });
}

bool shrinksPast50(const Call& call) {
  return std::ranges::any_of(resizedAxes(call), [](auto axis) { return axis.zoom() < 0.02; });
}

template <int most>
void zoomsAtMost(const Call& call) {
  require(!zoomsPast<most>(call), kRefused, "it enlarges at most ", most, " times");
}

void shrinksAtMost50(const Call& call) {
  require(!shrinksPast50(call), kRefused, "it shrinks at most 50 times");
}

void noNegativeScale(const Call& call) {
  for (const ResizedAxis axis : resizedAxes(call)) {
    require(axis.scale >= 0, kRefused, "a scale is negative");
  }
}

void scalesGiveTheSize(const Call& call) {
  for (const auto [from, to, scale] : resizedAxes(call)) {
    require(scale <= 0 || (int64_t(from * (scale - 1e-5)) <= to && to <= from * (scale + 1e-5)),
            kRefused, "the scale does not take ", from, " to ", to);
  }
}

// Here 0 is a scale like any other.
void linearScaleGivesTheSize(const Call& call) {
  const ResizedAxis axis = resizedAxes(call)[0];
  require(axis.scale < 0 || axis.fits(), kRefused, "the scale does not give the size");
}

void resizesSomeBatch(const Call& call) {
  require(call.tensors[0].numel() > 0, kRefused, "the batch is empty");
}

// The route that heeds the scales computes straight into a dense float32 output.
bool bilinearWritesInPlace(const Call& call) {
  const auto axes = resizedAxes(call);
  return only(call.tensors[0].dtype) == F32 && call.tensors[1].contiguous() && axes[0].fits() &&
         axes[1].fits() && !(axes[0].scale == 2 && axes[1].scale == 2) && !shrinksPast50(call) &&
         call.tensors[0].shape != call.tensors[1].shape;
}

bool nearestGradientOnAiCpu(const Call& call) {
  return only(call.tensors[0].dtype) == F16 && resizedAxes(call)[0].scale <= 0;
}

bool trilinearOnAiCpu(const Call& call) {
  return shrinksPast50(call) || (settings.cann >= kCann91 && zoomsPast<50>(call));
}

template <Tensor (*resample)(In, Ints, Scale, Scale, Scale)>
Tensor nearest3d(In x, Ints size, double d, double h, double w, Out) {
  const bool all = std::min({d, h, w}) > 0;
  return resample(x, size, scaleIf(all, d), scaleIf(all, h), scaleIf(all, w));
}

template <Tensor (*gradient)(In, Ints, Ints, Scale, Scale, Scale)>
Tensor nearest3dGradient(In grad, Ints size, Ints input, double d, double h, double w, Out) {
  const bool all = std::min({d, h, w}) > 0;
  return gradient(grad, size, input, scaleIf(all, d), scaleIf(all, h), scaleIf(all, w));
}

// An axis that keeps its size is copied, whatever its scale.
template <Tensor (*resample)(In, Ints, bool, Scale, Scale)>
Tensor smooth2d(In x, Ints size, bool corners, double h, double w, Out) {
  return resample(x, size, corners, scaleIf(x.size(2) != size[0], h),
                  scaleIf(x.size(3) != size[1], w));
}

template <Tensor (*gradient)(In, Ints, Ints, bool, Scale, Scale)>
Tensor smooth2dGradient(In grad, Ints size, Ints input, bool corners, double h, double w, Out) {
  return gradient(grad, size, input, corners, given(h), given(w));
}

constexpr Limits resizes(int axes, Dtypes dtypes) {
  return takes({dtypes}).rank(axes + 2, axes + 2);
}

}  // namespace

ACLNN(UpsampleNearest1d, resizes(1, FLOATS | F64 | U8),
      [](In x, Ints size, Out) { return at::upsample_nearest1d(x, size); });
ACLNN(UpsampleNearest2d, resizes(2, FLOATS | F64 | U8),
      [](In x, Ints size, Out) { return at::upsample_nearest2d(x, size); });
ACLNN(UpsampleNearest1dV2, resizes(1, FLOATS | F64 | U8).check(namedFormat).aiCpu(F64 | U8),
      [](In x, Ints size, float l, Out) {
        const bool heeded = x.scalar_type() == at::kFloat;
        return at::upsample_nearest1d(x, size, scaleIf(heeded, reprinted("%g", l)));
      });
ACLNN(UpsampleNearest2dV2, resizes(2, FLOATS | F64 | U8).check(namedFormat).aiCpu(F64 | U8),
      [](In x, Ints size, float h, float w, Out) {
        const bool heeded = x.scalar_type() == at::kFloat && h > 0 && w > 0;
        return at::upsample_nearest2d(x, size, scaleIf(heeded, reprinted("%f", h)),
                                      scaleIf(heeded, reprinted("%f", w)));
      });
ACLNN(UpsampleNearest3d, resizes(3, FLOATS | F64), nearest3d<at::upsample_nearest3d>);
ACLNN(UpsampleNearest1dBackward, resizes(1, FLOATS | F64).once(nearestGradientOnAiCpu),
      [](In grad, Ints size, Ints input, double l, Out) {
        return at::upsample_nearest1d_backward(grad, size, input,
                                               scaleIf(scaleFits(input[2], size[0], l), l));
      });
ACLNN(UpsampleNearest2dBackward, resizes(2, FLOATS),
      [](In grad, Ints size, Ints input, double h, double w, Out) {
        const bool large = std::min(input[2], size[0]) >= 8 && std::min(input[3], size[1]) >= 16 &&
                           input[1] <= 6 * std::min(input[2] * input[3], size[0] * size[1]);
        const bool heeded = settings.cann >= kCann90 || (large && scalesFit(input, size, h, w));
        return at::upsample_nearest2d_backward(grad, size, input, scaleIf(heeded, h),
                                               scaleIf(heeded, w));
      });
ACLNN(UpsampleNearest3dBackward, resizes(3, FLOATS | F64).once(zoomsPast<50>),
      nearest3dGradient<at::upsample_nearest3d_backward>);

ACLNN(UpsampleNearestExact1d, resizes(1, FLOATS).check(resizesSomeBatch),
      [](In x, Ints size, double l, Out) {
        return at::_upsample_nearest_exact1d(x, size, given(l));
      });
ACLNN(UpsampleNearestExact2d, resizes(2, FLOATS), [](In x, Ints size, double h, double w, Out) {
  return at::_upsample_nearest_exact2d(x, size, scaleIf(x.size(2) != size[0], h),
                                       scaleIf(x.size(3) != size[1], w));
});
ACLNN(UpsampleNearestExact3d, resizes(3, FLOATS).check(scalesGiveTheSize),
      nearest3d<at::_upsample_nearest_exact3d>);
ACLNN(UpsampleNearestExact1dBackward,
      resizes(1, FLOATS).check(noNegativeScale).check(zoomsAtMost<50>).check(resizesSomeBatch),
      [](In grad, Ints size, Ints input, double l, Out) {
        return at::_upsample_nearest_exact1d_backward(grad, size, input, given(l));
      });
ACLNN(UpsampleNearestExact2dBackward,
      resizes(2, FLOATS).check(noNegativeScale).check(zoomsAtMost<50>),
      [](In grad, Ints size, Ints input, double h, double w, Out) {
        return at::_upsample_nearest_exact2d_backward(grad, size, input, given(h), given(w));
      });
ACLNN(UpsampleNearestExact3dBackward, resizes(3, FLOATS).check(zoomsAtMost<50>),
      nearest3dGradient<at::_upsample_nearest_exact3d_backward>);

ACLNN(UpsampleLinear1d, resizes(1, FLOATS).check(linearScaleGivesTheSize),
      [](In x, Ints size, bool corners, double l, Out) {
        return at::upsample_linear1d(x, size, corners, given(l));
      });
ACLNN(UpsampleLinear1dBackward, resizes(1, FLOATS).check([](const Call& call) {
  if (resizedAxes(call)[0].to < 1'000'000) zoomsAtMost<500>(call);
}),
      [](In grad, Ints size, Ints input, bool corners, double l, Out) {
        const bool heeded = size[0] < 1'000'000 && scaleFits(input[2], size[0], l);
        return at::upsample_linear1d_backward(grad, size, input, corners, scaleIf(heeded, l));
      });
// It takes float64 only in NHWC, which no client of torch's sends.
ACLNN(UpsampleBilinear2d,
      resizes(2, FLOATS).check(namedFormat).check(noNegativeScale).once(bilinearWritesInPlace),
      [](In x, Ints size, bool corners, double h, double w, Out) {
        const bool heeded = scalesFit(x.sizes(), size, h, w) && std::min(h, w) >= 0.02;
        return at::upsample_bilinear2d(x, size, corners, scaleIf(heeded, h), scaleIf(heeded, w));
      });
ACLNN(UpsampleBilinear2dBackward, resizes(2, F32 | F16),
      smooth2dGradient<at::upsample_bilinear2d_backward>);
ACLNN(UpsampleBilinear2dBackwardV2, resizes(2, FLOATS),
      [](In grad, Ints size, Ints input, bool corners, double h, double w, Out) {
        const bool heeded = scalesFit(input, size, h, w) && std::max(h, w) <= 100;
        return at::upsample_bilinear2d_backward(grad, size, input, corners, scaleIf(heeded, h),
                                                scaleIf(heeded, w));
      });
ACLNN(UpsampleBilinear2dAA,
      resizes(2, FLOATS).check(noNegativeScale).check(shrinksAtMost50).check(resizesSomeBatch),
      smooth2d<at::_upsample_bilinear2d_aa>);
ACLNN(UpsampleBilinear2dAABackward,
      resizes(2, FLOATS).check(noNegativeScale).check(zoomsAtMost<50>).check(resizesSomeBatch),
      smooth2dGradient<at::_upsample_bilinear2d_aa_backward>);
ACLNN(UpsampleBicubic2d, resizes(2, FLOATS).check(scalesGiveTheSize),
      smooth2d<at::upsample_bicubic2d>);
ACLNN(UpsampleBicubic2dBackward, resizes(2, FLOATS),
      smooth2dGradient<at::upsample_bicubic2d_backward>);
ACLNN(UpsampleBicubic2dAA, resizes(2, FLOATS).check(shrinksAtMost50),
      [](In x, Ints size, bool corners, double h, double w, Out) {
        return at::_upsample_bicubic2d_aa(x, size, corners, given(h), given(w));
      });
ACLNN(UpsampleBicubic2dAAGrad,
      resizes(2, FLOATS).check(noNegativeScale).check(zoomsAtMost<50>).check(resizesSomeBatch),
      smooth2dGradient<at::_upsample_bicubic2d_aa_backward>);
ACLNN(UpsampleTrilinear3d, resizes(3, FLOATS | F64).once(trilinearOnAiCpu),
      [](In x, Ints size, bool corners, double d, double h, double w, Out) {
        const bool all = std::min({d, h, w}) > 0;
        return at::upsample_trilinear3d(x, size, corners, scaleIf(all, d), scaleIf(all, h),
                                        scaleIf(all, w));
      });
ACLNN(UpsampleTrilinear3dBackward, resizes(3, FLOATS | F64).once(zoomsPast<50>),
      [](In grad, Ints size, Ints input, bool corners, double d, double h, double w, Out) {
        const bool all = std::min({d, h, w}) > 0;
        return at::upsample_trilinear3d_backward(grad, size, input, corners, scaleIf(all, d),
                                                 scaleIf(all, h), scaleIf(all, w));
      });

}  // namespace emulator
