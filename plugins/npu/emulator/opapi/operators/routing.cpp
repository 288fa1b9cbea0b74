// Sending tokens to their experts for inference, and gathering what comes back.
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include "opapi/operators/common.h"
#include "opapi/operators/quantization.h"
#include "opapi/operators/routing_rules.h"

namespace emulator {
namespace {

// Type 0 gives running totals, and type 1 counts. Type 2 gives pairs of an expert and its count,
// for those that have tokens, and a pair of zeros after them.
void writeCounts(In out, In counts, int64_t type, int64_t first_expert) {
  if (type != 2) return assign(out, type ? counts : counts.cumsum(0));
  const Tensor used = counts.nonzero().squeeze(1);
  out.slice(0, 0, used.numel() + 1).zero_();
  assign(out.slice(0, 0, used.numel()),
         at::stack({used + first_expert, counts.index_select(0, used)}, 1));
}

// The routed rows and their scales, if there are any. `experts` count from the range's start.
std::pair<Tensor, Tensor> routedRows(In x, In tokens, In experts, int64_t span, Opt scale,
                                     Opt offset, int64_t quantization) {
  const Tensor rows = x.index_select(0, tokens);
  if (quantization == kUnquantized)
    return {rows, scale ? scale->index_select(0, tokens) : Tensor()};
  const Tensor floats = rows.to(at::kFloat);
  if (quantization == kStaticRows) return {narrowed(floats * *scale + *offset, at::kChar), {}};
  return quantizeRows(scale ? floats * scale->expand({span, -1}).index_select(0, experts) : floats);
}

}  // namespace

// Without a capacity it writes only the rows of the experts in the range. It writes no scales
// unless it is given or makes some.
ACLNN(MoeInitRoutingV3,
      moves({FLOATS | I8, I32, F32, F32, FLOATS | I8, I32, I64, F32})
          .rank(2, 2)
          .check(suitsInitRouting),
      [](In x, In experts, Opt scale, Opt offset, int64_t, int64_t capacity, int64_t expert_count,
         int64_t padded, int64_t count_type, bool counted, int64_t quantization, Ints range,
         int64_t index_type, Out rows, Out indices, Out counts, Out scales) {
        const int64_t first = range.empty() ? 0 : range[0],
                      end = range.empty() ? expert_count : range[1];
        const Tensor flat = wide(experts.flatten());
        const auto [sorted, order] = flat.masked_fill(flat < first, INT32_MAX).sort(true, 0, false);
        const Tensor own = sorted.masked_select(sorted < end) - first,
                     sizes = own.bincount({}, end - first);
        if (counted) writeCounts(counts, sizes, count_type, first);

        // The sorted choices that get a row, and which row that is.
        Tensor kept = at::arange(own.numel()), places = kept;
        if (padded) {
          const Tensor turns = kept - (sizes.cumsum(0) - sizes).index_select(0, own);
          places = (own * capacity + turns).masked_select(turns < capacity);
          kept = kept.masked_select(turns < capacity);
        }
        const Tensor choices = order.index_select(0, kept);
        const Tensor nowhere = order.new_full(order.sizes(), -1);
        assign(indices, index_type ? order : nowhere.index_copy(0, choices, places));

        const auto [tokens, factors] =
            routedRows(x, choices.floor_divide(experts.size(1)), own.index_select(0, kept),
                       end - first, scale, offset, quantization);
        const auto write = [&](In out, In values) {
          if (padded) out.zero_();
          const Tensor targets = places.slice(0, 0, scales.numel());
          out.index_copy_(0, targets, values.slice(0, 0, targets.numel()));
        };
        write(rows.view({scales.numel(), x.size(1)}), tokens);
        if (factors.defined()) write(scales, factors);
      });

// Here a choice's number is in `numbers`, and its token is that number modulo the tokens.
ACLNN(MoeInitRouting,
      moves({FLOATS, I32, I32, FLOATS, I32}).rank(2, 2).generated().check(suitsNumberedRouting),
      [](In x, In numbers, In experts, int64_t, Out rows, Out, Out) {
        const auto [sorted, order] = experts.flatten().sort(true, 0, false);
        const Tensor sources = wide(numbers.flatten()).index_select(0, order);
        return std::tuple(x.index_select(0, sources.slice(0, 0, rows.size(0)) % x.size(0)),
                          order.scatter(0, sources, at::arange(order.numel())), sorted);
      });

ACLNN(MoeComputeExpertTokens, moves({I32}).rank(1, 1).generated().check(suitsExpertEnds),
      [](In sorted, int64_t count, Out) {
        return sorted.bincount({}, count).slice(0, 0, count).cumsum(0);
      });

// Modes 0 and 1 list every token's first choice first. A choice at -1 adds only its bias.
ACLNN(MoeFinalizeRoutingV2,
      takes({FLOATS, I32, FLOATS, FLOATS, FLOATS, FLOATS, I32, FLOATS})
          .rank(2, 3)
          .generated()
          .check(suitsFinalising),
      [](In expanded, In places, Opt skip, Opt second_skip, Opt bias, Opt weights, Opt experts,
         int64_t mode, Out out) {
        const int64_t tokens = out.size(0);
        const Tensor by_token =
            mode < 2 ? places.reshape({-1, tokens}).t() : places.reshape({tokens, -1});
        Tensor rows = at::constant_pad_nd(expanded.flatten(0, -2), {0, 0, 1, 0})
                          .index_select(0, by_token.flatten() + 1);
        if (bias) rows += bias->index_select(0, experts->flatten());
        if (weights) rows *= weights->reshape({-1, 1});
        Tensor total = rows.unflatten(0, {tokens, -1}).sum(1);
        for (Opt each : {skip, second_skip}) {
          if (each) total += *each;
        }
        return total;
      });

}  // namespace emulator
