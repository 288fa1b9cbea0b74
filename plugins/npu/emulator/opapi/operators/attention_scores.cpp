#include "opapi/operators/attention_scores.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>

namespace emulator {

Tensor byHeads(In x, Text layout, int64_t count) {
  std::string axes(layout);
  Tensor view = x;
  if (axes.back() == 'H') {
    view = x.unflatten(-1, {count, x.size(-1) / count});
    axes.replace(axes.size() - 1, 1, "ND");
  }
  std::ranges::replace(axes, 'T', 'S');
  if (axes.size() == 3) view = view.unsqueeze(0), axes.insert(0, "B");
  Shape order;
  for (const char axis : Text("BNSD")) order.push_back(axes.find(axis));
  return view.permute(order);
}

std::pair<Tensor, Tensor> Sparsity::band(int64_t rows, int64_t columns) const {
  const Tensor diagonal =
      at::arange(rows, at::kLong).unsqueeze(1) + (mode >= kCausalFromEnd ? columns - rows : 0);
  const int64_t far = 2 * (rows + columns);
  if (mode == kCausalFromStart || mode == kCausalFromEnd) return {diagonal - far, diagonal};
  return {diagonal - std::clamp(before, -far, far), diagonal + std::clamp(after, -far, far)};
}

Tensor Sparsity::outsideBand(int64_t rows, int64_t columns) const {
  const auto [first, last] = band(rows, columns);
  const Tensor keys = at::arange(columns, at::kLong);
  return (first <= 0).all().item<bool>() ? keys > last : (keys > last) | (keys < first);
}

Tensor Sparsity::forbidden(In mask, int64_t rows, int64_t columns) const {
  const auto corner = [&](int64_t height, int64_t width) {
    return mask.slice(-2, 0, height).slice(-1, 0, width).to(at::kBool);
  };
  if (mode == kWholeMask) return corner(rows, columns);
  if (mode == kDefault) return corner(rows, columns) | outsideBand(rows, columns);
  require(corner(2, 2).reshape({2, 2}).equal(at::ones({2, 2}, at::kBool).triu(1)), kRefused,
          "sparse mode ", mode, " takes a mask that is true above the diagonal");
  return outsideBand(rows, columns);
}

bool Sparsity::emptiesRows(int64_t rows, int64_t columns) const {
  if (mode == kWholeMask) return false;
  const auto [first, last] = band(rows, columns);
  return (first.clamp_min(0) > last.clamp_max(columns - 1)).any().item<bool>();
}

}  // namespace emulator
