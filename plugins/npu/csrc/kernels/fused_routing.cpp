// Choosing experts, sending tokens to them and gathering what comes back, for inference.
// devicehub_npu/fused/experts/gating.py and routing.py define these operators.
#include <algorithm>

#include "kernel.h"

namespace npu {
namespace {

const auto Gate =
    aclnn<In, In, Int, Int, Int, Int, Int, Int, Flag, Double, Double, Out, AuxOut, AuxOut>(
        "MoeGatingTopK", kCoreFloats, 2)
        .generated();
const auto SoftmaxGate =
    aclnn<In, Aux, Int, Out, AuxOut, AuxOut>("MoeGatingTopKSoftmax", kCoreFloats, 3).generated();
const auto Route = aclnn<In, Aux, Aux, Aux, Int, Int, Int, Int, Int, Flag, Int, Ints, Int, AuxOut,
                         AuxOut, AuxOut, AuxOut>("MoeInitRoutingV3", kCoreFloats | kI8, 2);
const auto RouteNumbered =
    aclnn<In, Aux, Aux, Int, Out, AuxOut, AuxOut>("MoeInitRouting", kCoreFloats, 2).generated();
const auto ExpertEnds = aclnn<In, Int, Out>("MoeComputeExpertTokens", kI32, 1).generated();
const auto Finalize =
    aclnn<In, Aux, In, In, In, Aux, Aux, Int, Out>("MoeFinalizeRoutingV2", kCoreFloats, 3)
        .generated();

constexpr int64_t kMostExperts = 2048;

// The scores are always asked for, so that no result is left unwritten.
void gate(Plan& plan, const Tensor& x, int64_t k, const Tensor& bias, Value ids, Value table,
          int64_t kept, int64_t groups, int64_t by_two, int64_t renorm, int64_t sigmoid, Value,
          double factor, double epsilon) {
  constexpr int64_t kSortedAtOnce = 32;
  decline_if(!ids.is_none() || !table.is_none() || (renorm | by_two | sigmoid) & ~1,
             "an A2 has no such mode");
  if (renorm && cann_release() < Release{9, 1}) {
    decline_if(!sigmoid, "before CANN 9.1 only sigmoids are scaled to a sum of one");
    renorm = 0;
  }
  decline_if(x.rank() != 2 || x.numel() == 0, "the logits are no matrix, or are empty");
  const int64_t tokens = x.sizes[0], experts = x.sizes[1];
  decline_if(bias && (bias.sizes != Dims{experts} || bias.dtype != x.dtype),
             "the bias does not suit the logits");
  decline_if(kept <= 0 || kept > groups || experts % groups, "the groups do not suit the experts");
  const int64_t size = experts / groups,
                padded = (size + kSortedAtOnce - 1) / kSortedAtOnce * kSortedAtOnce;
  decline_if(k <= 0 || k > kept * size || size <= by_two, "the groups are too small");
  decline_if((size == 1 || kept == groups ? experts : groups * padded) > kMostExperts,
             "there are too many experts");
  Tensor weights = plan.make_output(x.dtype, {tokens, k});
  Tensor chosen = plan.make_output(DH_INT32, {tokens, k});
  plan.call(Gate, {x, bias, k, kept, groups, by_two, renorm, sigmoid, true, factor, epsilon,
                   weights, chosen, plan.make_output(DH_FLOAT32, x.sizes)});
}

void gate_by_softmax(Plan& plan, const Tensor& x, const Tensor& finished, int64_t k) {
  constexpr int64_t kMostChosen = 1024;
  decline_if(x.rank() < 2 || x.numel() == 0, "the logits are no matrix, or are empty");
  decline_if(k <= 0 || k > std::min(x.sizes[-1], kMostChosen), "it chooses 1 to 1024 experts");
  decline_if(finished && (!finished.is(kBool) || finished.sizes != x.selected(-1, 0).sizes),
             "the flags do not suit the tokens");
  const Dims sizes = x.narrowed(-1, 0, k).sizes;
  Tensor weights = plan.make_output(x.dtype, sizes), chosen = plan.make_output(DH_INT32, sizes);
  plan.call(SoftmaxGate, {x, finished, k, weights, chosen, plan.make_output(DH_INT32, sizes)});
}

enum CountType { kRunningTotals, kCounts, kPairs };
enum Quantization { kPlain = -1, kStatic, kDynamic };

void check_route_scales(const Tensor& x, const Tensor& scale, const Tensor& offset,
                        int64_t quantization, int64_t span) {
  const bool is_static = quantization == kStatic;
  decline_if(quantization < kPlain || quantization > kDynamic ||
                 !x.is(quantization == kPlain ? Route->dtypes : kCoreFloats),
             "an A2 does not quantize this dtype in this mode");
  const Dims sizes = is_static                ? Dims{1}
                     : quantization == kPlain ? Dims{x.sizes[0]}
                                              : Dims{span, x.sizes[1]};
  const bool shared = quantization == kDynamic && scale.sizes == Dims{1, x.sizes[1]} &&
                      cann_release() >= Release{9, 0};
  decline_if(scale && (!scale.is(kF32) || (scale.sizes != sizes && !shared)),
             "the scale does not suit the mode");
  decline_if(
      is_static ? !scale || !offset || !offset.is(kF32) || offset.sizes != sizes : bool(offset),
      "static quantization takes a scale and an offset, and no other mode takes an offset");
}

// What CANN leaves unwritten is zeroed first, and the counts are always asked for.
void route(Plan& plan, const Tensor& x, const Tensor& experts, const Tensor& scale,
           const Tensor& offset, int64_t active, int64_t capacity, int64_t count, int64_t padded,
           int64_t count_type, bool counted, int64_t quantization, const Dims& given_range,
           int64_t sources, Value x_dtype) {
  constexpr int64_t kMostRouted = 10240;
  decline_if(x.rank() != 2 || experts.rank() != 2 || x.sizes[0] != experts.sizes[0] ||
                 !experts.is(kI32) || x.numel() == 0 || experts.numel() == 0,
             "the choices do not suit the tokens, or there are none");
  decline_if(x_dtype.integer(x.dtype) != x.dtype || padded & ~1 || sources & ~1 ||
                 count_type < kRunningTotals || count_type > kPairs,
             "an A2 has no such mode");
  const Dims range = given_range.empty() ? Dims{0, count} : given_range;
  decline_if(range.size() != 2 || range[0] < 0 || range[0] >= range[1] || range[1] > count ||
                 count > kMostRouted / (count_type == kPairs ? 2 : 1),
             "the range is not within 10240 experts, or 5120 for pairs");
  const int64_t all = experts.numel(), span = range[1] - range[0], size = x.sizes[1];
  const bool whole = span == count;
  decline_if(padded && (!whole || sources || capacity <= 0 || capacity > x.sizes[0] ||
                        (counted && count_type != kCounts)),
             "these settings do not go with a capacity");
  if (padded) count_type = kCounts;
  if (padded || active <= 0 || active > all) active = all;
  decline_if(
      cann_release() < Release{9, 0} &&
          (padded || active != all || count_type == kRunningTotals || quantization == kStatic),
      "CANN 8.5 only routes every row and counts them");
  check_route_scales(x, scale, offset, quantization, span);

  Tensor rows = plan.make_output(quantization == kPlain ? x.dtype : DH_INT8,
                                 padded ? Dims{count, capacity, size} : Dims{active, size});
  Tensor indices = plan.make_output(DH_INT32, {all});
  Tensor counts = plan.make_output(DH_INT64, count_type == kPairs ? Dims{count, 2} : Dims{span});
  Tensor scales = plan.make_output(DH_FLOAT32, {rows.numel() / size});
  if (!whole) plan.fill(rows, 0);
  if (count_type == kPairs) plan.fill(counts, 0);
  if (!whole || quantization == kStatic || (quantization == kPlain && !scale)) plan.fill(scales, 0);
  plan.call(Route, {x, experts, scale, offset, active, capacity, count, padded, count_type, true,
                    quantization, range, sources, rows, indices, counts, scales});
}

void route_numbered(Plan& plan, const Tensor& x, const Tensor& numbers, const Tensor& experts,
                    int64_t active) {
  decline_if(x.rank() != 2 || experts.rank() != 2 || x.sizes[0] != experts.sizes[0] ||
                 numbers.sizes != experts.sizes || !numbers.is(kI32) || !experts.is(kI32),
             "the choices do not suit the tokens");
  decline_if(x.numel() == 0 || experts.numel() == 0 || active <= 0, "there is nothing to route");
  active = std::min(active, x.sizes[0]);
  Tensor rows = plan.make_output(x.dtype, {active * experts.sizes[1], x.sizes[1]});
  Tensor places = plan.make_output(DH_INT32, {experts.numel()});
  plan.call(RouteNumbered,
            {x, numbers, experts, active, rows, places, plan.make_output(DH_INT32, places.sizes)});
}

void expert_ends(Plan& plan, const Tensor& sorted, int64_t count) {
  constexpr int64_t kRowLimit = 1 << 24;
  decline_if(!sorted.is(kI32) || sorted.rank() != 1, "the experts are no int32 vector");
  decline_if(
      count <= 0 || count > kMostExperts || sorted.numel() == 0 || sorted.numel() >= kRowLimit,
      "there are too few or too many experts or rows");
  plan.call(ExpertEnds, {sorted, count, plan.make_output(DH_INT32, {count})});
}

void finalize(Plan& plan, const Tensor& expanded, Tensor skip, Tensor second_skip,
              const Tensor& bias, const Tensor& weights, const Tensor& places,
              const Tensor& experts, int64_t mode, int64_t choices) {
  decline_if(mode < 0 || mode > 3 || expanded.rank() != 2 + mode % 2 || expanded.numel() == 0 ||
                 !places.is(kI32) || places.rank() != 1 || places.numel() == 0 ||
                 (mode % 2 == 0 && expanded.sizes[0] != places.numel()),
             "the rows and their places do not suit the mode");
  decline_if(weights ? weights.rank() != 2 || weights.numel() != places.numel() : choices > 1,
             "CANN takes the number of choices from a matrix of scales");
  decline_if(
      weights && weights.dtype != expanded.dtype && !(expanded.is(kBf16) && weights.is(kF32)),
      "the scales have another dtype");
  const int64_t k = weights ? weights.sizes[1] : 1, size = expanded.sizes[-1];
  const Dims sizes{places.numel() / k, size};
  for (const Tensor* each : {&skip, &second_skip}) {
    decline_if(*each && (each->sizes != sizes || each->dtype != expanded.dtype),
               "a skip does not suit the result");
  }
  if (!skip) std::swap(skip, second_skip);
  decline_if(experts && (!experts.is(kI32) || experts.sizes != Dims{sizes[0], k}),
             "the experts do not suit the tokens");
  decline_if(bias && (!experts || bias.dtype != expanded.dtype || bias.rank() != 2 ||
                      bias.sizes[1] != size || bias.sizes[0] < k ||
                      (mode % 2 && bias.sizes[0] != expanded.sizes[0])),
             "the bias does not suit the experts");
  plan.call(Finalize, {expanded, places, skip, second_skip, bias, weights, experts, mode,
                       plan.make_output(expanded.dtype, sizes)});
}

const Kernels kernels{
    {"npu::npu_moe_gating_top_k",
     "x k bias input_ids tid2eid k_group group_count group_select_mode renorm norm_type out_flag "
     "routed_scaling_factor eps",
     kOwnOutputs, gate},
    {"npu::npu_moe_gating_top_k_softmax", "x finished k", kOwnOutputs, gate_by_softmax},
    {"npu::npu_moe_init_routing_v2",
     "x expert_idx scale offset active_num expert_capacity expert_num drop_pad_mode "
     "expert_tokens_num_type expert_tokens_num_flag quant_mode active_expert_range row_idx_type "
     "x_dtype",
     kOwnOutputs, route},
    {"npu::npu_moe_init_routing", "x row_idx expert_idx active_num", kOwnOutputs, route_numbered},
    {"npu::npu_moe_compute_expert_tokens", "sorted_expert_for_source_row num_expert", kOwnOutputs,
     expert_ends},
    {"npu::npu_moe_finalize_routing",
     "expanded_permuted_rows skip1 skip2 bias scales expanded_src_to_dst_row export_for_source_row "
     "drop_pad_mode k",
     kOwnOutputs, finalize},
};

}  // namespace
}  // namespace npu
