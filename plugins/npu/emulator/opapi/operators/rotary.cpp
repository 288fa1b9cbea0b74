// Rotary position embedding, in its several forms.
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include "opapi/operators/quantization.h"
#include "opapi/operators/rotary_rules.h"

namespace emulator {
namespace {

// Turns each pair by a quarter. Mode 0 pairs the two halves, and mode 1 neighbours.
Tensor rotated(In x, int64_t mode) {
  const int64_t axis = mode ? -1 : -2;
  const Tensors pair = x.unflatten(-1, mode ? Shape{-1, 2} : Shape{2, -1}).unbind(axis);
  return at::stack({-pair[1], pair[0]}, axis).flatten(-2);
}

// The factors may cover only the start of each head.
void rotateStart(In heads, In cos, In sin, int64_t mode) {
  const Tensor start = heads.narrow(-1, 0, cos.size(-1));
  start.copy_(start * cos + rotated(start, mode) * sin);
}

// Neighbours are paired, and come out in the two halves.
Tensor rotatedIntoHalves(In x, In cos, In sin) {
  const Tensor halves = x.unflatten(-1, {-1, 2}).mT().flatten(-2).to(at::kFloat);
  return halves * cos + rotated(halves, 0) * sin;
}

// Each token's cosines and sines, as [tokens, 2, pairs]. With sections there is a row of positions
// for each, which serves a stretch of the pairs, or every third pair if they are interleaved.
Tensor cachedFactors(In positions, In cache, Ints sections, bool interleaved) {
  const auto at = [&](In row) { return cache.index_select(0, row).unflatten(1, {2, -1}); };
  if (positions.dim() == 1) return at(positions);
  const Tensor factors = at(positions[0]);
  int64_t start = 0;
  for (size_t i = 1; i < sections.size(); ++i) {
    start += sections[i - 1];
    const auto part = [&](In whole) {
      return interleaved ? whole.slice(2, i, 3 * sections[1], 3)
                         : whole.narrow(2, start, sections[i]);
    };
    part(factors).copy_(part(at(positions[i])));
  }
  return factors;
}

std::tuple<Tensor, Tensor> rotatedFromCache(In positions, In query, In key, In cache, Ints sections,
                                            int64_t head_size, bool by_halves, bool interleaved) {
  const Tensor factors = cachedFactors(positions, cache, sections, interleaved);
  const Tensor both = by_halves ? factors.repeat({1, 1, 2}) : factors.repeat_interleave(2, 2);
  const auto turn = [&](In x) {
    const Tensor heads = x.unflatten(1, {-1, head_size}).clone();
    rotateStart(heads, both.narrow(1, 0, 1), both.narrow(1, 1, 1), !by_halves);
    return heads.flatten(1);
  };
  return {turn(query), turn(key)};
}

// Writes rows of [batch, 1, tokens, size] to their slots, except to negative ones.
void writeLatents(In cache, In rows, Opt scale, In index, LatentMode mode) {
  const int64_t batch = rows.size(0), tokens = rows.size(2),
                length = cache.size(mode.paged ? 1 : 2);
  Tensor slots = index.reshape({batch, -1});
  if (mode.by_blocks) {
    const Tensor turns = at::arange(tokens);
    slots = slots.floor_divide(length).index_select(1, turns.floor_divide(length)) * length +
            turns % length;
  }
  const Tensor used = slots >= 0;
  const Tensor outer =
      mode.paged ? slots.floor_divide(length) : at::arange(batch).unsqueeze(1).expand_as(slots);
  const Tensor inner = mode.paged ? slots % length : slots;

  // A packed block holds the first 32 bytes of all its tokens, then the next 32, and so on.
  const int64_t piece = mode.packed ? kBlockRowBytes / cache.element_size() : cache.size(3);
  const Tensor dense = cache.contiguous();
  const Tensor values = scale ? narrowed(rows * *scale, at::kChar) : rows.to(cache.dtype());
  dense.view({cache.size(0), -1, length, piece})
      .transpose(1, 2)
      .index_put_({outer.masked_select(used), inner.masked_select(used)},
                  values.squeeze(1).index({used}).unflatten(1, {-1, piece}));
  cache.copy_(dense);
}

constexpr Limits kCachedRotary = takes({I64, FLOATS}).rank(1, 2).check(suitsCachedRotary);

}  // namespace

ACLNN(RotaryPositionEmbedding, takes({FLOATS}).generated().check(suitsRotary),
      [](In x, In cos, In sin, int64_t mode, Out) { return x * cos + rotated(x, mode) * sin; });
ACLNN(RotaryPositionEmbeddingGrad, takes({FLOATS}).generated().check(suitsRotary),
      [](In grad, In cos, In sin, Opt x, int64_t mode, Out, OptOut, OptOut) {
        const Tensor of_x = grad * cos - rotated(grad * sin, mode);
        if (!x) return std::tuple(of_x, Tensor(), Tensor());
        return std::tuple(of_x, (grad * *x).sum_to_size(cos.sizes()),
                          (grad * rotated(*x, mode)).sum_to_size(sin.sizes()));
      });

ACLNN(RopeWithSinCosCache, kCachedRotary,
      [](In positions, In query, In key, In cache, OptInts sections, int64_t head_size,
         bool by_halves, Out, Out) {
        return rotatedFromCache(positions, query, key, cache, sections, head_size, by_halves,
                                false);
      });
ACLNN(RopeWithSinCosCacheV2, kCachedRotary.since(kCann90),
      [](In positions, In query, In key, In cache, OptInts sections, int64_t head_size,
         bool by_halves, int64_t cache_mode, Out, Out) {
        return rotatedFromCache(positions, query, key, cache, sections, head_size, by_halves,
                                cache_mode);
      });

ACLNN(ApplyRotaryPosEmbV2, takes({FLOATS}).rank(3, 4).generated().check(suitsRotaryInPlace),
      [](InOut query, InOut key, In cos, In sin, int64_t, Text) {
        rotateStart(query, cos, sin, 0);
        rotateStart(key, cos, sin, 0);
      });

ACLNN(InterleaveRope, takes({HALVES}).rank(4, 4).generated().check(suitsInterleavedRotary),
      [](In x, In cos, In sin, Out) { return rotatedIntoHalves(x, cos, sin); });

// Latent attention keeps a normalised part and a rotated part of each token.
ACLNN(KvRmsNormRopeCache,
      moves({HALVES, HALVES, HALVES, HALVES, I64, HALVES | I8, HALVES | I8, F32, F32, F32, F32,
             HALVES})
          .rank(4, 4)
          .generated()
          .check(suitsLatentCache),
      [](In kv, In gamma, In cos, In sin, In index, InOut rotated_cache, InOut normal_cache,
         Opt rotated_scale, Opt normal_scale, Opt, Opt, double epsilon, Text mode_name,
         bool with_outputs, Out, Out) {
        const LatentMode mode = latentMode(mode_name);
        const Tensors parts = kv.to(at::kFloat).split(gamma.numel(), -1);
        const Tensor normal =
                         parts[0] / (parts[0].square().mean(-1, true) + epsilon).sqrt() * gamma,
                     turned = rotatedIntoHalves(parts[1], cos, sin);
        writeLatents(rotated_cache, turned, rotated_scale, index, mode);
        writeLatents(normal_cache, normal, normal_scale, index, mode);
        return with_outputs && mode.paged ? std::tuple(turned, normal)
                                          : std::tuple(Tensor(), Tensor());
      });

}  // namespace emulator
