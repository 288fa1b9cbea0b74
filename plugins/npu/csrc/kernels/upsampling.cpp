// Interpolation. A scale that the caller left out is 0 or -1, as torch_npu passes it.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "kernel.h"

namespace npu {
namespace {

// The argument names by number of spatial dimensions, less one.
constexpr const char* kNearest[] = {"self output_size scales", "self output_size scales_h scales_w",
                                    "self output_size scales_d scales_h scales_w"};
constexpr const char* kNearestBackward[] = {
    "grad_output output_size input_size scales",
    "grad_output output_size input_size scales_h scales_w",
    "grad_output output_size input_size scales_d scales_h scales_w"};
constexpr const char* kSmooth[] = {"self output_size align_corners scales",
                                   "self output_size align_corners scales_h scales_w",
                                   "self output_size align_corners scales_d scales_h scales_w"};
constexpr const char* kSmoothBackward[] = {
    "grad_output output_size input_size align_corners scales",
    "grad_output output_size input_size align_corners scales_h scales_w",
    "grad_output output_size input_size align_corners scales_d scales_h scales_w"};

// The sizes and scales of the forward operator, also in a call of its gradient.
struct Resizing {
  explicit Resizing(const Plan& plan)
      : from(plan.argument(0).tensor().sizes), to(plan.out().sizes) {
    int first_scale = plan.argument_count() - (from.size() - 2);
    if (plan.argument(2).size()) std::swap(from, to);
    const dh_value& before = plan.argument(first_scale - 1).raw();
    bool aligns_corners = before.kind == DH_BOOLEAN && before.integer;
    for (int axis = 2; axis < from.size(); ++axis) {
      double scale = scales[axis - 2] = plan.argument(first_scale + axis - 2).real();
      needs_scales |=
          !aligns_corners && scale > 0 && float(1 / scale) != float(from[axis]) / to[axis];
    }
  }

