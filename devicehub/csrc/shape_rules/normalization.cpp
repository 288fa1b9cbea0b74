// Batch, layer, RMS and group normalization.
#include <ATen/OpMathType.h>

#include "shape_rules/common.h"

namespace devicehub {
namespace {

// Beside a half-precision input, the parameters and statistics may all be float32 instead.
at::ScalarType parameter_dtype(const Inputs& in, size_t input,
                               std::initializer_list<size_t> parameters) {
  require_floating(in, input);
  std::optional<at::ScalarType> common;
  for (size_t i : parameters) {
    if (!in.given(i)) continue;
    require(common.value_or(in.dtype(i)) == in.dtype(i));
    common = in.dtype(i);
  }
  const at::ScalarType dtype = common.value_or(in.dtype(input));
  require(dtype == in.dtype(input) || dtype == at::toOpMathType(in.dtype(input)));
  return dtype;
}

Results batch_norm(const Inputs& in, bool training, std::initializer_list<size_t> parameters) {
  const at::Tensor& input = in.tensor(0);
  require(input.dim() >= 2 && input.numel() > 0);
  require_sizes(in, parameters, {input.size(1)});
  const Spec saved =
      contiguous_spec({training ? input.size(1) : 0}, parameter_dtype(in, 0, parameters));
  return Specs{
      input.is_contiguous() ? contiguous_like(in, 0) : in_memory_format_of(input, input.sizes()),
      saved, saved};
}

Results batch_norm_with_running(const Inputs& in) {
  require(in.given(3) == in.given(4) && (in.given(3) || in[5].toBool()));
  return batch_norm(in, in[5].toBool(), {1, 2, 3, 4});
}

Results batch_norm_backward(const Inputs& in) {
  const at::Tensor& input = in.tensor(1);
  require_one_dtype(in, {0, 1});
  require(input.dim() >= 2 && input.numel() > 0 && in.tensor(0).sizes() == input.sizes());
  const size_t mean = in[7].toBool() ? 5 : 3;
  require(in.given(mean) && in.given(mean + 1));
  require_sizes(in, {2, mean, mean + 1}, {input.size(1)});
  const Spec gradient =
      contiguous_spec({input.size(1)}, parameter_dtype(in, 1, {2, mean, mean + 1}));
  return masked({in_memory_format_of(input, input.sizes()), gradient, gradient}, in[9]);
}

c10::DimVector statistics_sizes(const at::Tensor& input, c10::IntArrayRef normalized) {
  const int64_t leading = input.dim() - std::ssize(normalized);
  require(!normalized.empty() && leading >= 0 && input.sizes().slice(leading) == normalized);
  c10::DimVector sizes(input.sizes().slice(0, leading));
  sizes.resize(input.dim(), 1);
  return sizes;
}

Results layer_norm(const Inputs& in) {
  const auto normalized = in[1].toDimVector();
  require_sizes(in, {2, 3}, normalized);
  const Spec statistic =
      contiguous_spec(statistics_sizes(in.tensor(0), normalized), parameter_dtype(in, 0, {2, 3}));
  return Specs{contiguous_like(in, 0), statistic, statistic};
}

Results layer_norm_backward(const Inputs& in) {
  const auto normalized = in[2].toDimVector();
  require_one_dtype(in, {0, 1});
  require_sizes(in, {0}, in.tensor(1).sizes());
  require_sizes(in, {3, 4}, statistics_sizes(in.tensor(1), normalized));
  require_sizes(in, {5, 6}, normalized);
  const Spec gradient = contiguous_spec(normalized, parameter_dtype(in, 1, {5, 6}));
  return masked({contiguous_like(in, 1), gradient, gradient}, in[7]);
}

Results rms_norm(const Inputs& in) {
  const at::Tensor& input = in.tensor(0);
  const auto normalized = in[1].toDimVector();
  require_floating(in, 0);
  require_one_dtype(in, {0, 2});
  require_sizes(in, {2}, normalized);
  return Specs{in_memory_format_of(input, input.sizes()),
               contiguous_spec(statistics_sizes(input, normalized), at::toOpMathType(in.dtype(0)))};
}

Results rms_norm_backward(const Inputs& in) {
  const auto normalized = in[2].toDimVector();
  require_one_dtype(in, {0, 1, 4});
  require_sizes(in, {0}, in.tensor(1).sizes());
  require_sizes(in, {3}, statistics_sizes(in.tensor(1), normalized));
  return masked({contiguous_like(in, 1), contiguous_spec(normalized, in.dtype(1))}, in[5]);
}

// From N, C, HxW and the number of groups at `first`.
c10::DimVector group_sizes(const Inputs& in, const at::Tensor& input, size_t first) {
  const int64_t batch = in[first].toInt(), channels = in[first + 1].toInt();
  const int64_t groups = in[first + 3].toInt();
  require(groups > 0 && channels % groups == 0 && input.dim() >= 2 && input.size(1) == channels &&
          input.numel() == batch * channels * in[first + 2].toInt());
  return {batch, groups};
}

Results group_norm(const Inputs& in) {
  const at::Tensor& input = in.tensor(0);
  const Spec statistic = contiguous_spec(group_sizes(in, input, 3), parameter_dtype(in, 0, {1, 2}));
  require_sizes(in, {1, 2}, {input.size(1)});
  return Specs{in_memory_format_of(input, input.sizes()), statistic, statistic};
}

Results group_norm_backward(const Inputs& in) {
  const at::Tensor& input = in.tensor(1);
  require_one_dtype(in, {0, 1});
  require_sizes(in, {2, 3}, group_sizes(in, input, 5));
  require_sizes(in, {0}, input.sizes());
  require_sizes(in, {4}, {input.size(1)});
  const Spec gradient = contiguous_spec({input.size(1)}, parameter_dtype(in, 1, {2, 3, 4}));
  return masked({in_memory_format_of(input, input.sizes()), gradient, gradient}, in[9]);
}

const Rules kNormalization{
    {"native_batch_norm _native_batch_norm_legit", batch_norm_with_running},
    {"_native_batch_norm_legit.no_stats",
     [](const Inputs& in) {
       require(in[3].toBool());
       return batch_norm(in, true, {1, 2});
     }},
    {"native_batch_norm_backward", batch_norm_backward},
    {"native_layer_norm", layer_norm},
    {"native_layer_norm_backward", layer_norm_backward},
    {"_fused_rms_norm", rms_norm},
    {"_fused_rms_norm_backward", rms_norm_backward},
    {"native_group_norm", group_norm},
    {"native_group_norm_backward", group_norm_backward},
};

}  // namespace
}  // namespace devicehub
