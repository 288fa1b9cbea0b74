// Small steps of generating a token, which devicehub_npu/fused/decoding.py and
// delta_rule.py define.
#include "kernel.h"

namespace npu {
namespace {

const auto TopKTopP = aclnn<In, In, Aux, Out>("ApplyTopKTopP", kCoreFloats, 2);
const auto ScatterNd =
    aclnn<Ref, Aux, In>("ScatterNdUpdate", kCoreFloats | kBool | kI8 | kI16 | kIndices)
        .since({9, 0}, kI16 | kI32);
const auto HeadProducts = aclnn<In, In, In, Aux, Ints, Ints, Ints, MatmulMath, Int32, Out>(
    "TransposeBatchMatMul", kCoreFloats, 3);
const auto DeltaRule =
    aclnn<In, In, In, In, In, Aux, Aux, Float, Out, Out>("ChunkGatedDeltaRule", kBf16, 3);

void top_k_top_p(Plan& plan, const Tensor& logits, const Tensor& p, const Tensor& k) {
  decline_if(logits.rank() != 2 || logits.numel() == 0 || (!p && !k), "there is nothing to filter");
  const Dims rows{logits.sizes[0]};
  decline_if((p && (p.sizes != rows || p.dtype != logits.dtype)) ||
                 (k && (k.sizes != rows || !k.is(kIndices))),
             "p or k does not suit the logits");
  plan.call(TopKTopP,
            {logits, p, plan.as(DH_INT32, k), plan.make_output(logits.dtype, logits.sizes)});
}

void scatter_nd(Plan& plan, const Tensor& x, const Tensor& indices, const Tensor& updates) {
  decline_if(indices.rank() < 2 || !indices.is(kIndices) || indices.sizes[-1] == 0 ||
                 indices.sizes[-1] > x.rank(),
             "the indices do not suit the input");
  Dims sizes = indices.sizes;
  sizes.erase(sizes.size() - 1);
  for (int dim = indices.sizes[-1]; dim < x.rank(); ++dim) sizes.push_back(x.sizes[dim]);
  decline_if(updates.sizes != sizes || updates.dtype != x.dtype,
             "the updates do not suit the input");
  decline_if(x.numel() == 0, "the input is empty");
  if (updates.numel() != 0) plan.call(ScatterNd, {x, indices, updates});
}

void head_products(Plan& plan, const Tensor& x, const Tensor& weight, Value bias, Value scale,
                   Value x_order, Value weight_order, Value out_order, Value split) {
  constexpr int64_t kSizeLimit = 65536, kBlock = 16;
  const Dims kept{0, 1, 2}, swapped{1, 0, 2};
  const Dims first = x_order.is_none() ? kept : x_order.dims(),
             second = weight_order.is_none() ? kept : weight_order.dims();
  const int64_t parts = split.integer(1);
  const bool tokens_first = first == swapped, turned = second == Dims{0, 2, 1},
             recent = cann_release() >= Release{9, 1}, plain = tokens_first && parts == 1;
  decline_if(!bias.is_none() || !scale.is_none(), "there is a bias or a scale");
  decline_if((!tokens_first && first != kept) ||
                 (!out_order.is_none() && out_order.dims() != swapped) ||
                 (second != kept && !(turned && recent && plain)),
             "CANN does not permute the dimensions in this way");
  decline_if(x.rank() != 3 || weight.rank() != 3 || x.dtype != weight.dtype || x.numel() == 0 ||
                 weight.numel() == 0 || x.sizes[tokens_first] != weight.sizes[0] ||
                 x.sizes[2] != weight.sizes[1 + turned],
             "the matrices cannot be multiplied, or are empty");
  const int64_t heads = weight.sizes[0], tokens = x.sizes[!tokens_first], depth = x.sizes[2],
                columns = weight.sizes[2 - turned];
  decline_if(parts <= 0 || heads % parts, "the heads cannot be split so");
  decline_if(heads >= kSizeLimit || columns >= kSizeLimit ||
                 (!(recent && plain) && (tokens_first ? heads * depth : depth) >= kSizeLimit),
             "a row in memory is too long");
  decline_if(!recent && (depth % kBlock || columns % kBlock),
             "before CANN 9.1 the weight's sizes must be multiples of 16");
  Tensor out = plan.make_output(x.dtype, parts == 1 ? Dims{tokens, heads, columns}
                                                    : Dims{parts, tokens, heads / parts * columns});
  plan.call(HeadProducts, {x, weight, {}, {}, first, second, swapped, parts, out});
}

void delta_rule(Plan& plan, const Tensor& query, const Tensor& key, const Tensor& value,
                const Tensor& beta, const Tensor& state, const Tensor& lengths, Value scale,
                const Tensor& log_decay) {
  constexpr int64_t kMostHeads = 64, kLargestHead = 128;
  for (const Tensor* tensor : {&query, &key, &value, &beta, &state})
    decline_if(!*tensor || !tensor->is(kBf16) || tensor->numel() == 0, "it takes bfloat16 tensors");
  decline_if(!lengths || !lengths.is(kIndices) || lengths.rank() != 1 || scale.is_none() ||
                 key.rank() != 3 || value.rank() != 3 || query.sizes != key.sizes,
             "it takes tokens with heads, a vector of lengths and a scale");
  const int64_t heads = value.sizes[1];
  const Dims gates{key.sizes[0], heads};
  decline_if(value.sizes[0] != key.sizes[0] || heads % key.sizes[1] || beta.sizes != gates ||
                 (log_decay && (log_decay.sizes != gates || !log_decay.is(kCoreFloats))) ||
                 state.sizes != Dims{lengths.numel(), heads, value.sizes[2], key.sizes[2]},
             "the tensors do not suit each other");
  decline_if(heads > kMostHeads || key.sizes[2] > kLargestHead || value.sizes[2] > kLargestHead,
             "it takes up to 64 heads of up to 128 elements");
  Tensor out = plan.make_output(value.dtype, value.sizes);
  plan.call(DeltaRule, {query, key, value, beta, state, plan.as(DH_INT32, lengths),
                        plan.as(DH_FLOAT32, log_decay), scale, out,
                        plan.make_output(state.dtype, state.sizes)});
}

const Kernels kernels{
    {"npu::npu_top_k_top_p", "logits p k", kOwnOutputs, top_k_top_p},
    {"npu::npu_chunk_gated_delta_rule",
     "query key value beta initial_state actual_seq_lengths scale g", kOwnOutputs, delta_rule},
    {"npu::_scatter_nd_", "x indices updates", kOwnOutputs, scatter_nd},
    {"npu::npu_transpose_batchmatmul",
     "input weight bias scale perm_x1 perm_x2 perm_y batch_split_factor", kOwnOutputs,
     head_products},
};

}  // namespace
}  // namespace npu
