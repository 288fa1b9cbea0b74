#include "opapi/operators/rotary_rules.h"

#include <algorithm>
#include <numeric>

#include "nnopbase/agreement.h"
#include "opapi/operators/fused_rules.h"

namespace emulator {
namespace {

// The two parts of a token in latent attention.
constexpr int64_t kLatentNormal = 512, kLatentRotated = 64;

// Packed tokens come without a batch.
Shape rotaryShape(const Layout& tensor) {
  Shape shape = tensor.shape;
  if (shape.size() == 3) shape.insert(shape.begin(), 1);
  return shape;
}

// The first release leaves out factors that are shared by batch and heads, where it would be slow.
bool isSlowRotary(const Shape& x, const Shape& factor, DataType dtype) {
  constexpr int64_t kVectorCores = 48, kBlockBytes = 32;
  if (settings.cann >= kCann90 || factor[0] == x[0] || factor[1] == x[1] || factor[2] == 1) {
    return false;
  }
  const int64_t repeats = x[0] * x[1];
  if (x[3] / 2 * itemSize(dtype) % kBlockBytes == 0) return repeats > 8 * x[2];
  return x[3] < 80 && 2 * repeats > (x[2] + kVectorCores - 1) / kVectorCores;
}

bool areKnownSections(const Shape& sections, bool interleaved) {
  if (sections == Shape{16, 16, 16, 16}) return settings.cann >= kCann90 && !interleaved;
  return sections == Shape{16, 24, 24} || sections == Shape{24, 20, 20} ||
         sections == Shape{8, 12, 12};
}

}  // namespace

void suitsRotary(const Call& call) {
  constexpr int64_t kLargestHead = 896;
  const Status status = byTiling(call);
  const int64_t mode = firstNumberOfKind(call, Kind::kInt64);
  require(mode == 0 || mode == 1, kNotEmulated, "rotary mode ", mode, " is not emulated");
  requireFirstDtypeThroughout(call, status);
  const Shape x = rotaryShape(call.tensor(0)), factor = rotaryShape(call.tensor(1));
  require(x.size() == 4 && factor.size() == 4 && call.tensor(1).shape == call.tensor(2).shape &&
              factor[3] == x[3] && x[3] % 2 == 0 && x[3] <= kLargestHead,
          status, "it takes four dimensions, the last of one even size up to ", kLargestHead);

  // Whether the factors have x's size on the axes marked 1, and one element on the others.
  const auto keeps = [&](bool first, bool second, bool third) {
    return factor == Shape{first ? x[0] : 1, second ? x[1] : 1, third ? x[2] : 1, x[3]};
  };
  const bool backward = call.op->parameters[3].holdsTensors();
  bool fits = keeps(1, 0, 0) || keeps(0, 1, 0) || keeps(0, 0, 1);
  if (mode == 0) {
    // Not a refusal, since CANN makes none.
    require(fits || backward || !keeps(0, 0, 0), kNotEmulated, "a card would not rotate ", x,
            " by a single row of factors");
    fits |= keeps(1, 1, 1) || keeps(1, 1, 0) || (keeps(1, 0, 1) && (!backward || x[0] < x[2]));
    fits &= backward || !isSlowRotary(x, factor, call.tensor(0).dtype);
  }
  require(fits, status, "factors of shape ", factor, " do not suit an input of shape ", x);
}

void suitsCachedRotary(const Call& call) {
  constexpr int64_t kHeadAlignment = 64;
  const size_t outputs = call.arguments.size() - 2;
  const int64_t head = call.arguments[5].word.integer,
                cache_mode = outputs > 7 ? call.arguments[7].word.integer : 0;
  require(cache_mode == 0 || cache_mode == 1, kRefused, "there is no cache mode ", cache_mode);
  const Layout &query = call.tensor(1), &cache = call.tensor(3);
  for (size_t i = 1; i < call.tensors.size(); ++i) {
    agree::withDtype(call.tensors[i], query.dtype);
    require(call.tensors[i].rank() == 2 && call.tensors[i].numel() > 0, kRefused,
            "it takes matrices that are not empty");
  }
  const int64_t tokens = query.shape[0], turned = cache.shape[1],
                unit = kHeadAlignment / itemSize(query.dtype);
  require(head > 0 && head % unit == 0 && turned % unit == 0 && turned <= head, byTiling(call),
          "a head, and the part of it that is rotated, must be multiples of ", unit);
  for (const size_t i : {0, 1}) {
    const Layout& x = call.tensor(1 + i);
    require(x.shape[0] == tokens && x.shape[1] % head == 0, kRefused, x.shape, " is not ", tokens,
            " rows of whole heads");
    agree::withShape(call, {outputs + i}, x.shape);
    // Not a refusal, since CANN makes none.
    require(x.strides[1] == 1, kNotEmulated,
            "each row must be contiguous: a card would read it as if it were");
  }

  const Shape& sections = call.arguments[4].integers;
  const int64_t count = sections.size();
  require(!call.arguments[4].present || count == 3 || count == 4, kRefused,
          "there must be 3 or 4 sections");
  const bool sectioned = count > 0 && sections[0] != 0;
  require(call.tensor(0).shape == (sectioned ? Shape{count, tokens} : Shape{tokens}), kRefused,
          "there must be a position for each token, and for each section if there are any");
  require(!sectioned || (areKnownSections(sections, cache_mode) &&
                         2 * std::reduce(sections.begin(), sections.end()) == turned),
          kRefused, "an A2 has no sections ", sections, " for ", turned / 2, " pairs in this mode");
}

void suitsRotaryInPlace(const Call& call) {
  constexpr int64_t kBsnd = 1, kTnd = 4;
  const Status status = byTiling(call);
  const bool recent = settings.cann >= kCann90;
  const int64_t layout = call.arguments[4].word.integer;
  requireFirstDtypeThroughout(call, status);
  require(layout == kBsnd || (layout == kTnd && recent), status, "there is no layout ", layout);
  const Shape &query = call.tensor(0).shape, &cos = call.tensor(2).shape;
  for (const Layout& tensor : call.tensors) {
    require(tensor.rank() == (layout == kBsnd ? 4 : 3) && tensor.numel() > 0 &&
                std::equal(query.begin(), query.end() - 2, tensor.shape.begin()),
            status, tensor.shape, " does not have the tokens of ", query, " in this layout");
    require(tensor.shape.back() == 128 || (tensor.shape.back() == 64 && recent), status,
            "a head must have 128 elements, or 64 since CANN 9.0");
  }
  require(cos == call.tensor(3).shape && cos.end()[-2] == 1 && cos.back() <= query.back() &&
              call.tensor(1).shape.back() == query.back(),
          status, "all heads must be alike, and share the factors");
  // Not a refusal, since CANN makes none.
  require(!call.arguments[5].present || call.arguments[5].string == "half", kNotEmulated,
          "an A2 would rotate by halves all the same");
}

void suitsInterleavedRotary(const Call& call) {
  const Shape &x = call.tensor(0).shape, &cos = call.tensor(1).shape;
  requireFirstDtypeThroughout(call, byTiling(call));
  require(x[3] == kLatentRotated && product(x) > 0 && cos == call.tensor(2).shape &&
              (cos == Shape{x[0], 1, x[2], x[3]} || cos == Shape{x[0], 1, 1, x[3]}),
          byTiling(call), "it takes heads of ", kLatentRotated, ", which share the factors");
  agree::inShape<0, 3>(call);
}

LatentMode latentMode(std::string_view name) {
  const bool by_blocks = name == "PA_BLK_BNSD" || name == "PA_BLK_NZ",
             paged = by_blocks || name == "PA" || name == "PA_BNSD" || name == "PA_NZ";
  // Not a refusal, since CANN makes none.
  require(paged || name == "Norm" || name.empty(), kNotEmulated, "a card would take cache mode ",
          name, " for Norm");
  return {paged, by_blocks, name.ends_with("NZ")};
}

void suitsLatentCache(const Call& call) {
  const Status status = byTiling(call);
  const auto given = [&](size_t argument) { return call.arguments[argument].present; };
  const LatentMode mode = latentMode(call.arguments[12].string);
  const Layout& kv = call.tensor(0);
  const int64_t batch = kv.shape[0], tokens = kv.shape[2];
  require(kv.shape[1] == 1 && kv.shape[3] == kLatentNormal + kLatentRotated && kv.numel() > 0,
          status, "it takes one head of ", kLatentNormal, " + ", kLatentRotated, " elements");
  agree::inDtype<0, 1, 2, 3, 14, 15>(call);
  agree::withShape(call, {1}, {kLatentNormal});
  const bool shares_factors = call.tensor(2).shape == Shape{batch, 1, 1, kLatentRotated};
  agree::withShape(call, {2, 3}, {batch, 1, shares_factors ? 1 : tokens, kLatentRotated});

  const Shape& first = call.tensor(5).shape;
  require(first.size() == 4 && product(first) > 0, status, "a cache must have four dimensions");
  for (const size_t i : {0, 1}) {
    const int64_t size = i ? kLatentNormal : kLatentRotated;
    agree::withShape(
        call, {5 + i},
        mode.paged ? Shape{first[0], first[1], 1, size} : Shape{batch, 1, first[2], size});
    agree::withDtype(call.tensor(5 + i), given(7 + i) ? kInt8 : kv.dtype);
    agree::withShape(call, {14 + i}, {batch, 1, tokens, size});
    if (!given(7 + i)) continue;
    require(mode.paged, status, "only a paged cache can be quantized");
    if (call.tensor(7 + i).shape != Shape{1, size}) agree::withShape(call, {7 + i}, {size});
  }
  const int64_t slots = batch * (mode.by_blocks ? (tokens + first[1] - 1) / first[1] : tokens);
  require(call.tensor(4).numel() == slots, status, "there must be ", slots, " indices");
  // Not refusals, since CANN makes none.
  require(!given(9) && !given(10), kNotEmulated, "an A2 would ignore the offsets");
  require(
      !shares_factors || tokens == 1 || (!mode.by_blocks && !mode.packed && !given(7) && !given(8)),
      kNotEmulated, "in this mode a card needs factors for each token");
}

}  // namespace emulator
