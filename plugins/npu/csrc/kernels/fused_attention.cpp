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

constexpr int64_t kMaxHeads = 256;
constexpr int64_t kMaxHeadSize = 768;
constexpr int64_t kStatisticsWidth = 8;

// The arguments that follow the tensors.
struct Options {
  Options(const Plan& plan, int first) : plan(plan), next(first) {}

  const Plan& plan;
  int next;
  Value read() { return plan.argument(next++); }

  Value pse = read(), mask = read(), dropout_mask = read(), query_ends = read(), key_ends = read(),
        heads = read(), layout = read(), scale = read(), keep_prob = read(), before = read(),
        after = read(), inner_precise = read(), sparse_mode = read();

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
}

// CANN writes only the tokens of sequences that have both queries and keys.
Tensor output(Plan& plan, dh_dtype dtype, const Dims& sizes, Value own_ends, Value other_ends) {
  Tensor out = plan.make_output(dtype, sizes);
  int count = own_ends.size();
  bool has_gaps = count && own_ends[count - 1].integer() != sizes[0];
  for (int index = 0; index < count; ++index)
    has_gaps |= other_ends[index].integer() == (index ? other_ends[index - 1].integer() : 0);
  if (has_gaps) plan.fill(out, 0);
  return out;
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
          std::initializer_list<Arg> outputs) {
  const Dims no_prefix;
  arguments.emplace_back(no_prefix);
  if (options.packed()) arguments.insert(arguments.end(), {options.query_ends, options.key_ends});
  arguments.insert(arguments.end(),
                   {options.scale, options.keep_prob, options.before, options.after, options.heads,
                    options.layout, options.inner_precise, options.sparse_mode});
  arguments.insert(arguments.end(), outputs);
  plan.call(op, arguments);
}

Tensor bias_for(const Tensor& query, const Options& options) {
  Tensor pse = options.pse.tensor();
  decline_if(pse && pse.dtype != query.dtype, "CANN would round pse to the dtype of the query");
  return pse;
}

void attend(Plan& plan, const Tensor& query, const Tensor& key, const Tensor& value) {
  const Options options(plan, 3);
  check_limits(query, key, value, options);
  Dims sizes = query.sizes, statistics = statistics_sizes(query, options);
  sizes[-1] = query.sizes[-1] * value.sizes[-1] / key.sizes[-1];
  Tensor out = output(plan, query.dtype, sizes, options.query_ends, options.key_ends);
  Tensor max = output(plan, DH_FLOAT32, statistics, options.query_ends, options.key_ends);
  Tensor sum = output(plan, DH_FLOAT32, statistics, options.query_ends, options.key_ends);
  Tensor pse = bias_for(query, options);
  call(plan, options.packed() ? *PackedScore.op : *Score.op,
       {query, key, value, pse, options.dropout_mask, {}, options.mask}, options,
       {max, sum, plan.scratch(query.dtype, {0}), out});
}

void attend_backward(Plan& plan, Value grad, const Tensor& query, const Tensor& key,
                     const Tensor& value, Value out, Value max, Value sum) {
  const Options options(plan, 7);
  check_limits(query, key, value, options);
  Tensor dq = output(plan, query.dtype, query.sizes, options.query_ends, options.key_ends);
  Tensor dk = output(plan, key.dtype, key.sizes, options.key_ends, options.query_ends);
  Tensor dv = output(plan, value.dtype, value.sizes, options.key_ends, options.query_ends);
  Tensor pse = bias_for(query, options);
  Tensor nothing = plan.scratch(query.dtype, {0});
  call(plan, options.packed() ? *PackedScoreGrad.op : *ScoreGrad.op,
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
       options, {dq, dk, dv, nothing});
}

const Kernels kernels{
    {"npu::_attend",
     "query key value pse mask dropout_mask query_ends key_ends heads layout scale keep_prob "
     "before after inner_precise sparse_mode",
     kOwnOutputs, attend},
    {"npu::_attend_backward",
     "grad query key value out softmax_max softmax_sum pse mask dropout_mask query_ends key_ends "
     "heads layout scale keep_prob before after inner_precise sparse_mode",
     kOwnOutputs, attend_backward},
};

}  // namespace
}  // namespace npu
