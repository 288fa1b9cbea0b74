// Attention to a few chosen keys, and the indexer that chooses them.
#include "kernel.h"

namespace npu {
namespace {

// In some releases its executor has a hidden input before the outputs.
const auto Attention =
    aclnn<In, In, In, Aux, Aux, Aux, Aux, In, In, Double, Int, Text, Text, Int, Int, Int, Int, Flag,
          Out, AuxOut, AuxOut>("SparseFlashAttention", kF16 | kBf16, 4)
        .generated()
        .not_repeatable();
const auto Indexer =
    aclnn<In, In, Aux, Aux, Aux, Aux, Text, Text, Int, Int, Int, Int, Flag, AuxOut, Out>(
        "LightningIndexer", kF16 | kBf16, 4)
        .generated();

void attend(Plan& plan, const Tensor& query, const Tensor& key, const Tensor& value, Value indices,
            Value scale, Value table, Value query_lengths, Value key_lengths, Value query_rope,
            const Tensor& key_rope, Value run, Value layout, Value key_layout, Value mode,
            Value before, Value after, Value attention_mode, bool with_statistics, Value sinks) {
  decline_if(!sinks.is_none() || query.rank() < 3, "an A2 has no sinks, or the query no heads");
  decline_if(query.numel() == 0 || key.numel() == 0, "there are no queries, or no keys");
  // CANN copies strided keys itself only in some versions.
  const Tensor keys = plan.contiguous(key);
  const Tensor values = !value || value.is_same_view(key) ? keys : plan.contiguous(value);
  Dims statistics = query.sizes;
  statistics.erase(query.rank() - 1);
  statistics.insert(query.rank() - 3, 1);
  if (!with_statistics) statistics = {0};
  const Tensor out = plan.make_output(query.dtype, query.sizes);
  const Tensor largest = plan.make_output(DH_FLOAT32, statistics);
  const Tensor sum = plan.make_output(DH_FLOAT32, statistics);
  plan.call(Attention, {query,
                        keys,
                        values,
                        indices,
                        table,
                        query_lengths,
                        key_lengths,
                        query_rope,
                        plan.contiguous(key_rope),
                        scale,
                        run,
                        layout,
                        key_layout,
                        mode,
                        before,
                        after,
                        attention_mode,
                        with_statistics,
                        out,
                        largest,
                        sum});
}

void choose(Plan& plan, const Tensor& query, const Tensor& key, Value weights, Value query_lengths,
            Value key_lengths, Value table, Value layout, Value key_layout, int64_t count,
            Value mode, Value before, Value after, bool with_values) {
  decline_if(query.rank() < 3 || count <= 0, "the query has no heads, or no key is wanted");
  decline_if(query.numel() == 0 || key.numel() == 0, "there are no queries, or no keys");
  Dims sizes = query.sizes;
  sizes[-2] = 1, sizes[-1] = count;
  const Tensor indices = plan.make_output(DH_INT32, sizes);
  const Tensor values = plan.make_output(query.dtype, with_values ? sizes : Dims{0});
  plan.call(Indexer, {query, key, weights, query_lengths, key_lengths, table, layout, key_layout,
                      count, mode, before, after, with_values, indices, values});
}

const Kernels kernels{
    {"npu::npu_sparse_flash_attention",
     "query key value sparse_indices scale_value block_table actual_seq_lengths_query "
     "actual_seq_lengths_kv query_rope key_rope sparse_block_size layout_query layout_kv "
     "sparse_mode pre_tokens next_tokens attention_mode return_softmax_lse sinks",
     kOwnOutputs, attend},
    {"npu::npu_lightning_indexer",
     "query key weights actual_seq_lengths_query actual_seq_lengths_key block_table layout_query "
     "layout_key sparse_count sparse_mode pre_tokens next_tokens return_value",
     kOwnOutputs, choose},
};

}  // namespace
}  // namespace npu
