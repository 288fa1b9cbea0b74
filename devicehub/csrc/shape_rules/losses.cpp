// The losses that are not structured.
#include "shape_rules/common.h"

namespace devicehub {
namespace {

constexpr int64_t kNoReduction = 0;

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

const Rules kLosses{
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
};

}  // namespace
}  // namespace devicehub
