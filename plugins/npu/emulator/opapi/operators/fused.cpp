// The fused steps of large language models: gates, and sorting tokens by expert.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "opapi/operators/common.h"
#include "opapi/operators/fused_rules.h"

namespace emulator {
namespace {

// The half that is activated, and the half that it multiplies.
std::pair<Tensor, Tensor> halves(In x, int64_t dim, bool activate_left) {
  const Tensors both = x.chunk(2, dim);
  return {both[!activate_left], both[activate_left]};
}

// For each choice of an expert, its row among the permuted tokens; zeros if that was dropped.
Tensor rowsAt(In permuted, In places) {
  return at::constant_pad_nd(permuted, {0, 0, 0, places.numel() - permuted.size(0)})
      .index_select(0, places);
}

}  // namespace

ACLNN(SwiGlu, takes({FLOATS}).dense({0, 1}).generated().check(halvesForGate),
      [](In x, int64_t dim, Out) {
        const auto [gate, value] = halves(x, dim, true);
        return at::silu(gate) * value;
      });
ACLNN(SwiGluGrad, takes({FLOATS}).dense({0, 2}).generated().check(halvesForGate),
      [](In grad, In x, int64_t dim, Out) {
        const auto [gate, value] = halves(x, dim, true);
        return at::cat({at::silu_backward(grad * value, gate), grad * at::silu(gate)}, dim);
      });
ACLNN(GeGluV3, takes({FLOATS}).check(halvesForGate),
      [](In x, int64_t dim, int64_t mode, bool left, Out, Out) {
        const auto [gate, value] = halves(x, dim, left);
        const Tensor gelu = at::gelu(gate, approximation(mode));
        return std::tuple(gelu * value, gelu);
      });
ACLNN(GeGluV3Backward, takes({FLOATS}).check(halvesForGate),
      [](In grad, In x, In gelu, int64_t dim, int64_t mode, bool left, Out) {
        const auto [gate, value] = halves(x, dim, left);
        const Tensor of_gate = at::gelu_backward(grad * value, gate, approximation(mode)),
                     of_value = grad * gelu;
        return at::cat({left ? of_gate : of_value, left ? of_value : of_gate}, dim);
      });
// The axes from dim on count as one row. Rows after the groups stay unwritten.
ACLNN(ClippedSwiglu, takes({FLOATS, I64, FLOATS}).generated().check(suitsClippedGate),
      [](In x, Opt groups, int64_t dim, double alpha, double limit, double bias, bool interleaved,
         Out out) {
        const int64_t width = x.flatten(dim).size(-1);
        const Tensor rows =
            x.reshape({-1, width}).slice(0, 0, groups ? groups->sum().item<int64_t>() : x.numel());
        const Tensors pair = interleaved ? rows.unflatten(1, {-1, 2}).unbind(2) : rows.chunk(2, 1);
        const Tensor gate = pair[0].clamp_max(limit);
        assign(out.view({-1, width / 2}).slice(0, 0, rows.size(0)),
               gate * (alpha * gate).sigmoid() * (pair[1].clamp(-limit, limit) + bias));
      });

// The second result says where each choice went, not where each row came from.
ACLNN(MoeTokenPermute, moves({FLOATS, INDEX, FLOATS, I32}).generated().check(suitsRouting),
      [](In tokens, In experts, int64_t kept, bool, Out, Out) {
        const Tensor order = experts.flatten().argsort(true, 0, false);
        const Tensor sources = order.floor_divide(experts.numel() / tokens.size(0));
        return std::tuple(tokens.index_select(0, kept ? sources.slice(0, 0, kept) : sources),
                          order.argsort());
      });
ACLNN(MoeTokenPermuteGrad, takes({FLOATS, I32, FLOATS}).generated().check(suitsRouting),
      [](In grad, In places, int64_t choices, bool, Out) {
        return rowsAt(grad, places).unflatten(0, {-1, choices}).sum(1);
      });
ACLNN(MoeTokenUnpermute, takes({FLOATS, I32, FLOATS}).generated().check(suitsRouting),
      [](In permuted, In places, Opt weights, bool, OptInts, Out) {
        const Tensor rows = rowsAt(permuted, places);
        return weights ? (rows.unflatten(0, weights->sizes()) * weights->unsqueeze(-1)).sum(1)
                       : rows;
      });
ACLNN(MoeTokenUnpermuteGrad, takes({FLOATS, FLOATS, I32, FLOATS}).generated().check(suitsRouting),
      [](Opt permuted, In grad, In places, Opt weights, bool, OptInts, Out out, OptOut) {
        const Tensor each =
            weights ? (grad.unsqueeze(1) * weights->unsqueeze(-1)).flatten(0, 1) : grad;
        const Tensor of_rows = each.index_select(0, places.argsort()).slice(0, 0, out.size(0));
        if (!weights) return std::tuple(of_rows, Tensor());
        return std::tuple(
            of_rows,
            (rowsAt(permuted.value(), places).unflatten(0, weights->sizes()) * grad.unsqueeze(1))
                .sum(-1));
      });

}  // namespace emulator
