#include "opapi/operators/routing_rules.h"

#include <algorithm>

#include "nnopbase/agreement.h"
#include "runtime/error.h"

namespace emulator {
namespace {

// Returns the number of choices.
int64_t countChoices(const Call& call) {
  const Shape& choices = call.tensor(1).shape;
  require(choices.size() == 2 && choices[0] == call.tensor(0).shape[0], kRefused,
          "each token must have a row of experts");
  return product(choices);
}

void checkRoutingScales(const Call& call, int64_t quantization, int64_t span) {
  const Shape& x = call.tensor(0).shape;
  if (quantization == kStaticRows) {
    require(agree::given(call, 2) && agree::given(call, 3), byTiling(call),
            "static quantization needs a scale and an offset");
    agree::withShape(call, {2, 3}, {1});
  } else if (quantization == kUnquantized) {
    agree::withShape(call, {2}, {x[0]});
  } else if (agree::given(call, 2) && call.tensor(2).shape != Shape{1, x[1]}) {
    agree::withShape(call, {2}, {span, x[1]});
  }
  agree::withDtype(call.tensor(13), quantization == kUnquantized ? call.tensor(0).dtype : kInt8);
  // Not a refusal, since CANN makes none.
  require(quantization == kUnquantized || call.tensor(0).dtype != kInt8, kNotEmulated,
          "a card gives nothing defined for int8 that it is to quantize");
}

}  // namespace

void suitsInitRouting(const Call& call) {
  constexpr int64_t kMostExperts = 10240;
  const Status status = byTiling(call);
  const auto number = [&](size_t argument) { return call.arguments[argument].word.integer; };
  const int64_t active = number(4), capacity = number(5), experts = number(6), padded = number(7),
                count_type = number(8), quantization = number(10);
  require(active >= -1 && (padded == 0 || padded == 1) && count_type >= 0 && count_type <= 2 &&
              std::abs(quantization) <= 1 && (number(12) == 0 || number(12) == 1),
          status, "an A2 has no such mode");
  require(settings.cann >= kCann90 || (!padded && quantization != kStaticRows), status,
          "this release has neither padding to a capacity nor static quantization");
  Shape range = call.arguments[11].integers;
  if (range.empty()) range = {0, experts};
  require(range.size() == 2 && 0 <= range[0] && range[0] < range[1] &&
              range[1] <= std::min(experts, count_type == 2 ? kMostExperts / 2 : kMostExperts),
          status, range, " is no range within ", experts, " experts");
  const Shape& x = call.tensor(0).shape;
  const int64_t all = countChoices(call), kept = active > 0 ? std::min(active, all) : all,
                span = range[1] - range[0];
  if (padded) {
    require(0 < capacity && capacity <= x[0] && span == experts && number(12) == 0, status,
            "padding takes a capacity of 1 to ", x[0], ", all the experts, and rowIdxType 0");
    require(count_type == 1 || !number(9), kNotEmulated, "with padding only counts are emulated");
  }
  checkRoutingScales(call, quantization, span);
  agree::withShape(call, {13}, padded ? Shape{experts, capacity, x[1]} : Shape{kept, x[1]});
  agree::withShape(call, {14}, {all});
  agree::withShape(call, {15}, count_type == 2 ? Shape{experts, 2} : Shape{span});
  agree::withShape(call, {16}, {padded ? experts * capacity : kept});
}

void suitsNumberedRouting(const Call& call) {
  const Shape& x = call.tensor(0).shape;
  const int64_t all = countChoices(call), active = call.arguments[3].word.integer;
  require(active >= 0, byTiling(call), "activeNum must not be negative");
  agree::inShape<1, 2>(call);
  agree::inDtype<0, 4>(call);
  agree::withShape(call, {4}, {std::min(active, x[0]) * call.tensor(1).shape[1], x[1]});
  agree::withShape(call, {5, 6}, {all});
}

void suitsExpertEnds(const Call& call) {
  constexpr int64_t kMostExperts = 2048, kMostRows = 1 << 24;
  const int64_t experts = call.arguments[1].word.integer;
  require(0 < experts && experts <= kMostExperts && call.tensor(0).numel() <= kMostRows,
          byTiling(call), "it takes 1 to ", kMostExperts, " experts, and up to ", kMostRows,
          " rows");
  agree::withShape(call, {2}, {experts});
}

void suitsFinalising(const Call& call) {
  const Status status = byTiling(call);
  const auto given = [&](size_t argument) { return call.arguments[argument].present; };
  const Layout &expanded = call.tensor(0), &places = call.tensor(1);
  const int64_t mode = call.arguments[7].word.integer, padded = mode % 2;
  require(0 <= mode && mode <= 3 && expanded.rank() == 2 + padded && places.rank() == 1 &&
              (padded || expanded.shape[0] == places.numel()),
          status, expanded.shape, " and ", places.shape, " do not suit mode ", mode);
  require(!given(5) || call.tensor(5).rank() == 2, status, "the scales must be a matrix");
  const int64_t k = given(5) ? call.tensor(5).shape[1] : 1, size = expanded.shape.back();
  require(k > 0 && places.numel() % k == 0, status, "each token must have ", k, " places");
  agree::withShape(call, {2, 3, 8}, {places.numel() / k, size});
  agree::withShape(call, {5, 6}, {places.numel() / k, k});
  agree::inDtype<0, 2, 3, 4, 8>(call);
  if (expanded.dtype != kBFloat16 || (given(5) && call.tensor(5).dtype != kFloat)) {
    agree::inDtype<0, 5>(call);
  }
  require(given(2) || !given(3), kNotEmulated, "a second skip is defined only beside a first");
  if (!given(4)) return;
  const Shape& bias = call.tensor(4).shape;
  require(given(6) && bias.size() == 2 && bias[1] == size && bias[0] >= k &&
              (!padded || bias[0] == expanded.shape[0]),
          status, "a bias needs a row for each expert, and each token's experts");
}

}  // namespace emulator
