// The operators inside npu_fusion_attention, which has checked their arguments.
#include "kernel.h"

namespace npu {
namespace {

const auto Score =
    aclnn<In, In, In, In, Aux, Aux, Aux, Ints, Double, Double, Int, Int, Int, Text, Int, Int,
          AuxOut, AuxOut, AuxOut, Out>("FlashAttentionScore", kCoreFloats, 4);
const auto PackedScore =
    aclnn<In, In, In, In, Aux, Aux, Aux, Ints, Ints, Ints, Double, Double, Int, Int, Int, Text, Int,
          Int, AuxOut, AuxOut, AuxOut, Out>("FlashAttentionVarLenScore", kCoreFloats, 4);
const auto ScoreGrad =
    aclnn<In, In, In, In, In, Aux, Aux, Aux, Aux, Aux, Aux, In, Ints, Double, Double, Int, Int, Int,
          Text, Int, Int, Out, Out, Out, Out>("FlashAttentionScoreGrad", kCoreFloats, 4);
const auto PackedScoreGrad =
    aclnn<In, In, In, In, In, Aux, Aux, Aux, Aux, Aux, Aux, In, Ints, Ints, Ints, Double, Double,
          Int, Int, Int, Text, Int, Int, Out, Out, Out, Out>("FlashAttentionUnpaddingScoreGrad",
                                                             kCoreFloats, 4);
// These two can lay the softmax's statistics out token by token.
const auto PackedScoreByToken =
    aclnn<In, In, In, In, Aux, Aux, Aux, Ints, Ints, Ints, Double, Double, Int, Int, Int, Text, Int,
          Int, Text, AuxOut, AuxOut, AuxOut, Out>("FlashAttentionVarLenScoreV4", kCoreFloats, 4);
const auto PackedScoreByTokenGrad =
    aclnn<In, In, In, In, In, Aux, Aux, Aux, Aux, Aux, Aux, In, Ints, Ints, Ints, Double, Double,
          Int, Int, Int, Text, Int, Int, Out, Out, Out, Out, Text>(
        "FlashAttentionUnpaddingScoreGradV4", kCoreFloats, 4);
constexpr const char* kByToken = "same_as_input";

constexpr int64_t kMaxHeads = 256;
constexpr int64_t kMaxHeadSize = 768;
constexpr int64_t kStatisticsWidth = 8;
constexpr int kMaxSequences = 2048;

// The arguments that follow the tensors.
struct Options {
  Options(const Plan& plan, int first) : plan(plan), next(first) {}

  const Plan& plan;
  int next;
  Value read() { return plan.argument(next++); }

  Value pse = read(), mask = read(), dropout_mask = read(), query_ends = read(), key_ends = read(),
        heads = read(), layout = read(), scale = read(), keep_prob = read(), before = read(),
        after = read(), inner_precise = read(), sparse_mode = read(), by_token = read();

