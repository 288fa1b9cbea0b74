// The rotary embeddings of inference, which devicehub_npu/fused/rotary.py defines.
#include <numeric>

#include "kernel.h"

namespace npu {
namespace {

constexpr Dtypes kHalves = kF16 | kBf16;

const auto CachedRotary =
    aclnn<Aux, In, In, In, Ints, Int, Flag, Out, Out>("RopeWithSinCosCache", kCoreFloats, 2);
const auto CachedRotaryV2 =
    aclnn<Aux, In, In, In, Ints, Int, Flag, Int, Out, Out>("RopeWithSinCosCacheV2", kCoreFloats, 2);
const auto InterleavedRotary = aclnn<In, In, In, Out>("InterleaveRope", kHalves, 4).generated();
// In these two, a tensor that is updated counts as an input and again as an output.
const auto RotaryInPlace = aclnn<Ref, Ref, In, In, Int, Text>("ApplyRotaryPosEmbV2", kCoreFloats, 4)
                               .generated()
                               .not_repeatable();
const auto LatentCache =
    aclnn<In, In, In, In, Aux, Ref, Ref, Aux, Aux, Aux, Aux, Double, Text, Flag, Out, Out>(
        "KvRmsNormRopeCache", kHalves, 4)
        .generated()
        .not_repeatable();

// The two parts of a token in latent attention.
constexpr int64_t kNormalSize = 512, kRotatedSize = 64;

void check_dtypes(const Tensor& first, std::initializer_list<const Tensor*> others, Dtypes dtypes) {
  decline_if(!first.is(dtypes) || first.numel() == 0, "the input is empty, or of another dtype");
  for (const Tensor* other : others) {
    decline_if(other->dtype != first.dtype || other->numel() == 0,
               "the tensors differ in dtype, or one is empty");
  }
}

// CANN takes the distance between rows, and reads each as if it were contiguous.
Tensor with_dense_rows(Plan& plan, const Tensor& x) {
  return x.strides[1] == 1 && x.strides[0] >= x.sizes[1] ? x : plan.contiguous(x);
}

void mrope(Plan& plan, const Tensor& positions, const Tensor& query, const Tensor& key,
           const Tensor& cache, int64_t head, const Dims& given_sections, Value mode,
           Value cache_mode) {
  constexpr int64_t kHeadAlignment = 64;
  const bool halves = mode.is_none() || mode.text() == "half",
             interleaved = cache_mode.text() == "interleave";
  decline_if((!halves && mode.text() != "interleave") ||
                 (!interleaved && !cache_mode.is_none() && cache_mode.text() != "default"),
             "there is no such mode");
  check_dtypes(query, {&key, &cache}, kCoreFloats);
  decline_if(query.rank() != 2 || key.rank() != 2 || cache.rank() != 2, "it takes matrices");
  const int64_t tokens = query.sizes[0], turned = cache.sizes[1],
                unit = kHeadAlignment / facts(query.dtype).size;
  decline_if(turned > head || head % unit || turned % unit,
             "a head, and the part that is rotated, must fill units of 64 bytes");
  decline_if(key.sizes[0] != tokens || query.sizes[1] % head || key.sizes[1] % head,
             "query and key are not rows of whole heads");

  const Dims none{0, 0, 0}, &sections = given_sections.empty() ? none : given_sections;
  const bool newer = CachedRotaryV2->is_installed();
  const bool known = sections == Dims{16, 24, 24} || sections == Dims{24, 20, 20} ||
                     sections == Dims{8, 12, 12} ||
                     (sections == Dims{16, 16, 16, 16} && newer && !interleaved);
  decline_if(sections != none && (!known || (interleaved && !newer) ||
                                  2 * std::reduce(sections.begin(), sections.end()) != turned),
             "CANN does not have these sections");
  decline_if(!positions.is(kIndices) ||
                 positions.sizes != (known ? Dims{sections.size(), tokens} : Dims{tokens}),
             "the positions do not suit the tokens");

  const Tensor places = plan.contiguous(plan.as(DH_INT64, positions)),
               q = with_dense_rows(plan, query), k = with_dense_rows(plan, key);
  Tensor q_out = plan.make_output(q.dtype, q.sizes), k_out = plan.make_output(k.dtype, k.sizes);
  if (!newer) {
    return plan.call(CachedRotary, {places, q, k, cache, sections, head, halves, q_out, k_out});
  }
  plan.call(CachedRotaryV2,
            {places, q, k, cache, sections, head, halves, int{interleaved}, q_out, k_out});
}

void rotate_in_place(Plan& plan, const Tensor& query, const Tensor& key, const Tensor& cos,
                     const Tensor& sin, std::string_view mode) {
  constexpr int kBsnd = 1, kTnd = 4;
  const bool recent = cann_release() >= Release{9, 0}, batched = query.rank() == 4;
  decline_if(mode != "half", "an A2 rotates only by halves");
  decline_if(query.is_same_view(key), "query and key are one tensor");
  check_dtypes(query, {&key, &cos, &sin}, kCoreFloats);
  decline_if(key.rank() != query.rank() || (!batched && (query.rank() != 3 || !recent)),
             "it takes four dimensions, or three since CANN 9.0");
  decline_if(query.sizes[-1] != 128 && (query.sizes[-1] != 64 || !recent),
             "a head must have 128 elements, or 64 since CANN 9.0");
  const Dims one_head = query.narrowed(-2, 0, 1).sizes;
  decline_if(
      key.narrowed(-2, 0, 1).sizes != one_head || cos.sizes != one_head || sin.sizes != one_head,
      "each token must have factors of its own, which its heads share");
  plan.call(RotaryInPlace, {query, key, cos, sin, batched ? kBsnd : kTnd, "half"});
}

void interleave_rope(Plan& plan, const Tensor& x, const Tensor& cos, const Tensor& sin) {
  check_dtypes(x, {&cos, &sin}, kHalves);
  decline_if(x.rank() != 4 || x.sizes[3] != kRotatedSize, "it takes heads of 64 elements");
  const Tensor one_head = x.narrowed(1, 0, 1);
  decline_if(cos.sizes != sin.sizes ||
                 (cos.sizes != one_head.sizes && cos.sizes != one_head.narrowed(2, 0, 1).sizes),
             "the heads must share the factors, and nothing else but the tokens may");
  plan.call(InterleavedRotary, {x, cos, sin, plan.make_output(x.dtype, x.sizes)});
}

void check_cache(const Tensor& cache, const Tensor& scale, const Tensor& kv, const Dims& sizes) {
  decline_if(
      cache.sizes != sizes || cache.numel() == 0 || cache.dtype != (scale ? DH_INT8 : kv.dtype),
      "a cache does not suit the tokens");
  decline_if(scale && (!scale.is(kF32) || scale.sizes != Dims{sizes[3]}),
             "a scale does not suit its cache");
}

// CANN gives the two parts only for a paged cache. There they are always asked for, so that no
// result is left unwritten.
void cache_latents(Plan& plan, const Tensor& kv, const Tensor& gamma, const Tensor& cos,
                   const Tensor& sin, const Tensor& index, const Tensor& rotated_cache,
                   const Tensor& normal_cache, const Tensor& rotated_scale,
                   const Tensor& normal_scale, Value rotated_offset, Value normal_offset, Value v,
                   double epsilon, Value mode, bool wanted, Value rotated_dtype,
                   Value normal_dtype) {
  constexpr int64_t kBlockAlignment = 32;
  for (Value option : {rotated_offset, normal_offset, v, rotated_dtype, normal_dtype})
    decline_if(!option.is_none(), "there is an offset, a separate value or a dtype");
  const std::string_view name = mode.text();
  const bool by_blocks = name == "PA_BLK_BNSD" || name == "PA_BLK_NZ",
             paged = by_blocks || name == "PA" || name == "PA_BNSD" || name == "PA_NZ";
  decline_if(!paged && (name != "Norm" || wanted || rotated_scale || normal_scale),
             "only a paged cache has outputs and scales");
  check_dtypes(kv, {&gamma, &cos, &sin}, kHalves);
  decline_if(kv.rank() != 4 || kv.sizes[1] != 1 || kv.sizes[3] != kNormalSize + kRotatedSize ||
                 gamma.sizes != Dims{kNormalSize} || rotated_cache.rank() != 4,
             "it takes one head of 512 + 64 elements");
  const int64_t batch = kv.sizes[0], tokens = kv.sizes[2], length = rotated_cache.sizes[2 - paged];
  const Dims rotated_sizes{batch, 1, tokens, kRotatedSize};
  decline_if(cos.sizes != rotated_sizes || sin.sizes != rotated_sizes,
             "each token must have factors of its own");
  Dims sizes = paged ? Dims{rotated_cache.sizes[0], length, 1, kRotatedSize}
                     : Dims{batch, 1, length, kRotatedSize};
  check_cache(rotated_cache, rotated_scale, kv, sizes);
  sizes[3] = kNormalSize;
  check_cache(normal_cache, normal_scale, kv, sizes);
  const int64_t item = rotated_scale || normal_scale ? 1 : facts(kv.dtype).size;
  decline_if(paged && length * item % kBlockAlignment,
             "a block's size must be a multiple of 16, or of 32 for int8");
  decline_if(!index.is(kIndices) ||
                 index.numel() != batch * (by_blocks ? (tokens + length - 1) / length : tokens),
             "the indices do not suit the tokens");

  Tensor rotated = plan.make_output(kv.dtype, rotated_sizes);
  Tensor normal = plan.make_output(kv.dtype, {batch, 1, tokens, kNormalSize});
  plan.call(LatentCache, {kv, gamma, cos, sin, plan.as(DH_INT64, index), rotated_cache,
                          normal_cache, rotated_scale, normal_scale, rotated_offset, normal_offset,
                          epsilon, mode, paged, rotated, normal});
  if (!paged) plan.fill(rotated, 0), plan.fill(normal, 0);
}

const Kernels kernels{
    {"npu::npu_mrope",
     "positions query key cos_sin_cache head_size mrope_section rotary_mode cache_mode",
     kOwnOutputs, mrope},
    {"npu::_rotate_", "query key cos sin mode", kOwnOutputs, rotate_in_place},
    {"npu::npu_interleave_rope", "x cos sin", kOwnOutputs, interleave_rope},
    {"npu::npu_kv_rmsnorm_rope_cache_v2",
     "kv gamma cos sin index k_cache ckv_cache k_rope_scale c_kv_scale k_rope_offset c_kv_offset v "
     "epsilon cache_mode is_output_kv k_cache_dtype ckv_cache_dtype",
     kOwnOutputs, cache_latents},
};

}  // namespace
}  // namespace npu
