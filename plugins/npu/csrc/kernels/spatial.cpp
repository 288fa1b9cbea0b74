// Pooling and grid sampling.
#include "kernel.h"

namespace npu {
namespace {

const auto MaxPool3dWithArgmaxBackward = aclnn<In, In, Aux, Ints, Ints, Ints, Ints, Flag, Out>(
    "MaxPool3dWithArgmaxBackward", kCoreFloats, 5);
const auto AvgPool3dBackward =
    aclnn<In, In, Ints, Ints, Ints, Flag, Flag, Int, Out>("AvgPool3dBackward", kCoreFloats, 5);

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

// An image as a volume one element deep, and a window's option to go with it.
Tensor as_volume(Plan& plan, const Tensor& image) { return batched(plan, image).unsqueezed(2); }
Dims with_depth(int64_t depth, Value option) {
  Dims pair = option.dims();
  return {depth, pair[0], pair[-1]};
}

void decline_dilation(Value dilation) {
  decline_if(dilation.dims().product() != 1, "CANN's max pooling has no dilation");
}

void max_pool(Plan& plan, const Tensor& self, Value kernel, Value stride, Value padding,
              Value dilation, Value ceil_mode) {
  decline_dilation(dilation);
  Tensor indices = pooling_indices(plan, self, plan.out(1));
  plan.call_listed(plan.kernel.aclnn,
                   {batched(plan, self), kernel, stride.size() ? stride : kernel, padding, dilation,
                    ceil_mode, batched(plan, plan.out()), batched(plan, indices)});
  plan.copy(plan.out(1), indices);
}

void max_pool_backward(Plan& plan, const Tensor& grad_output, const Tensor& self, Value kernel,
                       Value stride, Value padding, Value dilation, Value ceil_mode,
                       const Tensor& indices) {
  decline_dilation(dilation);
  Value step = stride.size() ? stride : kernel;
  Tensor narrow = narrowed_indices(plan, self, indices);
  if (self.is(plan.kernel.aclnn->dtypes)) {
    plan.call_listed(plan.kernel.aclnn,
                     {batched(plan, grad_output), batched(plan, self), batched(plan, narrow),
                      kernel, step, padding, dilation, ceil_mode, batched(plan, plan.out())});
    return;
  }
  // The operator for images takes only float32, though it runs the same kernel as this one.
  decline_if(!self.is(kCoreFloats), "CANN's max pooling does not take this dtype");
  plan.call(MaxPool3dWithArgmaxBackward,
            {as_volume(plan, grad_output), as_volume(plan, self), as_volume(plan, narrow),
             with_depth(1, kernel), with_depth(1, step), with_depth(0, padding), Dims{1}, ceil_mode,
             as_volume(plan, plan.out())});
}

// Where the window has the image's size, CANN's operator for images just divides by its area. That
// ignores padding, and the area has the gradient's dtype.
void avg_pool2d_backward(Plan& plan, const Tensor& grad_output, const Tensor& self, Value kernel,
                         Value stride, Value padding, Value ceil_mode, Value count_include_pad,
                         Value divisor) {
  constexpr int64_t kLargestFloat16 = 65504;
  Dims window = with_depth(1, kernel), margin = with_depth(0, padding);
  bool is_whole = window == Dims{1, self.sizes[-2], self.sizes[-1]};
  bool overflows = self.is(kF16) && window.product() > kLargestFloat16;
  if (!is_whole || (margin == Dims{0, 0, 0} && !overflows)) return in_schema_order(plan);
  plan.call(AvgPool3dBackward, {as_volume(plan, grad_output), as_volume(plan, self), window,
                                with_depth(1, stride.size() ? stride : kernel), margin, ceil_mode,
                                count_include_pad, divisor, as_volume(plan, plan.out())});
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

void grid_sampler_backward(Plan& plan, const Tensor& grad_output, const Tensor& input,
                           const Tensor& grid, Value interpolation, Value padding,
                           Value align_corners) {
  // With nothing sampled, CANN leaves the gradients unwritten.
  if (grad_output.numel() == 0) {
    for (int index : {0, 1}) {
      if (!plan.output(index).is_none()) plan.fill(plan.out(index), 0);
    }
    return;
  }
  // Bicubic sampling exists only on the AI cores, and CANN does not check before it leaves them.
  constexpr int64_t kBicubic = 2, kMostChannelsOnCores = 2048;
  decline_if(interpolation.integer() == kBicubic &&
                 (!input.is(kCoreFloats) || input.sizes[1] > kMostChannelsOnCores),
             "CANN's AI CPU has no bicubic sampling");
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
     aclnn<In, In, Aux, Ints, Ints, Ints, Ints, Flag, Out>("MaxPool2dWithIndicesBackward", kF32,
                                                           4)},
    {"aten::max_pool3d_with_indices_backward", kMaxPoolBackward, kStrided, max_pool_backward,
     MaxPool3dWithArgmaxBackward},
    {"aten::max_unpool2d", "self indices output_size", kStrided,
     aclnn<In, Aux, Ints, Out>("MaxUnpool2d", kIeeeFloats | kIntegers, 4)},
    {"aten::max_unpool3d", "self indices output_size stride padding", kStrided,
     aclnn<In, Aux, Ints, Ints, Ints, Out>("MaxUnpool3d", kIeeeFloats | kIntegers, 5)
         .dense_outputs()},

    {"aten::avg_pool2d", kAvgPool, kStrided,
     aclnn<In, Ints, Ints, Ints, Flag, Flag, Int, ExactMath, Out>("AvgPool2d", kCoreFloats, 4)},
    {"aten::avg_pool3d", kAvgPool, kStrided,
     aclnn<In, Ints, Ints, Ints, Flag, Flag, Int, Out>("AvgPool3d", kCoreFloats, 5)},
    {"aten::avg_pool2d_backward", kAvgPoolBackward, kStrided, avg_pool2d_backward,
     aclnn<In, In, Ints, Ints, Ints, Flag, Flag, Int, ExactMath, Out>("AvgPool2dBackward",
                                                                      kCoreFloats, 4)},
    {"aten::avg_pool3d_backward", kAvgPoolBackward, kStrided, AvgPool3dBackward},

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
     aclnn<In, In, Int, Int, Flag, Out>("GridSampler2D", kFloats, 4).since({9, 1}, kBf16)},
    {"aten::grid_sampler_3d", kGridSampler, kStrided,
     aclnn<In, In, Int, Int, Flag, Out>("GridSampler3D", kFloats, 5)},
    {"aten::grid_sampler_2d_backward", kGridSamplerBackward, kStrided, grid_sampler_backward,
     aclnn<In, In, In, Int, Int, Flag, Flags, Out, Out>("GridSampler2DBackward", kFloats, 4)},
    {"aten::grid_sampler_3d_backward", kGridSamplerBackward, kStrided, grid_sampler_backward,
     aclnn<In, In, In, Int, Int, Flag, Flags, Out, Out>("GridSampler3DBackward", kFloats, 5)},
};

}  // namespace
}  // namespace npu
