// Convolution and its gradients.
#include <algorithm>

#include "kernel.h"

namespace npu {
namespace {

const auto Convolution = aclnn<In, In, In, Ints, Ints, Ints, Flag, Ints, Int, Out, ConvolutionMath>(
    "Convolution", kCoreFloats, 5);
const auto ConvolutionBackward =
    aclnn<In, In, In, Ints, Ints, Ints, Ints, Flag, Ints, Int32, Flags, ConvolutionMath, Out, Out,
          Out>("ConvolutionBackward", kCoreFloats, 5);

// torch lets one number stand for every spatial dimension.
Dims per_dimension(Dims values, const Tensor& weight) {
  while (!values.empty() && values.size() < weight.rank() - 2) values.push_back(values[0]);
  return values;
}

Dims output_padding_for(bool transposed, const Dims& given, const Tensor& weight) {
  return per_dimension(transposed ? given : Dims{0}, weight);
}

// These limits have to be known beforehand. aclnnConvolution reports a refusal by tiling as a
// failure of the runtime, and in three dimensions not before the launch.
constexpr int64_t kMostExtent = 255;  // of a kernel, its padding and its dilation
constexpr int64_t kMostVolumeStride = 63;
constexpr int64_t kMostBufferedPixels = 16000;

// How a kernel moves, with a number for each spatial dimension.
struct Sliding {
  Sliding(const Tensor& weight, const Dims& stride, const Dims& padding, const Dims& dilation)
      : kernel(std::span(weight.sizes.begin() + 2, weight.sizes.end())),
        stride(per_dimension(stride, weight)),
        padding(per_dimension(padding, weight)),
        dilation(per_dimension(dilation, weight)) {}

  bool in_volume() const { return kernel.size() == 3; }
  int64_t span(int axis) const { return (kernel[axis] - 1) * dilation[axis] + 1; }

  void require_ranges(bool plain_forward) const {
    for (int axis = 0; axis < kernel.size(); ++axis) {
      const bool is_large = std::max(kernel[axis], dilation[axis]) > kMostExtent;
      decline_if(padding[axis] > kMostExtent || (is_large && (in_volume() || !plain_forward)),
                 "CANN takes a kernel, padding and dilation of at most 255");
      decline_if(in_volume() && axis > 0 && stride[axis] > kMostVolumeStride,
                 "CANN takes a stride of at most 63 in three dimensions");
    }
  }

  // What 16 outputs read has to fit a buffer, in whole rows if there are groups.
  void require_room(const Tensor& image, const Tensor& features, int64_t groups) const {
    if (!in_volume() || features.numel() == 0) return;
    int64_t rows = span(1), columns = span(2) + 15 * stride[2];
    if (groups > 1) {
      rows += (16 / features.sizes[-1] + 1) * stride[1];
      columns = image.sizes[-1];
    }
    const int64_t pixels = std::min(rows, image.sizes[-2]) * std::min(columns, image.sizes[-1]);
    decline_if(pixels > kMostBufferedPixels || kernel[1] * kernel[2] >= 4096,
               "the window is too large for CANN in three dimensions");
  }

  Dims kernel, stride, padding, dilation;
};

void convolution(Plan& plan, Tensor input, Tensor weight, Tensor bias, const Dims& stride,
                 const Dims& padding, const Dims& dilation, bool transposed,
                 const Dims& output_padding, int64_t groups) {
  Tensor out = plan.out();
  Sliding sliding(weight, stride, padding, dilation);
  sliding.require_ranges(!transposed);
  if (transposed) {
    decline_if(sliding.in_volume() && sliding.stride[0] > sliding.kernel[0] &&
                   (input.is(kF32) || groups > 1 || sliding.dilation.product() > 1),
               "CANN takes no stride in depth beyond the kernel");
    if (input.rank() == 3) bias = plan.contiguous(bias);  // CANN would read it as if it were
  } else {
    sliding.require_room(input, out, groups);
  }
  // CANN's shortcut for long frames of one channel drops the bias, and lets one signal's remainder
  // run into the next. It has none in two dimensions.
  if (!transposed && input.rank() == 3 && input.sizes[1] == 1 && sliding.stride[0] > 63 &&
      sliding.stride == sliding.kernel && (bias || input.sizes[2] % sliding.stride[0] != 0)) {
    for (Tensor* tensor : {&input, &weight, &out}) *tensor = tensor->unsqueezed(2);
    sliding.stride.insert(0, 1);
    sliding.padding.insert(0, 0);
    sliding.dilation.insert(0, 1);
  }
  plan.call(Convolution,
            {input, weight, bias, sliding.stride, sliding.padding, sliding.dilation, transposed,
             output_padding_for(transposed, output_padding, weight), groups, out});
}

void convolution_backward(Plan& plan, const Tensor& grad_output, const Tensor& input,
                          const Tensor& weight, Value, const Dims& stride, const Dims& padding,
                          const Dims& dilation, bool transposed, const Dims& output_padding,
                          int64_t groups, Value mask) {
  if (grad_output.numel() == 0) {
    for (int index = 0; index < 3; ++index) {
      if (Tensor out = plan.out(index)) plan.fill(out, 0);
    }
    return;
  }
  const Sliding sliding(weight, stride, padding, dilation);
  sliding.require_ranges(false);
  if (transposed && mask[0].integer()) sliding.require_room(grad_output, input, groups);
  // CANN wants all three outputs, whatever the mask says.
  auto out = [&](int index, const Dims& sizes) {
    return mask[index].integer() ? plan.out(index) : plan.scratch(input.dtype, sizes);
  };
  Dims bias_sizes{grad_output.sizes[1]};
  plan.call(ConvolutionBackward,
            {grad_output, input, weight, bias_sizes, sliding.stride, sliding.padding,
             sliding.dilation, transposed, output_padding_for(transposed, output_padding, weight),
             groups, mask, out(0, input.sizes), out(1, weight.sizes), out(2, bias_sizes)});
}

const Kernels kernels{
    {"aten::convolution",
     "input weight bias stride padding dilation transposed output_padding groups", kStrided,
     convolution},
    {"aten::convolution_backward",
     "grad_output input weight bias_sizes stride padding dilation transposed output_padding groups "
     "output_mask",
     kContiguous, convolution_backward},
};

}  // namespace
}  // namespace npu
