// Normalization, attention, losses and the activations that are not pointwise.
#include <ATen/OpMathType.h>

#include "rules/common.h"

namespace devicehub {
namespace {

constexpr int64_t kNoReduction = 0;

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

void require_sizes(const Inputs& in, std::initializer_list<size_t> positions,
                   c10::IntArrayRef sizes) {
  for (size_t i : positions) require(!in.given(i) || in.tensor(i).sizes() == sizes);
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

// Shaped [batch, heads, length, ...], with the heads inside the length in memory.
Spec heads_interleaved(c10::DimVector sizes, at::ScalarType dtype) {
  std::swap(sizes[1], sizes[2]);
  Spec spec = contiguous_spec(sizes, dtype);
  std::swap(spec.sizes[1], spec.sizes[2]);
  std::swap(spec.strides[1], spec.strides[2]);
  return spec;
}

void require_attention(const Inputs& in, size_t first, size_t mask) {
  const at::Tensor &query = in.tensor(first), &key = in.tensor(first + 1);
  require_floating(in, first);
  require_one_dtype(in, {first, first + 1, first + 2});
  require(query.dim() == 4 && key.dim() == 4 && key.sizes() == in.tensor(first + 2).sizes() &&
          query.size(0) == key.size(0) && query.size(3) == key.size(3) && key.size(1) > 0 &&
          query.size(1) % key.size(1) == 0);
  require(!in.given(mask) ||
          (in.tensor(mask).is_floating_point() &&
           broadcasts_to(in.tensor(mask).sizes(),
                         {query.size(0), query.size(1), query.size(2), key.size(2)})));
}

Results attention(const Inputs& in) {
  require_attention(in, 0, 5);
  const at::Tensor& query = in.tensor(0);
  return Specs{
      dense_like(query, in.dtype(0)),
      heads_interleaved(c10::DimVector(query.sizes().slice(0, 3)), at::toOpMathType(in.dtype(0)))};
}

Results attention_backward(const Inputs& in) {
  require_attention(in, 1, 8);
  require_sizes(in, {0, 4}, in.tensor(1).sizes());
  Specs gradients;
  for (size_t i : {1, 2, 3}) {
    gradients.push_back(heads_interleaved(c10::DimVector(in.tensor(i).sizes()), in.dtype(i)));
  }
  return gradients;
}

// The inputs at `positions` are alike; `reduction` is the position of that argument.
Results elementwise_loss(const Inputs& in, std::initializer_list<size_t> positions,
                         size_t reduction) {
  require_floating(in, 0);
  require_one_dtype(in, positions);
  for (size_t i : positions) {
    require(!in.given(i) || broadcasts_to(in.tensor(i).sizes(), in.tensor(0).sizes()));
  }
  require_sizes(in, {1}, in.tensor(0).sizes());
  return Specs{in[reduction].toInt() == kNoReduction ? dense_like(in.tensor(0), in.dtype(0))
                                                     : contiguous_spec({}, in.dtype(0))};
}

Results elementwise_loss_backward(const Inputs& in) {
  require_floating(in, 1);
  require_one_dtype(in, {0, 1, 2});
  for (size_t i : {0, 2}) require(broadcasts_to(in.tensor(i).sizes(), in.tensor(1).sizes()));
  return Specs{contiguous_like(in, 1)};
}

// The scores at `first`, then the target and the class weights.
void require_pixel_classes(const Inputs& in, size_t first) {
  const at::Tensor& scores = in.tensor(first);
  require_floating(in, first);
  require_one_dtype(in, {first, first + 2});
  require(scores.dim() == 4 && in.dtype(first + 1) == at::kLong);
  require_sizes(in, {first + 1}, {scores.size(0), scores.size(2), scores.size(3)});
  require_sizes(in, {first + 2}, {scores.size(1)});
}

Results nll_loss2d(const Inputs& in) {
  require_pixel_classes(in, 0);
  const Spec number = contiguous_spec({}, in.dtype(0));
  const bool each = in[3].toInt() == kNoReduction;
  return Specs{each ? contiguous_spec(in.tensor(1).sizes(), in.dtype(0)) : number, number};
}

Results multilabel_margin_loss(const Inputs& in) {
  const at::Tensor& scores = in.tensor(0);
  require_floating(in, 0);
  require(scores.dim() <= 2 && scores.numel() > 0 && in.dtype(1) == at::kLong);
  require_sizes(in, {1}, scores.sizes());
  const bool each = in[2].toInt() == kNoReduction && scores.dim() == 2;
  return Specs{contiguous_spec(scores.sizes().slice(0, each), in.dtype(0)), contiguous_like(in, 0)};
}

Results ctc_loss(const Inputs& in) {
  const at::Tensor &scores = in.tensor(0), &targets = in.tensor(1);
  const auto input_lengths = in[2].toDimVector(), target_lengths = in[3].toDimVector();
  require_floating(in, 0);
  require(scores.dim() == 3 && scores.numel() > 0 && in[4].toInt() >= 0 &&
          in[4].toInt() < scores.size(2) && std::ssize(input_lengths) == scores.size(1) &&
          std::ssize(target_lengths) == scores.size(1));
  int64_t longest = 0, total = 0;
  for (int64_t length : input_lengths) require(length >= 0 && length <= scores.size(0));
  for (int64_t length : target_lengths) {
    require(length >= 0);
    longest = std::max(longest, length);
    total += length;
  }
  require(targets.dim() == 1 ? targets.size(0) == total
                             : targets.dim() == 2 && targets.size(0) == scores.size(1) &&
                                   targets.size(1) >= longest);
  return Specs{contiguous_spec({scores.size(1)}, in.dtype(0)),
               contiguous_spec({scores.size(1), scores.size(0), 2 * longest + 1}, in.dtype(0))};
}

Results glu_backward(const Inputs& in) {
  require_one_dtype(in, {0, 1});
  c10::DimVector doubled(in.tensor(0).sizes());
  require(!doubled.empty());
  doubled[wrapped_dim(in, 0, 2)] *= 2;
  require_sizes(in, {1}, doubled);
  return Specs{contiguous_like(in, 1)};
}

// The cells have no CPU kernel to leave unusual calls to. Those are decomposed.
bool has_lstm_shapes(const Inputs& in, size_t cell, std::initializer_list<size_t> like_cell,
                     std::initializer_list<size_t> gates, std::initializer_list<size_t> biases) {
  const at::Tensor& state = in.tensor(cell);
  const auto all = [&](std::initializer_list<size_t> positions, c10::IntArrayRef sizes) {
    return std::ranges::all_of(positions, [&](size_t i) {
      return !in.given(i) || (in.dtype(i) == in.dtype(cell) && in.tensor(i).sizes() == sizes);
    });
  };
  return state.dim() == 2 && all(like_cell, state.sizes()) &&
         all(gates, {state.size(0), 4 * state.size(1)}) && all(biases, {4 * state.size(1)});
}

Results lstm_cell(const Inputs& in) {
  if (!has_lstm_shapes(in, 2, {}, {0, 1}, {3, 4}) || in.given(3) != in.given(4)) return kUnknown;
  return Specs{contiguous_like(in, 2), contiguous_like(in, 2), contiguous_like(in, 0)};
}

Results lstm_cell_backward(const Inputs& in) {
  if (!has_lstm_shapes(in, 2, {0, 1, 3}, {4}, {})) return kUnknown;
  return Specs{contiguous_like(in, 4), contiguous_like(in, 2),
               in[5].toBool() ? contiguous_spec({in.tensor(4).size(1)}, in.dtype(4)) : Spec{}};
}

const Rules kLayers{
    {"_thnn_fused_lstm_cell", lstm_cell},
    {"_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward},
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

    {"_scaled_dot_product_flash_attention_for_cpu", attention},
    {"devicehub::attention",
     [](const Inputs& in) -> Results {
       require_attention(in, 0, 5);
       return Specs{dense_like(in.tensor(0), in.dtype(0))};
     }},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward},

    {"soft_margin_loss", [](const Inputs& in) { return elementwise_loss(in, {0, 1}, 2); }},
    {"binary_cross_entropy", [](const Inputs& in) { return elementwise_loss(in, {0, 1, 2}, 3); }},
    {"binary_cross_entropy_with_logits",
     [](const Inputs& in) { return elementwise_loss(in, {0, 1, 2, 3}, 4); }},
    {"mse_loss_backward smooth_l1_loss_backward soft_margin_loss_backward "
     "binary_cross_entropy_backward",
     elementwise_loss_backward},
    {"nll_loss2d_forward", nll_loss2d},
    {"nll_loss2d_backward",
     [](const Inputs& in) -> Results {
       require_pixel_classes(in, 1);
       return Specs{contiguous_like(in, 1)};
     }},
    {"multilabel_margin_loss_forward", multilabel_margin_loss},
    {"_ctc_loss", ctc_loss},
    {"_ctc_loss_backward",
     [](const Inputs& in) -> Results { return Specs{contiguous_like(in, 1)}; }},

    {"glu_backward", glu_backward},
    {"log_sigmoid_forward",
     [](const Inputs& in) -> Results {
       require_floating(in, 0);
       return Specs{contiguous_like(in, 0), contiguous_like(in, 0)};
     }},
    {"log_sigmoid_backward",
     [](const Inputs& in) -> Results {
       require_one_dtype(in, {0, 1});
       require_sizes(in, {0}, in.tensor(1).sizes());
       return Specs{dense_like(in.tensor(0), in.dtype(0))};
     }},
};

}  // namespace
}  // namespace devicehub
