// Convolution, pooling, padding and sampling.
#include "shape_rules/common.h"

namespace devicehub {
namespace {

// One number may stand for all `count` dimensions.
c10::DimVector per_dimension(const c10::IValue& list, size_t count, int64_t least) {
  c10::DimVector values = list.toDimVector();
  if (values.size() == 1) values.resize(count, values[0]);
  require(values.size() == count);
  for (int64_t value : values) require(value >= least);
  return values;
}

// Channels, perhaps a batch before them, and `count` spatial dimensions. Only the batch may be
// empty.
void require_image(const at::Tensor& image, int64_t count) {
  require(image.dim() == count + 1 || image.dim() == count + 2);
  for (int64_t dim = -count - 1; dim < 0; ++dim) require(image.size(dim) > 0);
}

c10::DimVector with_trailing(c10::IntArrayRef sizes, c10::IntArrayRef trailing) {
  c10::DimVector result(sizes);
  std::copy(trailing.rbegin(), trailing.rend(), result.rbegin());
  return result;
}

int64_t window_count(int64_t size, int64_t kernel, int64_t stride, int64_t padding,
                     int64_t dilation, bool ceil_mode = false) {
  const int64_t room =
      size + 2 * padding - dilation * (kernel - 1) - 1 + (ceil_mode ? stride - 1 : 0);
  require(room >= 0);
  const int64_t count = room / stride + 1;
  return ceil_mode && (count - 1) * stride >= size + padding ? count - 1 : count;
}

at::MemoryFormat convolution_format(const at::Tensor& input, const at::Tensor& weight) {
  const at::MemoryFormat format = input.suggest_memory_format();
  return format != at::MemoryFormat::Contiguous ? format : weight.suggest_memory_format();
}

// `first` is the position of the strides, which the other settings follow.
c10::DimVector convolved(const Inputs& in, const at::Tensor& input, const at::Tensor& weight,
                         size_t first) {
  const int64_t count = weight.dim() - 2, groups = in[first + 5].toInt();
  require(count >= 1 && count <= 3 && input.dim() == weight.dim() && groups > 0 &&
          weight.numel() > 0 && weight.size(0) % groups == 0);
  require_image(input, count);
  const auto stride = per_dimension(in[first], count, 1);
  const auto padding = per_dimension(in[first + 1], count, 0);
  const auto dilation = per_dimension(in[first + 2], count, 1);
  const auto extra = per_dimension(in[first + 4], count, 0);
  const bool transposed = in[first + 3].toBool();
  const int64_t narrow = weight.size(0), wide = weight.size(1) * groups;
  require(input.size(1) == (transposed ? narrow : wide));

  c10::DimVector sizes{input.size(0), transposed ? wide : narrow};
  for (int64_t i = 0; i < count; ++i) {
    const int64_t size = input.size(i + 2), kernel = weight.size(i + 2);
    require(!transposed || extra[i] < std::max(stride[i], dilation[i]));
    sizes.push_back(transposed ? (size - 1) * stride[i] - 2 * padding[i] +
                                     dilation[i] * (kernel - 1) + extra[i] + 1
                               : window_count(size, kernel, stride[i], padding[i], dilation[i]));
    require(sizes.back() > 0);
  }
  return sizes;
}

Results convolution(const Inputs& in) {
  require_one_dtype(in, {0, 1, 2});
  const auto sizes = convolved(in, in.tensor(0), in.tensor(1), 3);
  require(!in.given(2) || in.tensor(2).sizes().equals({sizes[1]}));
  return Specs{contiguous_spec(sizes, in.dtype(0), convolution_format(in.tensor(0), in.tensor(1)))};
}

Results convolution_backward(const Inputs& in) {
  require_one_dtype(in, {0, 1, 2});
  const at::Tensor &input = in.tensor(1), &weight = in.tensor(2);
  require(in.tensor(0).sizes().equals(convolved(in, input, weight, 4)));
  const at::MemoryFormat format = convolution_format(input, weight);
  return masked({contiguous_spec(input.sizes(), in.dtype(0), format),
                 contiguous_spec(weight.sizes(), in.dtype(0), format),
                 contiguous_spec({in.tensor(0).size(1)}, in.dtype(0))},
                in[10]);
}

// Only a batched image can be channels last.
Spec image_spec(const at::Tensor& image, c10::IntArrayRef sizes, int64_t count) {
  return image.dim() == count + 2 ? in_memory_format_of(image, sizes)
                                  : contiguous_spec(sizes, image.scalar_type());
}

c10::DimVector pooled3d(const Inputs& in, size_t self) {
  const at::Tensor& image = in.tensor(self);
  require_image(image, 3);
  const auto kernel = per_dimension(in[self + 1], 3, 1);
  const auto stride = in[self + 2].toListRef().empty() ? kernel : per_dimension(in[self + 2], 3, 1);
  const auto padding = per_dimension(in[self + 3], 3, 0),
             dilation = per_dimension(in[self + 4], 3, 1);
  c10::DimVector counts;
  for (int i = 0; i < 3; ++i) {
    require(padding[i] <= kernel[i] / 2);
    counts.push_back(window_count(image.size(i - 3), kernel[i], stride[i], padding[i], dilation[i],
                                  in[self + 5].toBool()));
  }
  return with_trailing(image.sizes(), counts);
}

Results max_pool3d(const Inputs& in) {
  Spec values = image_spec(in.tensor(0), pooled3d(in, 0), 3), indices = values;
  indices.dtype = at::kLong;
  return Specs{values, indices};
}

Results max_pool3d_backward(const Inputs& in) {
  require_one_dtype(in, {0, 1});
  require(in.tensor(0).sizes().equals(pooled3d(in, 1)) &&
          in.tensor(7).sizes() == in.tensor(0).sizes());
  return Specs{image_spec(in.tensor(1), in.tensor(1).sizes(), 3)};
}

// Input `kSizes` gives the result's spatial sizes.
template <int kCount, size_t kSizes>
Results resized(const Inputs& in) {
  const at::Tensor& image = in.tensor(0);
  require_floating(in, 0);
  require_image(image, kCount);
  require(in[kSizes].toListRef().size() == kCount);
  const auto sizes = with_trailing(image.sizes(), per_dimension(in[kSizes], kCount, 0));
  return Specs{image_spec(image, sizes, kCount)};
}

template <int kCount>
Results unpooled(const Inputs& in) {
  require(in.dtype(1) == at::kLong && in.tensor(1).sizes() == in.tensor(0).sizes());
  if (kCount == 3) {
    require(in[3].toListRef().size() == 3 && in[4].toListRef().size() == 3);
    per_dimension(in[3], 3, 1);
  }
  return resized<kCount, 2>(in);
}

// The gradient for the image that is input 1.
template <int kCount>
Results image_gradient(const Inputs& in) {
  require_one_dtype(in, {0, 1});
  const at::Tensor &grad = in.tensor(0), &image = in.tensor(1);
  require_image(grad, kCount);
  require(
      grad.dim() == image.dim() &&
      grad.sizes().equals(with_trailing(image.sizes(), grad.sizes().slice(grad.dim() - kCount))));
  return Specs{image_spec(image, image.sizes(), kCount)};
}

// The list has a pair for each dimension, starting with the last.
c10::DimVector padded(const at::Tensor& tensor, const c10::IValue& list) {
  const auto padding = list.toDimVector();
  require(padding.size() % 2 == 0 && std::ssize(padding) <= 2 * tensor.dim());
  c10::DimVector sizes(tensor.sizes());
  for (size_t i = 0; i < padding.size(); i += 2) {
    int64_t& size = sizes.rbegin()[i / 2];
    require(size + std::min<int64_t>(padding[i], 0) + std::min<int64_t>(padding[i + 1], 0) >= 0);
    size += padding[i] + padding[i + 1];
  }
  return sizes;
}

Results reflection_pad2d(const Inputs& in) {
  const at::Tensor& image = in.tensor(0);
  const auto padding = in[1].toDimVector();
  require_image(image, 2);
  require(padding.size() == 4 && in.dtype(0) != at::kBool);
  for (int i = 0; i < 4; ++i) require(padding[i] < image.size(-1 - i / 2));
  return Specs{image_spec(image, padded(image, in[1]), 2)};
}

template <int kCount>
Results padding_gradient(const Inputs& in) {
  require(in.tensor(0).sizes().equals(padded(in.tensor(1), in[2])));
  return image_gradient<kCount>(in);
}

// The sizes of the kernel and of the grid of its positions over `sizes`, from four lists at
// `first`.
std::pair<int64_t, int64_t> sliding_blocks(const Inputs& in, c10::IntArrayRef sizes, size_t first) {
  for (size_t i = first; i < first + 4; ++i) require(in[i].toListRef().size() == 2);
  const auto kernel = per_dimension(in[first], 2, 1), dilation = per_dimension(in[first + 1], 2, 1);
  const auto padding = per_dimension(in[first + 2], 2, 0),
             stride = per_dimension(in[first + 3], 2, 1);
  int64_t positions = 1;
  for (int i = 0; i < 2; ++i) {
    positions *= window_count(sizes[i], kernel[i], stride[i], padding[i], dilation[i]);
  }
  return {kernel[0] * kernel[1], positions};
}

Results im2col(const Inputs& in) {
  const at::Tensor& image = in.tensor(0);
  require_image(image, 2);
  require(!c10::isIntegralType(in.dtype(0), false));
  const auto [block, positions] = sliding_blocks(in, image.sizes().slice(image.dim() - 2), 1);
  c10::DimVector sizes(image.sizes().slice(0, image.dim() - 3));
  sizes.append({image.size(-3) * block, positions});
  return Specs{contiguous_spec(sizes, in.dtype(0))};
}

Results col2im(const Inputs& in) {
  const at::Tensor& columns = in.tensor(0);
  require_image(columns, 1);
  require(!c10::isIntegralType(in.dtype(0), false));
  const auto plane = per_dimension(in[1], 2, 1);
  const auto [block, positions] = sliding_blocks(in, plane, 2);
  require(columns.size(-2) % block == 0 && columns.size(-1) == positions);
  c10::DimVector sizes(columns.sizes().slice(0, columns.dim() - 2));
  sizes.append({columns.size(-2) / block, plane[0], plane[1]});
  return Specs{contiguous_spec(sizes, in.dtype(0))};
}

// The input at `first`, then the grid and the two modes.
c10::DimVector sampled(const Inputs& in, size_t first, int64_t count) {
  constexpr int64_t kBicubic = 2;
  require_floating(in, first);
  require_one_dtype(in, {first, first + 1});
  const at::Tensor &input = in.tensor(first), &grid = in.tensor(first + 1);
  require_image(input, count);
  require(input.dim() == count + 2 && grid.dim() == input.dim() && grid.size(0) == input.size(0) &&
          grid.size(-1) == count && (count == 2 || in[first + 2].toInt() != kBicubic));
  return with_trailing(input.sizes(), grid.sizes().slice(1, count));
}

template <int kCount>
Results grid_sampler(const Inputs& in) {
  return Specs{contiguous_spec(sampled(in, 0, kCount), in.dtype(0))};
}

// The grid's gradient is there whatever the mask says.
template <int kCount>
Results grid_sampler_backward(const Inputs& in) {
  require(in.tensor(0).sizes().equals(sampled(in, 1, kCount)));
  return Specs{in[6].toListRef()[0].toBool() ? contiguous_like(in, 1) : Spec{},
               contiguous_like(in, 2)};
}

const Rules kSpatial{
    {"convolution", convolution},
    {"convolution_backward", convolution_backward},
    {"max_pool3d_with_indices", max_pool3d},
    {"max_pool3d_with_indices_backward", max_pool3d_backward},
    {"max_unpool2d", unpooled<2>},
    {"max_unpool3d", unpooled<3>},
    {"_adaptive_avg_pool2d", resized<2, 1>},
    {"_adaptive_avg_pool3d", resized<3, 1>},
    {"_adaptive_avg_pool2d_backward", image_gradient<2>},
    {"_adaptive_avg_pool3d_backward", image_gradient<3>},
    {"constant_pad_nd",
     [](const Inputs& in) -> Results {
       require_fits(in[2], in.dtype(0));
       return Specs{in_memory_format_of(in.tensor(0), padded(in.tensor(0), in[1]))};
     }},
    {"reflection_pad2d", reflection_pad2d},
    {"reflection_pad2d_backward replication_pad2d_backward", padding_gradient<2>},
    {"replication_pad3d_backward", padding_gradient<3>},
    {"im2col", im2col},
    {"col2im", col2im},
    {"grid_sampler_2d", grid_sampler<2>},
    {"grid_sampler_3d", grid_sampler<3>},
    {"grid_sampler_2d_backward", grid_sampler_backward<2>},
    {"grid_sampler_3d_backward", grid_sampler_backward<3>},
};

}  // namespace
}  // namespace devicehub
