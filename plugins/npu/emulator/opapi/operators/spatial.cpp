// Pooling, resampling and their gradients.
#include <ATen/ops/_adaptive_avg_pool2d_backward.h>
#include <ATen/ops/_adaptive_avg_pool3d_backward.h>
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
#include <ATen/ops/adaptive_avg_pool2d.h>
#include <ATen/ops/adaptive_avg_pool3d.h>
#include <ATen/ops/adaptive_max_pool2d.h>
#include <ATen/ops/adaptive_max_pool2d_backward.h>
#include <ATen/ops/adaptive_max_pool3d.h>
#include <ATen/ops/adaptive_max_pool3d_backward.h>
#include <ATen/ops/affine_grid_generator.h>
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/avg_pool2d_backward.h>
#include <ATen/ops/avg_pool3d.h>
#include <ATen/ops/avg_pool3d_backward.h>
#include <ATen/ops/grid_sampler_2d.h>
#include <ATen/ops/grid_sampler_2d_backward.h>
#include <ATen/ops/grid_sampler_3d.h>
#include <ATen/ops/grid_sampler_3d_backward.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/max_pool2d_with_indices_backward.h>
#include <ATen/ops/max_pool3d_with_indices.h>
#include <ATen/ops/max_pool3d_with_indices_backward.h>
#include <ATen/ops/max_unpool2d.h>
#include <ATen/ops/max_unpool3d.h>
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

// Divisors and scales that are not positive stand for none.
template <class T>
std::optional<T> given(T value) {
  return value > 0 ? std::optional(value) : std::nullopt;
}

// What MaxPool2dWithMask gives is no index tensor but an int8 buffer, with a row for each place in
// the window, that only its own gradient reads. Here its first bytes hold the complemented indices.
Shape maskShape(In pooled, Ints kernel) {
  Shape shape = pooled.sizes().vec();
  shape.back() = ((shape.end()[-2] * shape.back() + 15) / 16 + 1) * 32;
  shape.end()[-2] = kernel.front() * kernel.back();
  return shape;
}

Tensor indicesIn(In mask, In pooled) {
  return mask.view(-1).view(at::kInt).narrow(0, 0, pooled.numel()).view_as(pooled);
}

// A window of one element leaves no room for indices, and no choice to record.
bool choosesNothing(Ints kernel) { return kernel.front() * kernel.back() == 1; }

using Scale = std::optional<double>;

template <Tensor (*resample)(In, Ints, bool, Scale, Scale)>
Tensor smooth2d(In x, Ints size, bool corners, double h, double w, Out) {
  return resample(x, size, corners, given(h), given(w));
}

template <Tensor (*gradient)(In, Ints, Ints, bool, Scale, Scale)>
Tensor smooth2dGradient(In grad, Ints size, Ints input, bool corners, double h, double w, Out) {
  return gradient(grad, size, input, corners, given(h), given(w));
}

}  // namespace

ACLNN(AvgPool2d, takes({FLOATS}).rank(0, 4),
      [](In x, Ints kernel, Ints stride, Ints padding, bool ceil, bool count_padding,
         int64_t divisor, Cube, Out) {
        return at::avg_pool2d(x, kernel, stride, padding, ceil, count_padding,
                              divisor ? std::optional(divisor) : std::nullopt);
      });
ACLNN(AvgPool2dBackward, takes({FLOATS}).rank(0, 4),
      [](In grad, In x, Ints kernel, Ints stride, Ints padding, bool ceil, bool count_padding,
         int64_t divisor, Cube, Out) {
        return at::avg_pool2d_backward(grad, x, kernel, stride, padding, ceil, count_padding,
                                       divisor ? std::optional(divisor) : std::nullopt);
      });
ACLNN(AvgPool3d, takes({FLOATS}).rank(0, 5),
      [](In x, Ints kernel, Ints stride, Ints padding, bool ceil, bool count_padding,
         int64_t divisor, Out) {
        return at::avg_pool3d(x, kernel, stride, padding, ceil, count_padding,
                              divisor ? std::optional(divisor) : std::nullopt);
      });
ACLNN(AvgPool3dBackward, takes({FLOATS}).rank(0, 5),
      [](In grad, In x, Ints kernel, Ints stride, Ints padding, bool ceil, bool count_padding,
         int64_t divisor, Out) {
        return at::avg_pool3d_backward(grad, x, kernel, stride, padding, ceil, count_padding,
                                       divisor ? std::optional(divisor) : std::nullopt);
      });
