// Tokens into and out of a paged cache, which CANN gets as it lies.
#include "kernel.h"

namespace npu {
namespace {

constexpr Dtypes kPageable = kF16 | kBf16 | kI8;

const auto Scatter = aclnn<In, Ref, Aux, In, Ref, Aux, Aux, Aux, Text, Text, Ints, Ints>(
    "ScatterPaKvCache", kPageable, 4);
const auto Gather =
    aclnn<In, In, Aux, Aux, Ref, Ref, Aux, Text, Flag>("GatherPaKvCache", kPageable, 4);

void scatter(Plan& plan, const Tensor& key, const Tensor& value, const Tensor& key_cache,
             const Tensor& value_cache, const Tensor& slots, const Tensor& compress_lens,
             const Tensor& compress_offsets, const Tensor& lengths, Value mode) {
  decline_if(compress_lens || compress_offsets || lengths, "it does not compress");
  decline_if(slots.rank() != 1 || key.rank() != 3 || slots.sizes[0] < key.sizes[0],
             "CANN would read past the slots");
  plan.call(Scatter, {key,
                      key_cache,
                      slots,
                      value,
                      value_cache,
                      {},
                      {},
                      {},
                      mode.is_none() ? Arg("Norm") : Arg(mode),
                      "None",
                      Dims{1, 1},
                      Dims{0, 0}});
}

void gather(Plan& plan, const Tensor& key_cache, const Tensor& value_cache, const Tensor& table,
            const Tensor& lengths, const Tensor& key, const Tensor& value, const Tensor& offsets,
            bool cumulative) {
  const bool in_pieces = key.rank() == 2;
  decline_if(bool(key_cache.packing) != in_pieces || bool(value_cache.packing) != in_pieces ||
                 table.packing,
             "CANN reads a cache in pieces, and no other, in format FRACTAL_NZ");
  decline_if(table.rank() != 2 || lengths.numel() != table.sizes[0] + cumulative,
             "CANN would read past the lengths");
  plan.call(Gather, {key_cache, value_cache, plan.contiguous(table), plan.contiguous(lengths), key,
                     value, plan.contiguous(offsets), in_pieces ? "PA_NZ" : "Norm", cumulative});
}

const Kernels kernels{
    {"npu::npu_scatter_pa_kv_cache",
     "key value key_cache value_cache slot_mapping compress_lens compress_seq_offsets seq_lens "
     "cache_mode",
     kStrided, scatter},
    {"npu::npu_gather_pa_kv_cache",
     "key_cache value_cache block_tables seq_lens key value seq_offset is_seq_lens_cumsum",
     kStrided | DH_TAKES_FORMATS, gather},
};

}  // namespace
}  // namespace npu
