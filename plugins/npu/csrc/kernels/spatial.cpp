// Pooling and grid sampling.
#include "kernel.h"

namespace npu {
namespace {

// CANN's pooling indices are int32, and its gradients want a batch dimension.
Tensor batched(Plan& plan, const Tensor& tensor) {
  return tensor.rank() < plan.kernel.aclnn->max_rank ? tensor.unsqueezed(0) : tensor;
}

// Indices count within one channel of `image`.
Tensor pooling_indices(Plan& plan, const Tensor& image, const Tensor& indices) {
  return plan.staged_indices(indices, batched(plan, image).selected(0, 0).selected(0, 0).numel());
}

Tensor narrowed_indices(Plan& plan, const Tensor& image, const Tensor& indices) {
  Tensor narrow = pooling_indices(plan, image, indices);
  plan.copy(narrow, indices);
  return narrow;
}

void max_pool(Plan& plan, const Tensor& self, Value kernel, Value stride, Value padding,
              Value dilation, Value ceil_mode) {
  Tensor indices = pooling_indices(plan, self, plan.out(1));
  plan.call_listed(plan.kernel.aclnn,
                   {batched(plan, self), kernel, stride.size() ? stride : kernel, padding, dilation,
                    ceil_mode, batched(plan, plan.out()), batched(plan, indices)});
  plan.copy(plan.out(1), indices);
}

void max_pool_backward(Plan& plan, const Tensor& grad_output, const Tensor& self, Value kernel,
                       Value stride, Value padding, Value dilation, Value ceil_mode,
                       const Tensor& indices) {
  plan.call_listed(plan.kernel.aclnn, {batched(plan, grad_output), batched(plan, self),
                                       batched(plan, narrowed_indices(plan, self, indices)), kernel,
                                       stride.size() ? stride : kernel, padding, dilation,
                                       ceil_mode, batched(plan, plan.out())});
}

void adaptive_max_pool3d(Plan& plan, const Tensor& self, Value output_size) {
  Tensor indices = pooling_indices(plan, self, plan.out(1));
  plan.call_listed(plan.kernel.aclnn, {self, output_size, plan.out(), indices});
  plan.copy(plan.out(1), indices);
}

void adaptive_max_pool_backward(Plan& plan, Value grad_output, const Tensor& self,
                                const Tensor& indices) {
  plan.call_listed(plan.kernel.aclnn,
                   {grad_output, self, narrowed_indices(plan, self, indices), plan.out()});
}

void grid_sampler_backward(Plan& plan, Value grad_output, const Tensor& input, const Tensor& grid,
                           Value interpolation, Value padding, Value align_corners) {
  auto out = [&](int index, const Tensor& like) {
    return plan.output(index).is_none() ? plan.scratch_like(like) : plan.out(index);
  };
  plan.call_listed(plan.kernel.aclnn, {grad_output, input, grid, interpolation, padding,
                                       align_corners, Dims{1, 1}, out(0, input), out(1, grid)});
}

constexpr const char* kMaxPool = "self kernel_size stride padding dilation ceil_mode";
constexpr const char* kMaxPoolBackward =
    "grad_output self kernel_size stride padding dilation ceil_mode indices";
constexpr const char* kAvgPool =
    "self kernel_size stride padding ceil_mode count_include_pad divisor_override";
constexpr const char* kAvgPoolBackward =
    "grad_output self kernel_size stride padding ceil_mode count_include_pad divisor_override";
constexpr const char* kGridSampler = "input grid interpolation_mode padding_mode align_corners";
constexpr const char* kGridSamplerBackward =
    "grad_output input grid interpolation_mode padding_mode align_corners output_mask";

const Kernels kernels{
    {"aten::max_pool2d_with_indices", kMaxPool, kStrided, max_pool,
     aclnn<In, Ints, Ints, Ints, Ints, Flag, Out, AuxOut>("MaxPool2dWithIndices", kCoreFloats, 4)},
    {"aten::max_pool3d_with_indices", kMaxPool, kStrided, max_pool,
     aclnn<In, Ints, Ints, Ints, Ints, Flag, Out, AuxOut>("MaxPool3dWithArgmax", kCoreFloats, 5)},
    {"aten::max_pool2d_with_indices_backward", kMaxPoolBackward, kStrided, max_pool_backward,
     aclnn<In, In, Aux, Ints, Ints, Ints, Ints, Flag, Out>("MaxPool2dWithIndicesBackward",
                                                           kCoreFloats, 4)},
    {"aten::max_pool3d_with_indices_backward", kMaxPoolBackward, kStrided, max_pool_backward,
     aclnn<In, In, Aux, Ints, Ints, Ints, Ints, Flag, Out>("MaxPool3dWithArgmaxBackward",
                                                           kCoreFloats, 5)},
    {"aten::max_unpool2d", "self indices output_size", kStrided,
     aclnn<In, Aux, Ints, Out>("MaxUnpool2d", kIeeeFloats | kIntegers, 4)},
    {"aten::max_unpool3d", "self indices output_size stride padding", kStrided,
     aclnn<In, Aux, Ints, Ints, Ints, Out>("MaxUnpool3d", kIeeeFloats | kIntegers, 5)},

    {"aten::avg_pool2d", kAvgPool, kStrided,
     aclnn<In, Ints, Ints, Ints, Flag, Flag, Int, ExactMath, Out>("AvgPool2d", kCoreFloats, 4)},
    {"aten::avg_pool3d", kAvgPool, kStrided,
     aclnn<In, Ints, Ints, Ints, Flag, Flag, Int, Out>("AvgPool3d", kCoreFloats, 5)},
    {"aten::avg_pool2d_backward", kAvgPoolBackward, kStrided,
     aclnn<In, In, Ints, Ints, Ints, Flag, Flag, Int, ExactMath, Out>("AvgPool2dBackward",
                                                                      kCoreFloats, 4)},
    {"aten::avg_pool3d_backward", kAvgPoolBackward, kStrided,
     aclnn<In, In, Ints, Ints, Ints, Flag, Flag, Int, Out>("AvgPool3dBackward", kCoreFloats, 5)},

    {"aten::_adaptive_avg_pool2d", "self output_size", kStrided,
     aclnn<In, Ints, Out>("AdaptiveAvgPool2d", kCoreFloats, 4)},
    {"aten::_adaptive_avg_pool3d", "self output_size", kStrided,
     aclnn<In, Ints, Out>("AdaptiveAvgPool3d", kCoreFloats, 5)},
    {"aten::_adaptive_avg_pool2d_backward", "grad_output self", kStrided,
     aclnn<In, In, Out>("AdaptiveAvgPool2dBackward", kCoreFloats, 4)},
    {"aten::_adaptive_avg_pool3d_backward", "grad_output self", kStrided,
     aclnn<In, In, Out>("AdaptiveAvgPool3dBackward", kCoreFloats, 5)},
    {"aten::adaptive_max_pool2d", "self output_size", kStrided,
     aclnn<In, Ints, Out, AuxOut>("AdaptiveMaxPool2d", kFloats, 4)},
    {"aten::adaptive_max_pool3d", "self output_size", kStrided, adaptive_max_pool3d,
     aclnn<In, Ints, Out, AuxOut>("AdaptiveMaxPool3d", kCoreFloats, 5)},
    {"aten::adaptive_max_pool2d_backward", "grad_output self indices", kStrided,
     aclnn<In, In, Aux, Out>("AdaptiveMaxPool2dBackward", kCoreFloats, 4)},
    {"aten::adaptive_max_pool3d_backward", "grad_output self indices", kStrided,
     adaptive_max_pool_backward,
     aclnn<In, In, Aux, Out>("AdaptiveMaxPool3dBackward", kCoreFloats, 5)},

    {"aten::grid_sampler_2d", kGridSampler, kStrided,
     aclnn<In, In, Int, Int, Flag, Out>("GridSampler2D", kFloats, 4)},
    {"aten::grid_sampler_3d", kGridSampler, kStrided,
     aclnn<In, In, Int, Int, Flag, Out>("GridSampler3D", kFloats, 5)},
    {"aten::grid_sampler_2d_backward", kGridSamplerBackward, kStrided, grid_sampler_backward,
     aclnn<In, In, In, Int, Int, Flag, Flags, Out, Out>("GridSampler2DBackward", kFloats, 4)},
    {"aten::grid_sampler_3d_backward", kGridSamplerBackward, kStrided, grid_sampler_backward,
     aclnn<In, In, In, Int, Int, Flag, Flags, Out, Out>("GridSampler3DBackward", kFloats, 5)},
};

}  // namespace
}  // namespace npu