ACLNN(AdaptiveAvgPool2d, takes({FLOATS}).rank(0, 4),
      [](In x, Ints size, Out) { return at::adaptive_avg_pool2d(x, size); });
ACLNN(AdaptiveAvgPool3d, takes({FLOATS}).rank(0, 5),
      [](In x, Ints size, Out) { return at::adaptive_avg_pool3d(x, size); });
ACLNN(AdaptiveAvgPool2dBackward, takes({FLOATS}).rank(0, 4),
      [](In grad, In x, Out) { return at::_adaptive_avg_pool2d_backward(grad, x); });
ACLNN(AdaptiveAvgPool3dBackward, takes({FLOATS}).rank(0, 5),
      [](In grad, In x, Out) { return at::_adaptive_avg_pool3d_backward(grad, x); });
ACLNN(AdaptiveMaxPool2d, takes({FLOATS | F64, FLOATS | F64, I64}).rank(0, 4),
      [](In x, Ints size, Out, Out) { return at::adaptive_max_pool2d(x, size); });
ACLNN(AdaptiveMaxPool3d, takes({FLOATS, FLOATS, I32}).rank(0, 5),
      [](In x, Ints size, Out, Out) { return at::adaptive_max_pool3d(x, size); });
ACLNN(AdaptiveMaxPool2dBackward, takes({FLOATS, FLOATS, INDEX, FLOATS}).rank(0, 4),
      [](In grad, In x, In indices, Out) {
        return at::adaptive_max_pool2d_backward(grad, x, wide(indices));
      });
ACLNN(AdaptiveMaxPool3dBackward, takes({FLOATS, FLOATS, I32, FLOATS}).rank(0, 5),
      [](In grad, In x, In indices, Out) {
        return at::adaptive_max_pool3d_backward(grad, x, wide(indices).contiguous());
      });
ACLNN(MaxPool2dWithIndices, takes({FLOATS, FLOATS, INDEX}).rank(0, 4),
      [](In x, Ints kernel, Ints stride, Ints padding, Ints dilation, bool ceil, Out, Out) {
        return at::max_pool2d_with_indices(x, kernel, stride, padding, dilation, ceil);
      });
ACLNN(MaxPool2dWithIndicesBackward, takes({FLOATS, FLOATS, I32, FLOATS}).check(namedFormat),
      [](In grad, In x, In indices, Ints kernel, Ints stride, Ints padding, Ints dilation,
         bool ceil, Out) {
        return at::max_pool2d_with_indices_backward(grad, x, kernel, stride, padding, dilation,
                                                    ceil, wide(indices));
      });
ACLNN(MaxPool2dWithMask, takes({FLOATS, FLOATS, I8}).rank(0, 4),
      [](In x, Ints kernel, Ints stride, Ints padding, Ints dilation, bool ceil, Out, Out) {
        const auto [pooled, indices] =
            at::max_pool2d_with_indices(x, kernel, stride, padding, dilation, ceil);
        const Tensor mask = x.new_zeros(maskShape(pooled, kernel), at::kChar);
        if (!choosesNothing(kernel)) indicesIn(mask, pooled).copy_(~indices);
        return std::tuple(pooled, mask);
      });
ACLNN(MaxPool2dWithMaskBackward, takes({FLOATS, FLOATS, I8, FLOATS}).rank(0, 4),
      [](In grad, In x, In mask, Ints kernel, Ints stride, Ints padding, Ints dilation, bool ceil,
         Out) {
        require(mask.sizes() == Ints(maskShape(grad, kernel)), kRefused,
                "the mask must have shape ", maskShape(grad, kernel));
        const Tensor indices = choosesNothing(kernel)
                                   ? std::get<1>(at::max_pool2d_with_indices(
                                         x, kernel, stride, padding, dilation, ceil))
                                   : wide(~indicesIn(mask.contiguous(), grad));
        require(indices.min().item<int64_t>() >= 0, kRefused,
                "the mask is not one that MaxPool2dWithMask made");
        return at::max_pool2d_with_indices_backward(grad, x, kernel, stride, padding, dilation,
                                                    ceil, indices);
      });
