// Interpolation. A scale that the caller left out is 0 or -1, as torch_npu passes it.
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

using Body = void (*)(Plan&);
constexpr Body kNegative = in_schema_order_or_negative;

template <Parameter... Scales>
Kernel nearest(const char* op, const char* name, Dtypes dtypes, Body body = in_schema_order) {
  constexpr int kCount = sizeof...(Scales);
  return {op, kNearest[kCount - 1], kStrided, body,
          aclnn<In, Ints, Scales..., Out>(name, dtypes, kCount + 2)};
}

template <Parameter... Scales>
Kernel nearest_backward(const char* op, const char* name, Dtypes dtypes,
                        Body body = in_schema_order) {
  constexpr int kCount = sizeof...(Scales);
  return {op, kNearestBackward[kCount - 1], kStrided, body,
          aclnn<In, Ints, Ints, Scales..., Out>(name, dtypes, kCount + 2)};
}

template <Parameter... Scales>
Kernel smooth(const char* op, const char* name, Dtypes dtypes, Body body = in_schema_order) {
  constexpr int kCount = sizeof...(Scales);
  return {op, kSmooth[kCount - 1], kStrided, body,
          aclnn<In, Ints, Flag, Scales..., Out>(name, dtypes, kCount + 2)};
}

template <Parameter... Scales>
Kernel smooth_backward(const char* op, const char* name, Dtypes dtypes) {
  constexpr int kCount = sizeof...(Scales);
  return {op, kSmoothBackward[kCount - 1], kStrided,
          aclnn<In, Ints, Ints, Flag, Scales..., Out>(name, dtypes, kCount + 2)};
}

const Kernels kernels{
    nearest<Float>("aten::upsample_nearest1d", "UpsampleNearest1dV2", kFloats | kU8, kNegative),
    nearest<Float, Float>("aten::upsample_nearest2d", "UpsampleNearest2dV2", kFloats | kU8,
                          kNegative),
    nearest<Double, Double, Double>("aten::upsample_nearest3d", "UpsampleNearest3d", kFloats),
    nearest_backward<Double>("aten::upsample_nearest1d_backward", "UpsampleNearest1dBackward",
                             kFloats, kNegative),
    nearest_backward<Double, Double>("aten::upsample_nearest2d_backward",
                                     "UpsampleNearest2dBackward", kCoreFloats, kNegative),
    nearest_backward<Double, Double, Double>("aten::upsample_nearest3d_backward",
                                             "UpsampleNearest3dBackward", kFloats),

    nearest<Double>("aten::_upsample_nearest_exact1d", "UpsampleNearestExact1d", kCoreFloats | kU8),
    nearest<Double, Double>("aten::_upsample_nearest_exact2d", "UpsampleNearestExact2d",
                            kCoreFloats | kU8),
    nearest<Double, Double, Double>("aten::_upsample_nearest_exact3d", "UpsampleNearestExact3d",
                                    kCoreFloats),
    nearest_backward<Double>("aten::_upsample_nearest_exact1d_backward",
                             "UpsampleNearestExact1dBackward", kCoreFloats),
    nearest_backward<Double, Double>("aten::_upsample_nearest_exact2d_backward",
                                     "UpsampleNearestExact2dBackward", kCoreFloats),
    nearest_backward<Double, Double, Double>("aten::_upsample_nearest_exact3d_backward",
                                             "UpsampleNearestExact3dBackward", kCoreFloats),

    smooth<Double>("aten::upsample_linear1d", "UpsampleLinear1d", kCoreFloats, kNegative),
    smooth<Double, Double>("aten::upsample_bilinear2d", "UpsampleBilinear2d", kFloats),
    smooth<Double, Double>("aten::upsample_bicubic2d", "UpsampleBicubic2d", kCoreFloats),
    smooth<Double, Double>("aten::_upsample_bilinear2d_aa", "UpsampleBilinear2dAA", kCoreFloats),
    smooth<Double, Double>("aten::_upsample_bicubic2d_aa", "UpsampleBicubic2dAA", kCoreFloats),
    smooth<Double, Double, Double>("aten::upsample_trilinear3d", "UpsampleTrilinear3d", kFloats),
    smooth_backward<Double>("aten::upsample_linear1d_backward", "UpsampleLinear1dBackward",
                            kCoreFloats),
    smooth_backward<Double, Double>("aten::upsample_bilinear2d_backward",
                                    "UpsampleBilinear2dBackwardV2", kCoreFloats),
    smooth_backward<Double, Double>("aten::upsample_bicubic2d_backward",
                                    "UpsampleBicubic2dBackward", kCoreFloats),
    smooth_backward<Double, Double>("aten::_upsample_bilinear2d_aa_backward",
                                    "UpsampleBilinear2dAABackward", kCoreFloats),
    smooth_backward<Double, Double>("aten::_upsample_bicubic2d_aa_backward",
                                    "UpsampleBicubic2dAAGrad", kCoreFloats),
    smooth_backward<Double, Double, Double>("aten::upsample_trilinear3d_backward",
                                            "UpsampleTrilinear3dBackward", kFloats),
};

}  // namespace
}  // namespace npu
