// Attention, the LSTM cell and the activations that are not pointwise.
#include <ATen/OpMathType.h>

#include "shape_rules/common.h"

namespace devicehub {
namespace {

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
          ((in.dtype(mask) == in.dtype(first) || in.dtype(mask) == at::kFloat) &&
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

    {"_scaled_dot_product_flash_attention_for_cpu", attention},
    {"devicehub::attention",
     [](const Inputs& in) -> Results {
       require_attention(in, 0, 5);
       return Specs{dense_like(in.tensor(0), in.dtype(0))};
     }},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward},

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