ACLNN(MaxPool3dWithArgmax, takes({FLOATS, FLOATS, I32}).rank(0, 5),
      [](In x, Ints kernel, Ints stride, Ints padding, Ints dilation, bool ceil, Out, Out) {
        return at::max_pool3d_with_indices(x, kernel, stride, padding, dilation, ceil);
      });
ACLNN(MaxPool3dWithArgmaxBackward, takes({FLOATS, FLOATS, I32, FLOATS}).rank(0, 5),
      [](In grad, In x, In indices, Ints kernel, Ints stride, Ints padding, Ints dilation,
         bool ceil, Out) {
        return at::max_pool3d_with_indices_backward(grad, x, kernel, stride, padding, dilation,
                                                    ceil, wide(indices));
      });
ACLNN(MaxUnpool2d, takes({INTS | F32 | F16 | F64, INDEX, INTS | F32 | F16 | F64}).rank(0, 4),
      [](In x, In indices, Ints size, Out) { return at::max_unpool2d(x, wide(indices), size); });
ACLNN(MaxUnpool3d, takes({INTS | F32 | F16 | F64, INDEX, INTS | F32 | F16 | F64}).rank(0, 5),
      [](In x, In indices, Ints size, Ints stride, Ints padding, Out) {
        return at::max_unpool3d(x, wide(indices), size, stride, padding);
      });

ACLNN(UpsampleNearest1d, takes({FLOATS | F64 | U8}).rank(0, 3),
      [](In x, Ints size, Out) { return at::upsample_nearest1d(x, size); });
ACLNN(UpsampleNearest2d, takes({FLOATS | F64 | U8}).rank(0, 4),
      [](In x, Ints size, Out) { return at::upsample_nearest2d(x, size); });
ACLNN(UpsampleNearest1dV2, takes({FLOATS | F64 | U8}).rank(0, 3),
      [](In x, Ints size, float l, Out) {
        return at::upsample_nearest1d(x, size, given<double>(l));
      });
ACLNN(UpsampleNearest2dV2, takes({FLOATS | F64 | U8}).rank(0, 4),
      [](In x, Ints size, float h, float w, Out) {
        return at::upsample_nearest2d(x, size, given<double>(h), given<double>(w));
      });
ACLNN(UpsampleNearest3d, takes({FLOATS | F64}).rank(0, 5),
      [](In x, Ints size, double d, double h, double w, Out) {
        return at::upsample_nearest3d(x, size, given(d), given(h), given(w));
      });
ACLNN(UpsampleNearest1dBackward, takes({FLOATS | F64}).rank(0, 3),
      [](In grad, Ints size, Ints input, double l, Out) {
        return at::upsample_nearest1d_backward(grad, size, input, given(l));
      });
ACLNN(UpsampleNearest2dBackward, takes({FLOATS}).rank(0, 4),
      [](In grad, Ints size, Ints input, double h, double w, Out) {
        return at::upsample_nearest2d_backward(grad, size, input, given(h), given(w));
      });
ACLNN(UpsampleNearest3dBackward, takes({FLOATS | F64}).rank(0, 5),
      [](In grad, Ints size, Ints input, double d, double h, double w, Out) {
        return at::upsample_nearest3d_backward(grad, size, input, given(d), given(h), given(w));
      });
ACLNN(UpsampleNearestExact1d, takes({FLOATS | U8}).rank(0, 3), [](In x, Ints size, double l, Out) {
  return at::_upsample_nearest_exact1d(x, size, given(l));
});
ACLNN(UpsampleNearestExact2d, takes({FLOATS | U8}).rank(0, 4),
      [](In x, Ints size, double h, double w, Out) {
        return at::_upsample_nearest_exact2d(x, size, given(h), given(w));
      });
ACLNN(UpsampleNearestExact3d, takes({FLOATS}).rank(0, 5),
      [](In x, Ints size, double d, double h, double w, Out) {
        return at::_upsample_nearest_exact3d(x, size, given(d), given(h), given(w));
      });
ACLNN(UpsampleNearestExact1dBackward, takes({FLOATS}).rank(0, 3),
      [](In grad, Ints size, Ints input, double l, Out) {
        return at::_upsample_nearest_exact1d_backward(grad, size, input, given(l));
      });
ACLNN(UpsampleNearestExact2dBackward, takes({FLOATS}).rank(0, 4),
      [](In grad, Ints size, Ints input, double h, double w, Out) {
        return at::_upsample_nearest_exact2d_backward(grad, size, input, given(h), given(w));
      });
