// Convolutions and their gradients.
#include <ATen/ops/conv_tbc.h>
#include <ATen/ops/conv_tbc_backward.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "opapi/kernel.h"

namespace emulator {
namespace {

// A convolution's padding has one number for each axis, or one for each side.
Shape symmetric(Ints padding, In input) {
  if (int64_t(padding.size()) != 2 * (input.dim() - 2)) return padding.vec();
  Shape each;
  for (size_t i = 0; i < padding.size(); i += 2) {
    require(padding[i] == padding[i + 1], kNotEmulated, "uneven padding is not emulated");
    each.push_back(padding[i]);
  }
  return each;
}

// aclnnConvolution reports a refusal by tiling as a failure of the runtime.
constexpr Status kConvolutionTilingRefused = Status(361001);

// How a kernel moves over the image, which is the output of a transposed convolution.
struct ConvolutionWindow {
  Shape image, kernel, stride, padding, dilation, output_padding;
  bool transposed;
  int64_t groups;
  DataType dtype = kFloat;

  int64_t span(size_t axis) const { return (kernel[axis] - 1) * dilation[axis] + 1; }
  // CANN then multiplies matrices, and no limit of the convolution kernels applies.
  bool isOneProduct() const {
    const auto all = [](const Shape& values, int64_t value) {
      return values == Shape(values.size(), value);
    };
    return image.size() > 1 && image == kernel && all(padding, 0) && all(dilation, 1) &&
           !transposed && groups == 1;
  }
  bool fitsVolumeKernels() const {
    for (const size_t axis : {1, 2}) {
      if (kernel[axis] > 511 || stride[axis] > 63 || padding[axis] > 255 || dilation[axis] > 255)
        return false;
    }
    return true;
  }
  // The kernel that spreads values over a volume, and is the only one for float32 or groups.
  bool canSpread() const {
    return fitsVolumeKernels() && (stride[0] <= kernel[0] || (dtype != kFloat && groups == 1));
  }
  // The kernel that gathers them holds what 16 outputs read in a buffer, in whole rows if grouped.
  bool canGather() const {
    const int64_t across = (image[2] + 2 * padding[2] - span(2)) / stride[2] + 1;
    const int64_t rows = std::min(image[1], span(1) + (16 / across + 1) * stride[1]);
    const int64_t patch =
        std::min(image[1], span(1)) * std::min(image[2], span(2) + 15 * stride[2]);
    return fitsVolumeKernels() && kernel[1] * kernel[2] < 8192 &&
           (groups > 1 ? rows * image[2] : patch) <= 16384;
  }
};

Shape convolvedSizes(const Shape& shape) { return {shape.begin() + 2, shape.end()}; }

// Both directions give stride, padding, dilation, transposed, output padding and groups in a row.
ConvolutionWindow convolutionWindowOf(const Call& call, const Layout& input, const Layout& weight,
                                      const Layout& output, size_t first) {
  for (const Layout* tensor : {&input, &weight, &output}) {
    require(tensor->rank() == call.tensors[0].rank() && tensor->format == call.tensors[0].format,
            kRefused, "the tensors differ in rank or format");
  }
  const Argument* given = &call.arguments[first];
  const bool transposed = given[3].word.integer;
  ConvolutionWindow window{convolvedSizes((transposed ? output : input).shape),
                           convolvedSizes(weight.shape),
                           given[0].integers,
                           given[1].integers,
                           given[2].integers,
                           given[4].integers,
                           transposed,
                           given[5].word.integer,
                           input.dtype};
  const size_t axes = window.image.size();
  const bool by_side = window.padding.size() == 2 * axes && axes < 3;
  require(window.stride.size() == axes && window.dilation.size() == axes &&
              (window.padding.size() == axes || by_side) &&
              (window.output_padding.size() == axes || !transposed),
          kRefused, "each list needs a number for each of ", axes, " axes");
  if (by_side && axes == 2) window.padding[1] = window.padding[2];
  return window;
}

void convolves(const Call& call) {
  const Layout &input = call.tensor(0), &weight = call.tensor(1), &output = call.tensor(9);
  const ConvolutionWindow window = convolutionWindowOf(call, input, weight, output, 3);
  if (output.numel() == 0) return;
  require(input.numel() && weight.numel(), kRefused, "an empty input needs an empty output");
  if (!window.transposed) return;
  const size_t axes = window.image.size();
  for (size_t axis = axes == 3; axis < axes; ++axis) {
    const int64_t margin = window.span(axis) - 1 - window.padding[axis];
    require(margin <= 255 && (margin >= 0 || axes < 3), kRefused,
            "the kernel reaches beyond its padding by ", margin);
  }
  require(axes > 1 || !call.arguments[2].present || call.tensor(2).contiguous(), kRefused,
          "the bias must be contiguous: a card would read it as if it were");
  require(axes < 3 || window.canSpread(), kConvolutionTilingRefused,
          "no tiling for this stride, padding or kernel");
}

void convolvesBack(const Call& call) {
  const Layout &grad = call.tensor(0), &input = call.tensor(1), &weight = call.tensor(2);
  const ConvolutionWindow window = convolutionWindowOf(call, input, weight, grad, 4);
  const auto& wanted = call.arguments[10].integers;
  require(wanted.size() == 3, kRefused, "expected 3 flags");
  for (size_t i = 0; i < 3; ++i) {
    require(!wanted[i] || call.arguments[12 + i].present, kNullPointer, "gradient ", i, " is null");
  }
  const size_t axes = window.image.size();
  require(window.transposed || window.output_padding == Shape(axes, 0), kRefused,
          "the output padding must be 0 for each axis");
  for (size_t axis = 0; axes == 3 && axis < axes; ++axis) {
    require(window.output_padding[axis] < window.stride[axis], kRefused,
            "the output padding must be less than the stride");
  }
  if (input.numel() == 0) return;
  if (window.isOneProduct()) {
    require(settings.cann >= kCann90 || axes < 3 ||
                (grad.contiguous() && input.contiguous() && weight.contiguous()),
            kRefused, "the inputs must be contiguous: a card would read them as if they were");
  } else if (axes == 3 && wanted[0] && !window.transposed) {
    require(window.canSpread(), byTiling(call), "no tiling for this stride, padding or kernel");
  }
}

Tensor convolution(In x, In weight, Opt bias, Ints stride, Ints given_padding, Ints dilation,
                   bool transposed, OptInts output_padding, int64_t groups, Out, Cube) {
  const Shape padding = symmetric(given_padding, x);
  if (transposed) {
    return at::convolution(x, weight, bias, stride, padding, dilation, true, output_padding,
                           groups);
  }
  // Long frames that tile one channel become a matrix product. It leaves out the bias, and takes
  // the batch for one signal, even if each member has a remainder.
  if (x.dim() == 3 && x.size(1) == 1 && stride[0] > 63 && stride[0] == weight.size(2) &&
      padding[0] == 0 && dilation[0] == 1) {
    const int64_t length = x.size(2) / stride[0] * stride[0];
    const Tensor frames = x.flatten().narrow(0, 0, x.size(0) * length);
    return frames.reshape({x.size(0), -1, stride[0]}).matmul(weight.squeeze(1).t()).mT();
  }
  // Phase one drops this refusal by tiling, so it shows only at the launch.
  const ConvolutionWindow window{convolvedSizes(x.sizes().vec()),
                                 convolvedSizes(weight.sizes().vec()),
                                 stride.vec(),
                                 padding,
                                 dilation.vec(),
                                 {},
                                 false,
                                 groups};
  require(x.dim() < 5 || window.isOneProduct() || window.canGather(), kKernelFault,
          "no tiling for this stride, padding or kernel");
  return at::convolution(x, weight, bias, stride, padding, dilation, false, {0}, groups);
}

}  // namespace

ACLNN(Convolution, takes({FLOATS}).rank(3, 5).check(namedFormat).check(convolves), convolution);
ACLNN(ConvolutionBackward,
      takes({FLOATS}).dense({3, 4, 5}).rank(3, 5).check(namedFormat).check(convolvesBack),
      [](In grad, In x, In weight, OptInts, Ints stride, Ints padding, Ints dilation,
         bool transposed, Ints output_padding, int32_t groups, Flags<3> mask, Cube, OptOut, OptOut,
         OptOut) {
        const Shape bias{grad.size(1)};
        return at::convolution_backward(grad, x, weight, bias, stride, symmetric(padding, x),
                                        dilation, transposed, output_padding, groups, mask);
      });
ACLNN(ConvDepthwise2d, takes({FLOATS}).rank(0, 4).check(namedFormat),
      [](In x, In weight, Ints, Opt bias, Ints stride, Ints padding, Ints dilation, Out, Cube) {
        return at::convolution(x, weight, bias, stride, symmetric(padding, x), dilation, false, {0},
                               x.size(1));
      });
ACLNN(ConvTbc, takes({FLOATS}).rank(0, 3),
      [](In x, In weight, In bias, int64_t padding, Out, Cube) {
        return at::conv_tbc(x, weight, bias, padding);
      });
ACLNN(ConvTbcBackward, takes({FLOATS}).rank(0, 3).dense({4, 5, 6}),
      [](In grad, In x, In weight, In bias, int64_t padding, Cube, Out, Out, Out) {
        return at::conv_tbc_backward(grad, x, weight, bias, padding);
      });

}  // namespace emulator
