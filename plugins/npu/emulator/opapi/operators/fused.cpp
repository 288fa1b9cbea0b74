// The fused steps of large language models: gates and mixtures of experts.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/stack.h>

#include "opapi/operators/common.h"
#include "opapi/operators/fused_rules.h"
#include "opapi/operators/quantisation.h"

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

// Type 0 gives running totals, and type 1 counts. Type 2 gives pairs of an expert and its count,
// for those that have tokens, and a pair of zeros after them.
void writeCounts(In out, In counts, int64_t type, int64_t first_expert) {
  if (type != 2) return assign(out, type ? counts : counts.cumsum(0));
  const Tensor used = counts.nonzero().squeeze(1);
  out.slice(0, 0, used.numel() + 1).zero_();
  assign(out.slice(0, 0, used.numel()),
         at::stack({used + first_expert, counts.index_select(0, used)}, 1));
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

// It writes only the rows of the experts in the range, and no scales unless it is given or makes
// some.
ACLNN(MoeInitRoutingV3,
      moves({FLOATS | I8, I32, F32, F32, FLOATS | I8, I32, I64, F32})
          .rank(2, 2)
          .check(suitsInitRouting),
      [](In x, In experts, Opt scale, Opt, int64_t, int64_t, int64_t expert_count, int64_t,
         int64_t count_type, bool counted, int64_t quantisation, Ints range, int64_t index_type,
         Out rows, Out indices, Out counts, Out scales) {
        const int64_t first = range.empty() ? 0 : range[0],
                      end = range.empty() ? expert_count : range[1];
        const Tensor flat = wide(experts.flatten());
        const auto [sorted, order] = flat.masked_fill(flat < first, INT32_MAX).sort(true, 0, false);
        const int64_t routed = (sorted < end).sum().item<int64_t>(),
                      kept = std::min(routed, rows.size(0));
        const Tensor own = sorted.slice(0, 0, routed) - first, places = order.argsort();
        assign(indices, index_type ? order : places.masked_fill(places >= routed, -1));
        if (counted) writeCounts(counts, own.bincount({}, end - first), count_type, first);

        const Tensor sources = order.slice(0, 0, kept).floor_divide(experts.size(1));
        Tensor tokens = x.index_select(0, sources), factors;
        if (quantisation == 1) {
          tokens = tokens.to(at::kFloat);
          if (scale)
            tokens *= scale->expand({end - first, -1}).index_select(0, own.slice(0, 0, kept));
          std::tie(tokens, factors) = quantiseRows(tokens);
        } else if (scale) {
          factors = scale->index_select(0, sources);
        }
        assign(rows.slice(0, 0, kept), tokens);
        if (factors.defined()) assign(scales.slice(0, 0, kept), factors);
      });

}  // namespace emulator