  bool is(std::string_view name) const { return layout.text() == name; }
  bool packed() const { return is("TND"); }
  bool heads_merged() const { return is("BSH") || is("SBH"); }
};

void check_limits(const Tensor& query, const Tensor& key, const Tensor& value,
                  const Options& options) {
  decline_if(query.numel() == 0 || key.numel() == 0 || value.numel() == 0, "a sequence is empty");
  int64_t heads = options.heads.integer();
  int64_t head_size = query.sizes[-1] / (options.heads_merged() ? heads : 1);
  decline_if(heads > kMaxHeads || head_size > kMaxHeadSize || value.sizes[-1] > key.sizes[-1],
             "flash attention takes at most 256 heads of size 768, and no wider values");
  decline_if(options.query_ends.size() > kMaxSequences, "there are more than 2048 sequences");
}

// CANN computes only the tokens of sequences that have both queries and keys. Where it pads the
// heads it overwrites the others too, so they are cleared afterwards.
void clear_gaps(Plan& plan, const Tensor& out, Value own_ends, Value other_ends) {
  if (own_ends.size() == 0) return;
  int64_t gap = 0, start = 0, other_start = 0;
  for (int index = 0; index < own_ends.size(); ++index) {
    const int64_t end = own_ends[index].integer(), other_end = other_ends[index].integer();
    if (other_end != other_start) {
      plan.fill(out.narrowed(0, gap, start - gap), 0);
      gap = end;
    }
    start = end, other_start = other_end;
  }
  plan.fill(out.narrowed(0, gap, out.sizes[0] - gap), 0);
}

Dims statistics_sizes(const Tensor& query, const Options& options) {
  const Dims& sizes = query.sizes;
  int64_t heads = options.heads.integer();
  if (options.packed()) return {sizes[0], heads, kStatisticsWidth};
  if (options.is("SBH")) return {sizes[1], heads, sizes[0], kStatisticsWidth};
  return {sizes[0], heads, sizes[options.is("BNSD") ? 2 : 1], kStatisticsWidth};
}

// The operators for packed sequences take their ends in the middle of the same arguments.
void call(Plan& plan, const Operator& op, std::vector<Arg> arguments, const Options& options,
          const std::vector<Arg>& last) {
  const Dims no_prefix;
  arguments.emplace_back(no_prefix);
  if (options.packed()) arguments.insert(arguments.end(), {options.query_ends, options.key_ends});
  arguments.insert(arguments.end(),
                   {options.scale, options.keep_prob, options.before, options.after, options.heads,
                    options.layout, options.inner_precise, options.sparse_mode});
  arguments.insert(arguments.end(), last.begin(), last.end());
  plan.call(op, arguments);
}

Tensor bias_for(const Tensor& query, const Options& options) {
  Tensor pse = options.pse.tensor();
  decline_if(pse && pse.dtype != query.dtype, "CANN would round pse to the dtype of the query");
  // For the gradient, a single row has to be spelled out for the whole batch.
  if (!pse || pse.sizes[2] != 1) return pse;
  return pse.expanded({statistics_sizes(query, options)[0], pse.sizes[1], 1, pse.sizes[3]});
}

void attend(Plan& plan, const Tensor& query, const Tensor& key, const Tensor& value) {
  const Options options(plan, 3);
  check_limits(query, key, value, options);
  Dims sizes = query.sizes, statistics = statistics_sizes(query, options);
  sizes[-1] = query.sizes[-1] * value.sizes[-1] / key.sizes[-1];
  Tensor out = plan.make_output(query.dtype, sizes);
  Tensor max = plan.make_output(DH_FLOAT32, statistics);
  Tensor sum = plan.make_output(DH_FLOAT32, statistics);
  Tensor pse = bias_for(query, options);
  const Tensor nothing = plan.scratch(query.dtype, {0});
  std::vector<Arg> last{max, sum, nothing, out};
  const bool by_token = options.by_token.integer();
  if (by_token) last.insert(last.begin(), kByToken);
  call(plan,
       by_token           ? *PackedScoreByToken.op
       : options.packed() ? *PackedScore.op
                          : *Score.op,
       {query, key, value, pse, options.dropout_mask, {}, options.mask}, options, last);
  for (const Tensor& result : {out, max, sum})
    clear_gaps(plan, result, options.query_ends, options.key_ends);
}

void attend_backward(Plan& plan, Value grad, const Tensor& query, const Tensor& key,
                     const Tensor& value, Value out, Value max, Value sum) {
  const Options options(plan, 7);
  check_limits(query, key, value, options);
  Tensor dq = plan.make_output(query.dtype, query.sizes);
  Tensor dk = plan.make_output(key.dtype, key.sizes);
  Tensor dv = plan.make_output(value.dtype, value.sizes);
  Tensor pse = bias_for(query, options);
  Tensor nothing = plan.scratch(query.dtype, {0});
  // The bias gets no gradient, but CANN wants room for one.
  Tensor of_bias = pse ? plan.scratch_like(pse) : nothing;
  std::vector<Arg> last{dq, dk, dv, of_bias};
  const bool by_token = options.by_token.integer();
  if (by_token) last.emplace_back(kByToken);
  call(plan,
       by_token           ? *PackedScoreByTokenGrad.op
       : options.packed() ? *PackedScoreGrad.op
                          : *ScoreGrad.op,
       {query,
        key,
        value,
        grad,
        pse,
        options.dropout_mask,
        {},
        options.mask,
        max,
        sum,
        nothing,
        out},
       options, last);
  clear_gaps(plan, dq, options.query_ends, options.key_ends);
  clear_gaps(plan, dk, options.key_ends, options.query_ends);
  clear_gaps(plan, dv, options.key_ends, options.query_ends);
}

const Kernels kernels{
    {"npu::_attend",
     "query key value pse mask dropout_mask query_ends key_ends heads layout scale keep_prob "
     "before after inner_precise sparse_mode by_token",
     kOwnOutputs, attend},
    {"npu::_attend_backward",
     "grad query key value out softmax_max softmax_sum pse mask dropout_mask query_ends key_ends "
     "heads layout scale keep_prob before after inner_precise sparse_mode by_token",
     kOwnOutputs, attend_backward},
};

}  // namespace
}  // namespace npu
