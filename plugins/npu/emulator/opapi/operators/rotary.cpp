// Rotary position embedding, in its several forms.
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "opapi/kernel.h"
#include "opapi/operators/rotary_rules.h"

namespace emulator {
namespace {

// Turns each pair by a quarter. Mode 0 pairs the two halves, and mode 1 neighbours.
Tensor rotated(In x, int64_t mode) {
  const int64_t axis = mode ? -1 : -2;
  const Tensors pair = x.unflatten(-1, mode ? Shape{-1, 2} : Shape{2, -1}).unbind(axis);
  return at::stack({-pair[1], pair[0]}, axis).flatten(-2);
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

// The factors may cover only the start of each head.
std::tuple<Tensor, Tensor> rotatedFromCache(In positions, In query, In key, In cache, Ints sections,
                                            int64_t head_size, bool by_halves, bool interleaved) {
  const Tensor factors = cachedFactors(positions, cache, sections, interleaved);
  const Tensor both = by_halves ? factors.repeat({1, 1, 2}) : factors.repeat_interleave(2, 2);
  const auto turn = [&](In x) {
    const Tensor heads = x.unflatten(1, {-1, head_size}).clone();
    const Tensor start = heads.narrow(2, 0, cache.size(1));
    start.copy_(start * both.narrow(1, 0, 1) + rotated(start, !by_halves) * both.narrow(1, 1, 1));
    return heads.flatten(1);
  };
  return {turn(query), turn(key)};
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

}  // namespace emulator
