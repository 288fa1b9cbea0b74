// Choosing each token's experts from the router's logits.
#include <ATen/ops/ones_like.h>

#include <cmath>

#include "opapi/kernel.h"

namespace emulator {
namespace {

// The places of each row's k largest scores. The first of equals comes first.
Tensor bestPlaces(In scores, int64_t k) { return scores.argsort(true, -1, true).narrow(-1, 0, k); }

// A group is worth its best score, or the sum of its best two.
Tensor withinBestGroups(In scores, int64_t kept, int64_t count, bool by_two) {
  const Tensor groups = scores.unflatten(1, {count, -1});
  const Tensor worth = std::get<0>(groups.topk(1 + by_two)).sum(-1);
  const Tensor dropped = at::ones_like(worth, at::kBool).scatter(1, bestPlaces(worth, kept), false);
  return groups.masked_fill(dropped.unsqueeze(-1), -INFINITY).flatten(1);
}

void suitsGating(const Call& call) {
  constexpr int64_t kMostExperts = 2048, kSortedAtOnce = 32;
  const Status status = byTiling(call);
  const auto number = [&](size_t argument) { return call.arguments[argument].word.integer; };
  const auto is_flag = [&](size_t argument) { return uint64_t(number(argument)) <= 1; };
  const int64_t tokens = call.tensor(0).shape[0], experts = call.tensor(0).shape[1], k = number(2),
                kept = number(3), groups = number(4);
  require(is_flag(5) && is_flag(7) && number(6) == 0, status,
          "groupSelectMode and normType must be 0 or 1, and renorm 0");
  require(experts <= kMostExperts && 0 < kept && kept <= groups && experts % groups == 0, status,
          "it takes up to ", kMostExperts, " experts in equal groups, and keeps some of those");
  const int64_t size = experts / groups;
  require(size > number(5) && 0 < k && k <= kept * size, status, kept, " groups of ", size,
          " experts do not suit this mode, or k = ", k);
  const int64_t padded = (size + kSortedAtOnce - 1) / kSortedAtOnce * kSortedAtOnce;
  require(size == 1 || kept == groups || groups * padded <= kMostExperts, status,
          "padded to multiples of ", kSortedAtOnce, ", the groups have too many experts");
  agree::inDtype<0, 1, 11>(call);
  agree::withShape(call, {1}, {experts});
  agree::withShape(call, {11, 12}, {tokens, k});
  if (number(8)) agree::withShape(call, {13}, {tokens, experts});
}

}  // namespace

// The bias sways the choice, but not the weights. Only sigmoids are scaled to a sum of one.
ACLNN(MoeGatingTopK,
      takes({FLOATS, FLOATS, FLOATS, I32, F32}).rank(2, 2).generated().check(suitsGating),
      [](In x, Opt bias, int64_t k, int64_t kept, int64_t groups, int64_t by_two, int64_t,
         int64_t sigmoid, bool with_scores, double factor, double epsilon, Out, Out, Out) {
        const Tensor scores = sigmoid ? x.sigmoid() : x.softmax(1);
        const Tensor chosen =
            bestPlaces(withinBestGroups(bias ? scores + *bias : scores, kept, groups, by_two), k);
        Tensor weights = scores.gather(1, chosen);
        if (sigmoid) weights /= weights.sum(1, true) + epsilon;
        return std::tuple(weights * factor, chosen, with_scores ? scores : Tensor());
      });

}  // namespace emulator
