// Choosing each token's experts from the router's logits.
#include <ATen/ops/arange.h>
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
  require(is_flag(5) && is_flag(6) && is_flag(7), status,
          "groupSelectMode, renorm and normType must be 0 or 1");
  require(!number(6) || settings.cann >= kCann91, status, "renorm comes with CANN 9.1");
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

void suitsSoftmaxGating(const Call& call) {
  constexpr int64_t kMostChosen = 1024;
  const Layout& x = call.tensor(0);
  const int64_t k = call.arguments[2].word.integer;
  require(x.numel() > 0 && 0 < k && k <= std::min(x.shape.back(), kMostChosen), byTiling(call),
          "it chooses 1 to ", kMostChosen, " experts, and cannot choose ", k, " from ", x.shape);
  Shape shape(x.shape.begin(), x.shape.end() - 1);
  agree::withShape(call, {1}, shape);
  shape.push_back(k);
  agree::withShape(call, {3, 4, 5}, shape);
  agree::inDtype<0, 3>(call);
}

}  // namespace

// The bias sways the choice, but not the weights. Sigmoids are always scaled to a sum of one.
ACLNN(MoeGatingTopK,
      takes({FLOATS, FLOATS, FLOATS, I32, F32}).rank(2, 2).generated().check(suitsGating),
      [](In x, Opt bias, int64_t k, int64_t kept, int64_t groups, int64_t by_two, int64_t renorm,
         int64_t sigmoid, bool with_scores, double factor, double epsilon, Out, Out, Out) {
        const Tensor scores = sigmoid ? x.sigmoid() : x.softmax(1);
        const Tensor chosen =
            bestPlaces(withinBestGroups(bias ? scores + *bias : scores, kept, groups, by_two), k);
        Tensor weights = scores.gather(1, chosen);
        if (sigmoid || renorm) weights /= weights.sum(1, true) + epsilon;
        return std::tuple(weights * factor, chosen, with_scores ? scores : Tensor());
      });

// A finished token gets an expert past the last. The third result numbers the choices, every
// token's first choice first.
ACLNN(MoeGatingTopKSoftmax,
      takes({FLOATS, BOOL, FLOATS, I32}).rank(2, 3).generated().check(suitsSoftmaxGating),
      [](In x, Opt finished, int64_t k, Out, Out, Out) {
        const Tensor scores = x.softmax(-1), chosen = bestPlaces(scores, k);
        return std::tuple(
            scores.gather(-1, chosen),
            finished ? chosen.masked_fill(finished->unsqueeze(-1), x.size(-1)) : chosen,
            at::arange(chosen.numel()).view({k, -1}).t().reshape(chosen.sizes()));
      });

}  // namespace emulator
