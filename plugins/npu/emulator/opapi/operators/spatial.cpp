// Pooling, grid sampling and their gradients.
#include <ATen/ops/_adaptive_avg_pool2d_backward.h>
#include <ATen/ops/_adaptive_avg_pool3d_backward.h>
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

#include "opapi/operators/common.h"

namespace emulator {
namespace {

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

template <size_t dilation>
void undilated(const Call& call) {
  for (const int64_t step : call.arguments[dilation].integers) {
    require(step == 1, kRefused, "the dilation must be 1");
  }
}

void poolsToSomething(const Call& call) {
  for (const int64_t size : call.arguments[1].integers) {
    require(size > 0, kRefused, "the output size must be positive");
  }
}

void poolsNoEmptyTensor(const Call& call) {
  for (const Layout& tensor : call.tensors) {
    require(tensor.numel() > 0, kRefused, "a tensor is empty");
  }
}

void unpoolsToNoLess(const Call& call) {
  const Shape &size = call.arguments[2].integers, &shape = call.tensors[0].shape;
  require(shape.size() > size.size() &&
              product(size) >= product(Shape(shape.end() - size.size(), shape.end())),
          kRefused, "the output is smaller than the input");
}

bool windowIsImage(Ints kernel, Ints image) {
  return kernel.front() == image.end()[-2] && kernel.back() == image.back();
}

// The gradient of such an average is a plain division by the window's area, padded or not.
bool spreadsEvenly(Ints grad, Ints image, Ints kernel, int64_t divisor) {
  return !divisor && windowIsImage(kernel, image) &&
         std::min(kernel.front(), kernel.back()) >= 10 && grad.end()[-2] * grad.back() == 1;
}

// An average that CANN computes as a convolution, whose weights it uploads. The kernel's size is
// the argument after the image.
bool averagesByConvolution(const Call& call, size_t image) {
  const Shape &shape = call.tensor(image).shape, &kernel = call.arguments[image + 1].integers;
  const int64_t height = shape.end()[-2], width = shape.back();
  const bool ceil = call.arguments[image + 4].word.integer;
  const bool small =
      kernel.front() * kernel.back() <= 255 || std::max(kernel.front(), kernel.back()) <= 20;
  return small && !ceil && width < 2 * height && height < 2 * width && shape.end()[-3] < 65536 &&
         std::abs(call.arguments[image + 6].word.integer) <= 255;
}

bool averageUploads(const Call& call) {
  const Shape& padding = call.arguments[3].integers;
  const bool global = windowIsImage(call.arguments[1].integers, call.tensors[0].shape) &&
                      !padding.front() && !padding.back();
  return !global && averagesByConvolution(call, 0);
}

bool averageGradientUploads(const Call& call) {
  const bool count_padding = call.arguments[6].word.integer;
  return (count_padding && averagesByConvolution(call, 1)) ||
         spreadsEvenly(call.tensors[0].shape, call.tensors[1].shape, call.arguments[2].integers,
                       call.arguments[7].word.integer);
}

constexpr int64_t kBicubicSampling = 2;

void samplesBicubicOnCores(const Call& call) {
  require(call.arguments[2].word.integer != kBicubicSampling || only(call.tensors[0].dtype) != F64,
          kRefused, "the AI CPU has no bicubic mode");
}

void hasBicubicSamplingGradient(const Call& call) {
  require(call.arguments[3].word.integer != kBicubicSampling || settings.cann >= kCann91, kRefused,
          "this release has no bicubic mode");
}

bool samplesTooManyChannelsForCores(const Call& call) { return call.tensors[0].shape[1] > 2048; }

// With nothing sampled, CANN leaves both gradients unwritten.
template <auto gradient>
std::tuple<Tensor, Tensor> samplingGradient(In grad, In x, In grid, int64_t mode, int64_t padding,
                                            bool corners, Flags<2> mask, OptOut, OptOut) {
  if (grad.numel() == 0) return {};
  return gradient(grad, x, grid, mode, padding, corners, mask);
}

}  // namespace

ACLNN(AvgPool2d, takes({FLOATS}).rank(3, 4).check(namedFormat).once(averageUploads),
      [](In x, Ints kernel, Ints stride, Ints padding, bool ceil, bool count_padding,
         int64_t divisor, Cube, Out) {
        return at::avg_pool2d(x, kernel, stride, padding, ceil, count_padding,
                              divisor ? std::optional(divisor) : std::nullopt);
      });
ACLNN(AvgPool2dBackward,
      takes({FLOATS}).rank(3, 4).exact().check(namedFormat).once(averageGradientUploads),
      [](In grad, In x, Ints kernel, Ints stride, Ints padding, bool ceil, bool count_padding,
         int64_t divisor, Cube, Out) {
        if (spreadsEvenly(grad.sizes(), x.sizes(), kernel, divisor)) {
          // The area is a float16 if the gradient is, and overflows at 256 by 256.
          const Dtype dtype = grad.scalar_type() == at::kHalf ? at::kHalf : at::kFloat;
          const Tensor area = grad.new_full({1}, kernel.front() * kernel.back(), at::kFloat);
          return (grad / area.to(dtype)).expand_as(x);
        }
        return at::avg_pool2d_backward(grad.to(at::kFloat), x.to(at::kFloat), kernel, stride,
                                       padding, ceil, count_padding,
                                       divisor ? std::optional(divisor) : std::nullopt);
      });
ACLNN(AvgPool3d, takes({FLOATS}).rank(4, 5),
      [](In x, Ints kernel, Ints stride, Ints padding, bool ceil, bool count_padding,
         int64_t divisor, Out) {
        return at::avg_pool3d(x, kernel, stride, padding, ceil, count_padding,
                              divisor ? std::optional(divisor) : std::nullopt);
      });
ACLNN(AvgPool3dBackward, takes({FLOATS}).rank(4, 5),
      [](In grad, In x, Ints kernel, Ints stride, Ints padding, bool ceil, bool count_padding,
         int64_t divisor, Out) {
        return at::avg_pool3d_backward(grad, x, kernel, stride, padding, ceil, count_padding,
                                       divisor ? std::optional(divisor) : std::nullopt);
      });
ACLNN(AdaptiveAvgPool2d, takes({FLOATS}).rank(3, 4).check(namedFormat).check(poolsToSomething),
      [](In x, Ints size, Out) { return at::adaptive_avg_pool2d(x, size); });
ACLNN(AdaptiveAvgPool3d, takes({FLOATS}).rank(4, 5).check(poolsNoEmptyTensor),
      [](In x, Ints size, Out) { return at::adaptive_avg_pool3d(x, size); });
ACLNN(AdaptiveAvgPool2dBackward, takes({FLOATS}).rank(3, 4),
      [](In grad, In x, Out) { return at::_adaptive_avg_pool2d_backward(grad, x); });
ACLNN(AdaptiveAvgPool3dBackward, takes({FLOATS}).rank(4, 5).check(poolsNoEmptyTensor),
      [](In grad, In x, Out) { return at::_adaptive_avg_pool3d_backward(grad, x); });
ACLNN(AdaptiveMaxPool2d,
      takes({FLOATS | F64, FLOATS | F64, I64}).rank(3, 4).check(poolsToSomething),
      [](In x, Ints size, Out, Out) { return at::adaptive_max_pool2d(x, size); });
ACLNN(AdaptiveMaxPool3d, takes({FLOATS, FLOATS, I32}).rank(4, 5).check(poolsToSomething),
      [](In x, Ints size, Out, Out) { return at::adaptive_max_pool3d(x, size); });
ACLNN(AdaptiveMaxPool2dBackward, takes({FLOATS, FLOATS, INDEX, FLOATS}).rank(3, 4),
      [](In grad, In x, In indices, Out) {
        return at::adaptive_max_pool2d_backward(grad, x, wide(indices));
      });
ACLNN(AdaptiveMaxPool3dBackward, takes({FLOATS, FLOATS, I32, FLOATS}).rank(4, 5),
      [](In grad, In x, In indices, Out) {
        return at::adaptive_max_pool3d_backward(grad, x, wide(indices).contiguous());
      });
ACLNN(MaxPool2dWithIndices, takes({FLOATS, FLOATS, INDEX}).rank(3, 4).check(undilated<4>),
      [](In x, Ints kernel, Ints stride, Ints padding, Ints dilation, bool ceil, Out, Out) {
        return at::max_pool2d_with_indices(x, kernel, stride, padding, dilation, ceil);
      });
ACLNN(MaxPool2dWithIndicesBackward,
      takes({F32, F32, I32, F32}).rank(3, 4).check(namedFormat).check(undilated<6>),
      [](In grad, In x, In indices, Ints kernel, Ints stride, Ints padding, Ints dilation,
         bool ceil, Out) {
        return at::max_pool2d_with_indices_backward(grad, x, kernel, stride, padding, dilation,
                                                    ceil, wide(indices));
      });
ACLNN(MaxPool2dWithMask, takes({FLOATS, FLOATS, I8}).rank(3, 4).check(undilated<4>),
      [](In x, Ints kernel, Ints stride, Ints padding, Ints dilation, bool ceil, Out, Out) {
        const auto [pooled, indices] =
            at::max_pool2d_with_indices(x, kernel, stride, padding, dilation, ceil);
        const Tensor mask = x.new_zeros(maskShape(pooled, kernel), at::kChar);
        if (!choosesNothing(kernel)) indicesIn(mask, pooled).copy_(~indices);
        return std::tuple(pooled, mask);
      });
ACLNN(MaxPool2dWithMaskBackward, takes({FLOATS, FLOATS, I8, FLOATS}).rank(3, 4).check(undilated<6>),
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
ACLNN(MaxPool3dWithArgmax, takes({FLOATS, FLOATS, I32}).rank(4, 5).check(undilated<4>),
      [](In x, Ints kernel, Ints stride, Ints padding, Ints dilation, bool ceil, Out, Out) {
        return at::max_pool3d_with_indices(x, kernel, stride, padding, dilation, ceil);
      });
ACLNN(MaxPool3dWithArgmaxBackward,
      takes({FLOATS, FLOATS, I32, FLOATS}).rank(4, 5).check(undilated<6>),
      [](In grad, In x, In indices, Ints kernel, Ints stride, Ints padding, Ints dilation,
         bool ceil, Out) {
        return at::max_pool3d_with_indices_backward(grad, x, kernel, stride, padding, dilation,
                                                    ceil, wide(indices));
      });
ACLNN(MaxUnpool2d,
      takes({INTS | F32 | F16 | F64, INDEX, INTS | F32 | F16 | F64})
          .rank(3, 4)
          .check(unpoolsToNoLess)
          .aiCpu(I16 | I64 | F64),
      [](In x, In indices, Ints size, Out) { return at::max_unpool2d(x, wide(indices), size); });
ACLNN(MaxUnpool3d,
      takes({INTS | F32 | F16 | F64, INDEX, INTS | F32 | F16 | F64})
          .rank(4, 5)
          .dense({2})
          .check(unpoolsToNoLess)
          .aiCpu(I16 | I64 | F64),
      [](In x, In indices, Ints size, Ints stride, Ints padding, Out) {
        return at::max_unpool3d(x, wide(indices), size, stride, padding);
      });

ACLNN(AffineGrid, takes({FLOATS}), [](In theta, Ints size, bool corners, Out) {
  return at::affine_grid_generator(theta, size, corners);
});
ACLNN(GridSampler2D,
      takes({FLOATS | F64}).rank(4, 4).since(kCann91, BF16).check(samplesBicubicOnCores),
      [](In x, In grid, int64_t mode, int64_t padding, bool corners, Out) {
        return at::grid_sampler_2d(x, grid, mode, padding, corners);
      });
ACLNN(GridSampler3D, takes({FLOATS | F64}).rank(5, 5),
      [](In x, In grid, int64_t mode, int64_t padding, bool corners, Out) {
        return at::grid_sampler_3d(x, grid, mode, padding, corners);
      });
ACLNN(GridSampler2DBackward,
      takes({FLOATS | F64})
          .rank(4, 4)
          .check(hasBicubicSamplingGradient)
          .once(samplesTooManyChannelsForCores),
      samplingGradient<at::grid_sampler_2d_backward>);
ACLNN(GridSampler3DBackward, takes({FLOATS | F64}).rank(5, 5).once(samplesTooManyChannelsForCores),
      samplingGradient<at::grid_sampler_3d_backward>);

}  // namespace emulator
