// Scaled dot-product attention on CANN's flash attention, in the layout [batch, heads, length,
// size].
#include <cmath>
#include <limits>

#include "kernel.h"

namespace npu {
namespace {

const auto FlashAttentionScore =
    aclnn<In, In, In, In, Aux, Aux, Aux, Ints, Ints, Ints, Double, Double, Int, Int, Int, Text, Int,
          Int, Int, AuxOut, AuxOut, AuxOut, Out>("FlashAttentionScoreV2", kCoreFloats, 4);
const auto FlashAttentionScoreGrad =
    aclnn<In, In, In, In, In, Aux, Aux, Aux, Aux, Aux, Aux, In, Ints, Ints, Ints, Double, Double,
          Int, Int, Int, Text, Int, Int, Int, Out, Out, Out, Out>("FlashAttentionScoreGradV2",
                                                                  kCoreFloats, 4);

constexpr int64_t kMaxHeads = 256;
constexpr int64_t kMaxHeadSize = 768;
constexpr int64_t kAllTokens = std::numeric_limits<int32_t>::max();
// A causal mask of this size stands for one of any length.
constexpr int64_t kCompressedMaskSize = 2048;
// CANN repeats each row's softmax maximum and sum to fill 32 bytes.
constexpr int64_t kStatisticsWidth = 8;
// A bias of more elements is made for a few heads, and serves the others in further launches.
constexpr int64_t kLargeBias = 1 << 22;

enum SparseMode { kExplicitMask = 0, kTopLeftCausal = 2 };
enum InnerPrecise { kRowsAttend = 0, kRowsMayBeMasked = 2 };
enum BiasOrder { kScaleThenAdd = 0, kAddThenScale = 1 };

// torch's causal flag and additive mask, as CANN takes them.
struct Masking {
  Tensor bias;
  int64_t heads;   // of one launch
  Tensor discard;  // true where a key is left out
  int64_t next_tokens = kAllTokens;
  int sparse_mode = kExplicitMask;
  int inner_precise = kRowsAttend;
  int bias_order = kAddThenScale;
};

Tensor causal_mask(Plan& plan, int64_t rows, int64_t columns) {
  Tensor mask = plan.scratch(DH_BOOL, {rows, columns});
  plan.call(Triu, {plan.full(DH_BOOL, {rows, columns}, true), 1, mask});
  return mask;
}

// Queries that share a key stay together, since each launch writes that key's whole gradient.
int64_t heads_of_launch(const Tensor& query, const Tensor& key, int64_t bias_of_head) {
  const int64_t group = query.sizes[1] / key.sizes[1];
  int64_t keys = key.sizes[1];
  while (keys > 1 && (key.sizes[1] % keys || keys * group * bias_of_head > kLargeBias)) --keys;
  return keys * group;
}

// Calls `launch` with a function that cuts out of a tensor the heads of that launch.
template <class Launch>
void for_each_launch(const Tensor& query, const Masking& masking, Launch launch) {
  const int64_t count = query.sizes[1] / masking.heads;
  for (int64_t index = 0; index < count; ++index) {
    launch([&](const Tensor& tensor) {
      const int64_t heads = tensor.sizes[1] / count;
      return tensor.narrowed(1, index * heads, heads);
    });
  }
}

Masking masking_for(Plan& plan, const Tensor& query, const Tensor& key, bool causal,
                    const Tensor& additive) {
  int64_t rows = query.sizes[2], columns = key.sizes[2];
  Masking result;
  result.heads = query.sizes[1];
  if (causal) result.next_tokens = 0;
  if (additive) {
    // The bias has to be finite, and to spell out every head.
    Tensor given = additive;
    while (given.rank() < 4) given = given.unsqueezed(0);
    int64_t batch = given.sizes[0] == 1 ? 1 : query.sizes[0];
    bool per_head = given.sizes[1] != 1;
    Dims sizes{per_head ? query.sizes[0] : batch, per_head ? query.sizes[1] : 1, rows, columns};
    result.discard = plan.scratch(DH_BOOL, sizes);
    constexpr double kMasked = -std::numeric_limits<double>::infinity();
    plan.call(EqScalar, {given.expanded(sizes), kMasked, result.discard});
    // A padding mask has one row for all queries, which CANN takes for each member of the batch.
    bool one_row = rows > 1 && (given.sizes[2] == 1 || given.strides[2] == 0);
    Dims of_bias{one_row ? query.sizes[0] : sizes[0], query.sizes[1], one_row ? 1 : rows, columns};
    if (!per_head) {
      of_bias[1] = result.heads = heads_of_launch(query, key, of_bias.product() / of_bias[1]);
    }
    result.bias = plan.scratch(query.dtype, of_bias);
    given = plan.as(query.dtype, one_row ? given.narrowed(2, 0, 1) : given);
    plan.call(SWhere, {result.discard.narrowed(2, 0, of_bias[2]), 0.0, given.expanded(of_bias),
                       result.bias});
    if (causal) {
      plan.call(LogicalOr, {result.discard, causal_mask(plan, rows, columns), result.discard});
    }
    result.inner_precise = kRowsMayBeMasked;
    result.bias_order = kScaleThenAdd;
  } else if (causal && rows * columns > kCompressedMaskSize * kCompressedMaskSize) {
    result.discard = causal_mask(plan, kCompressedMaskSize, kCompressedMaskSize);
    result.sparse_mode = kTopLeftCausal;
  } else if (causal) {
    result.discard = causal_mask(plan, rows, columns);
  }
  return result;
}

void check_limits(const Tensor& query, const Tensor& key, double dropout) {
  decline_if(dropout != 0, "dropout is not part of this kernel");
  decline_if(query.numel() == 0 || key.numel() == 0, "a sequence is empty");
  decline_if(!query.is(FlashAttentionScore->dtypes), "flash attention does not take this dtype");
  decline_if(query.sizes[1] > kMaxHeads || query.sizes[3] > kMaxHeadSize,
             "flash attention takes at most 256 heads of size 768");
}

double scale_for(const Tensor& query, Value scale) {
  return scale.real(1 / std::sqrt(static_cast<double>(query.sizes[3])));
}

Dims statistics_sizes(const Tensor& query) {
  return {query.sizes[0], query.sizes[1], query.sizes[2], kStatisticsWidth};
}

// CANN's bias has the dtype of the query, and a float32 mask must not be rounded to a narrower one.
dh_dtype working_dtype(const Tensor& query, const Tensor& mask) {
  return mask && mask.dtype != query.dtype ? DH_FLOAT32 : query.dtype;
}

template <bool kWithLogsumexp>
void attention(Plan& plan, Tensor query, const Tensor& key, const Tensor& value, double dropout,
               bool causal, const Tensor& mask, Value scale) {
  check_limits(query, key, dropout);
  const dh_dtype dtype = working_dtype(query, mask);
  query = plan.as(dtype, query);
  Tensor out = plan.staged(dtype, plan.out());
  Masking masking = masking_for(plan, query, key, causal, mask);
  Tensor max = plan.scratch(DH_FLOAT32, statistics_sizes(query)), sum = plan.scratch_like(max);
  const Tensor keys = plan.as(dtype, key), values = plan.as(dtype, value);
  for_each_launch(query, masking, [&](auto part) {
    plan.call(FlashAttentionScore, {part(query),
                                    part(keys),
                                    part(values),
                                    masking.bias,
                                    {},
                                    {},
                                    masking.discard,
                                    {},
                                    {},
                                    {},
                                    scale_for(query, scale),
                                    1.0,
                                    kAllTokens,
                                    masking.next_tokens,
                                    masking.heads,
                                    "BNSD",
                                    masking.inner_precise,
                                    masking.sparse_mode,
                                    masking.bias_order,
                                    part(max),
                                    part(sum),
                                    plan.scratch(query.dtype, {0}),
                                    part(out)});
  });
  plan.copy(plan.out(), out);

  if (!kWithLogsumexp) return;
  Tensor logsumexp = plan.out(1);
  plan.call(Log, {sum.selected(-1, 0), logsumexp});
  plan.call(Add, {logsumexp, max.selected(-1, 0), 1, logsumexp});
  if (masking.inner_precise == kRowsMayBeMasked) {
    Dims rows = masking.discard.sizes;
    rows.erase(3);
    Tensor unattended = plan.scratch(DH_BOOL, rows);
    plan.call(All, {masking.discard, Dims{3}, false, unattended});
    plan.call(InplaceMaskedFillScalar, {logsumexp, unattended, 0});
  }
}

// CANN recomputes the weights as exp(score - max) / sum, so a logsumexp and a 1 serve for the pair.
void attention_backward(Plan& plan, const Tensor& grad_output, Tensor query, const Tensor& key,
                        const Tensor& value, const Tensor& output, const Tensor& logsumexp,
                        double dropout, bool causal, const Tensor& mask, Value scale) {
  check_limits(query, key, dropout);
  const dh_dtype dtype = working_dtype(query, mask);
  query = plan.as(dtype, query);
  Tensor gradients[3];
  for (int index : {0, 1, 2}) gradients[index] = plan.staged(dtype, plan.out(index));
  Masking masking = masking_for(plan, query, key, causal, mask);
  Tensor max = plan.scratch(DH_FLOAT32, statistics_sizes(query));
  plan.copy(max, logsumexp.unsqueezed(-1));
  Tensor sum = plan.full(DH_FLOAT32, max.sizes, 1);
  // The bias gets no gradient, but CANN wants room for one.
  Tensor of_bias = plan.scratch(dtype, masking.bias ? masking.bias.sizes : Dims{0});
  const Tensor keys = plan.as(dtype, key), values = plan.as(dtype, value),
               of_output = plan.as(dtype, grad_output), attended = plan.as(dtype, output);
  for_each_launch(query, masking, [&](auto part) {
    plan.call(FlashAttentionScoreGrad, {part(query),
                                        part(keys),
                                        part(values),
                                        part(of_output),
                                        masking.bias,
                                        {},
                                        {},
                                        masking.discard,
                                        part(max),
                                        part(sum),
                                        {},
                                        part(attended),
                                        {},
                                        {},
                                        {},
                                        scale_for(query, scale),
                                        1.0,
                                        kAllTokens,
                                        masking.next_tokens,
                                        masking.heads,
                                        "BNSD",
                                        masking.inner_precise,
                                        masking.sparse_mode,
                                        masking.bias_order,
                                        part(gradients[0]),
                                        part(gradients[1]),
                                        part(gradients[2]),
                                        of_bias});
  });
  for (int index : {0, 1, 2}) plan.copy(plan.out(index), gradients[index]);
}

const Kernels kernels{
    {"aten::_scaled_dot_product_flash_attention_for_cpu",
     "query key value dropout_p is_causal attn_mask scale", kStrided, attention<true>},
    {"devicehub::attention", "query key value dropout_p is_causal attn_mask scale", kStrided,
     attention<false>},
    {"aten::_scaled_dot_product_flash_attention_for_cpu_backward",
     "grad_out query key value out logsumexp dropout_p is_causal attn_mask scale", kStrided,
     attention_backward},
};

}  // namespace
}  // namespace npu