ACLNN(UpsampleNearestExact3dBackward, takes({FLOATS}).rank(0, 5),
      [](In grad, Ints size, Ints input, double d, double h, double w, Out) {
        return at::_upsample_nearest_exact3d_backward(grad, size, input, given(d), given(h),
                                                      given(w));
      });
ACLNN(UpsampleLinear1d, takes({FLOATS}).rank(0, 3),
      [](In x, Ints size, bool corners, double l, Out) {
        return at::upsample_linear1d(x, size, corners, given(l));
      });
ACLNN(UpsampleLinear1dBackward, takes({FLOATS}).rank(0, 3),
      [](In grad, Ints size, Ints input, bool corners, double l, Out) {
        return at::upsample_linear1d_backward(grad, size, input, corners, given(l));
      });
ACLNN(UpsampleBilinear2d, takes({FLOATS | F64}).rank(0, 4), smooth2d<at::upsample_bilinear2d>);
ACLNN(UpsampleBilinear2dAA, takes({FLOATS}), smooth2d<at::_upsample_bilinear2d_aa>);
ACLNN(UpsampleBicubic2d, takes({FLOATS}).rank(0, 4), smooth2d<at::upsample_bicubic2d>);
ACLNN(UpsampleBicubic2dAA, takes({FLOATS}).rank(0, 4), smooth2d<at::_upsample_bicubic2d_aa>);
ACLNN(UpsampleBilinear2dBackward, takes({F32 | F16}).rank(0, 4),
      smooth2dGradient<at::upsample_bilinear2d_backward>);
ACLNN(UpsampleBilinear2dBackwardV2, takes({FLOATS}).rank(0, 4),
      smooth2dGradient<at::upsample_bilinear2d_backward>);
ACLNN(UpsampleBilinear2dAABackward, takes({FLOATS}),
      smooth2dGradient<at::_upsample_bilinear2d_aa_backward>);
ACLNN(UpsampleBicubic2dBackward, takes({FLOATS}),
      smooth2dGradient<at::upsample_bicubic2d_backward>);
ACLNN(UpsampleBicubic2dAAGrad, takes({FLOATS}).rank(0, 4),
      smooth2dGradient<at::_upsample_bicubic2d_aa_backward>);
ACLNN(UpsampleTrilinear3d, takes({FLOATS | F64}).rank(0, 5),
      [](In x, Ints size, bool corners, double d, double h, double w, Out) {
        return at::upsample_trilinear3d(x, size, corners, given(d), given(h), given(w));
      });
ACLNN(UpsampleTrilinear3dBackward, takes({FLOATS | F64}).rank(0, 5),
      [](In grad, Ints size, Ints input, bool corners, double d, double h, double w, Out) {
        return at::upsample_trilinear3d_backward(grad, size, input, corners, given(d), given(h),
                                                 given(w));
      });

ACLNN(AffineGrid, takes({FLOATS}), [](In theta, Ints size, bool corners, Out) {
  return at::affine_grid_generator(theta, size, corners);
});
ACLNN(GridSampler2D, takes({FLOATS | F64}).rank(0, 4),
      [](In x, In grid, int64_t mode, int64_t padding, bool corners, Out) {
        return at::grid_sampler_2d(x, grid, mode, padding, corners);
      });
ACLNN(GridSampler3D, takes({FLOATS | F64}).rank(0, 5),
      [](In x, In grid, int64_t mode, int64_t padding, bool corners, Out) {
        return at::grid_sampler_3d(x, grid, mode, padding, corners);
      });
ACLNN(GridSampler2DBackward, takes({FLOATS | F64}).rank(0, 4),
      [](In grad, In x, In grid, int64_t mode, int64_t padding, bool corners, Flags<2> mask, OptOut,
         OptOut) {
        return at::grid_sampler_2d_backward(grad, x, grid, mode, padding, corners, mask);
      });
ACLNN(GridSampler3DBackward, takes({FLOATS | F64}).rank(0, 5),
      [](In grad, In x, In grid, int64_t mode, int64_t padding, bool corners, Flags<2> mask, OptOut,
         OptOut) {
        return at::grid_sampler_3d_backward(grad, x, grid, mode, padding, corners, mask);
      });

}  // namespace emulator
