// Convolution and its gradients.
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

void convolution(Plan& plan, const Tensor& input, const Tensor& weight, Value bias,
                 const Dims& stride, const Dims& padding, const Dims& dilation, bool transposed,
                 const Dims& output_padding, Value groups) {
  plan.call(Convolution,
            {input, weight, bias, per_dimension(stride, weight), per_dimension(padding, weight),
             per_dimension(dilation, weight), transposed,
             output_padding_for(transposed, output_padding, weight), groups, plan.out()});
}

void convolution_backward(Plan& plan, const Tensor& grad_output, const Tensor& input,
                          const Tensor& weight, Value, const Dims& stride, const Dims& padding,
                          const Dims& dilation, bool transposed, const Dims& output_padding,
                          Value groups, Value mask) {
  if (grad_output.numel() == 0) {
    for (int index = 0; index < 3; ++index) {
      if (Tensor out = plan.out(index)) plan.fill(out, 0);
    }
    return;
  }
  // CANN wants all three outputs, whatever the mask says.
  auto out = [&](int index, const Dims& sizes) {
    return mask[index].integer() ? plan.out(index) : plan.scratch(input.dtype, sizes);
  };
  Dims bias_sizes{grad_output.sizes[1]};
  plan.call(ConvolutionBackward,
            {grad_output, input, weight, bias_sizes, per_dimension(stride, weight),
             per_dimension(padding, weight), per_dimension(dilation, weight), transposed,
             output_padding_for(transposed, output_padding, weight), groups, mask,
             out(0, input.sizes), out(1, weight.sizes), out(2, bias_sizes)});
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