  Dims from, to;
  double scales[3] = {};
  bool needs_scales = false;  // the sizes alone would give another result
};

// Outside these bounds, one operator or another drops the scales without a word.
void decline_unheeded_scales(const Plan& plan, const Resizing& resizing) {
  if (!resizing.needs_scales) return;
  bool heeded = plan.out().is(kCoreFloats);
  for (int axis = 2; axis < resizing.from.size(); ++axis) {
    int64_t from = resizing.from[axis], to = resizing.to[axis];
    double scale = resizing.scales[axis - 2];
    heeded &=
        scale >= 0.02 && scale <= 100 && int64_t(from * scale) == to && (from != to || scale == 1);
  }
  decline_if(!heeded, "CANN would ignore the scales");
}

void resize(Plan& plan) {
  decline_unheeded_scales(plan, Resizing(plan));
  in_schema_order(plan);
}

void resize_or_negative(Plan& plan) {
  decline_unheeded_scales(plan, Resizing(plan));
  in_schema_order_or_negative(plan);
}

// These heed any scale, except on an axis that keeps its size.
void resize_antialiased(Plan& plan) {
  Resizing resizing(plan);
  for (int axis : {2, 3}) {
    double scale = resizing.scales[axis - 2];
    decline_if(resizing.needs_scales && resizing.from[axis] == resizing.to[axis] && scale > 0 &&
                   scale != 1,
               "CANN would ignore the scales");
  }
  in_schema_order(plan);
}

// These take their scales as floats, which CANN 8.5 rounds further to six digits. The least change
// in the reciprocal can pick the wrong neighbour.
void resize_by_floats(Plan& plan) {
  Resizing resizing(plan);
  for (double scale : resizing.scales) {
    if (scale <= 0) continue;
    double received = float(scale);
    if (cann_release() < Release{9, 0}) {
      char text[64];
      std::snprintf(text, sizeof text, resizing.from.size() == 3 ? "%g" : "%f", received);
      received = std::atof(text);
    }
    decline_if(float(1 / received) != float(1 / scale), "CANN would round the scales");
  }
  resize_or_negative(plan);
}

void nearest2d_backward(Plan& plan) {
  if (Resizing resizing(plan); resizing.needs_scales && cann_release() < Release{9, 0}) {
    for (const Dims& sizes : {resizing.from, resizing.to}) {
      decline_if(sizes[2] < 8 || sizes[3] < 16 || sizes[1] > 6 * sizes[2] * sizes[3],
                 "CANN 8.5 would ignore the scales of so small an image");
    }
  }
  resize_or_negative(plan);
}

void linear1d_backward(Plan& plan) {
  Resizing resizing(plan);
  decline_if(resizing.needs_scales && resizing.to[2] >= 1'000'000,
             "CANN would ignore the scale of so long a signal");
  resize(plan);
}

using Body = void (*)(Plan&);

template <Parameter... Scales>
Kernel nearest(const char* op, const char* name, Dtypes dtypes, Body body = resize) {
  constexpr int kCount = sizeof...(Scales);
  return {op, kNearest[kCount - 1], kStrided, body,
          aclnn<In, Ints, Scales..., Out>(name, dtypes, kCount + 2)};
}

template <Parameter... Scales>
Kernel nearest_backward(const char* op, const char* name, Dtypes dtypes, Body body = resize) {
  constexpr int kCount = sizeof...(Scales);
  return {op, kNearestBackward[kCount - 1], kStrided, body,
          aclnn<In, Ints, Ints, Scales..., Out>(name, dtypes, kCount + 2)};
}

template <Parameter... Scales>
Kernel smooth(const char* op, const char* name, Dtypes dtypes, Body body = resize) {
  constexpr int kCount = sizeof...(Scales);
  return {op, kSmooth[kCount - 1], kStrided, body,
          aclnn<In, Ints, Flag, Scales..., Out>(name, dtypes, kCount + 2)};
}

template <Parameter... Scales>
Kernel smooth_backward(const char* op, const char* name, Dtypes dtypes, Body body = resize) {
  constexpr int kCount = sizeof...(Scales);
  return {op, kSmoothBackward[kCount - 1], kStrided, body,
          aclnn<In, Ints, Ints, Flag, Scales..., Out>(name, dtypes, kCount + 2)};
}

const Kernels kernels{
    nearest<Float>("aten::upsample_nearest1d", "UpsampleNearest1dV2", kFloats | kU8,
                   resize_by_floats),
    nearest<Float, Float>("aten::upsample_nearest2d", "UpsampleNearest2dV2", kFloats | kU8,
                          resize_by_floats),
    nearest<Double, Double, Double>("aten::upsample_nearest3d", "UpsampleNearest3d", kFloats),
    nearest_backward<Double>("aten::upsample_nearest1d_backward", "UpsampleNearest1dBackward",
                             kFloats, resize_or_negative),
    nearest_backward<Double, Double>("aten::upsample_nearest2d_backward",
                                     "UpsampleNearest2dBackward", kCoreFloats, nearest2d_backward),
    nearest_backward<Double, Double, Double>("aten::upsample_nearest3d_backward",
                                             "UpsampleNearest3dBackward", kFloats),

    nearest<Double>("aten::_upsample_nearest_exact1d", "UpsampleNearestExact1d", kCoreFloats),
    nearest<Double, Double>("aten::_upsample_nearest_exact2d", "UpsampleNearestExact2d",
                            kCoreFloats),
    nearest<Double, Double, Double>("aten::_upsample_nearest_exact3d", "UpsampleNearestExact3d",
                                    kCoreFloats),
    nearest_backward<Double>("aten::_upsample_nearest_exact1d_backward",
                             "UpsampleNearestExact1dBackward", kCoreFloats),
    nearest_backward<Double, Double>("aten::_upsample_nearest_exact2d_backward",
                                     "UpsampleNearestExact2dBackward", kCoreFloats),
    nearest_backward<Double, Double, Double>("aten::_upsample_nearest_exact3d_backward",
                                             "UpsampleNearestExact3dBackward", kCoreFloats),

    smooth<Double>("aten::upsample_linear1d", "UpsampleLinear1d", kCoreFloats, resize_or_negative),
    smooth<Double, Double>("aten::upsample_bilinear2d", "UpsampleBilinear2d", kCoreFloats),
    smooth<Double, Double>("aten::upsample_bicubic2d", "UpsampleBicubic2d", kCoreFloats),
    smooth<Double, Double>("aten::_upsample_bilinear2d_aa", "UpsampleBilinear2dAA", kCoreFloats,
                           resize_antialiased),
    smooth<Double, Double>("aten::_upsample_bicubic2d_aa", "UpsampleBicubic2dAA", kCoreFloats,
                           resize_antialiased),
    smooth<Double, Double, Double>("aten::upsample_trilinear3d", "UpsampleTrilinear3d", kFloats),
    smooth_backward<Double>("aten::upsample_linear1d_backward", "UpsampleLinear1dBackward",
                            kCoreFloats, linear1d_backward),
    smooth_backward<Double, Double>("aten::upsample_bilinear2d_backward",
                                    "UpsampleBilinear2dBackwardV2", kCoreFloats),
    smooth_backward<Double, Double>("aten::upsample_bicubic2d_backward",
                                    "UpsampleBicubic2dBackward", kCoreFloats),
    smooth_backward<Double, Double>("aten::_upsample_bilinear2d_aa_backward",
                                    "UpsampleBilinear2dAABackward", kCoreFloats,
                                    resize_antialiased),
    smooth_backward<Double, Double>("aten::_upsample_bicubic2d_aa_backward",
                                    "UpsampleBicubic2dAAGrad", kCoreFloats, resize_antialiased),
    smooth_backward<Double, Double, Double>("aten::upsample_trilinear3d_backward",
                                            "UpsampleTrilinear3dBackward", kFloats),
};

}  // namespace
}  // namespace npu
