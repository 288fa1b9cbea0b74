#include "opapi/operators/grouped_rules.h"

#include "opapi/operators/quantization.h"

namespace emulator {
namespace {

enum GroupedArgument : size_t {
  kBiases = 2,
  kScales,
  kOffsets,
  kWeightScales,
  kWeightOffsets,
  kTokenScales
};

void suitsGroupedBlocks(const Call& call) {
  const Layout &x = call.tensor(0), &weight = call.tensor(1);
  require((only(x.dtype) & FLOATS ? x.dtype == weight.dtype : call.tensors.back().dtype != kInt8),
          kRefused, "FRACTAL_NZ serves neither floats with integer weights, nor int8 results");
  require(x.dtype != kFloat, kRefused, "FRACTAL_NZ does not serve float32");
  numbersShape(weight);
  const bool turned = !weight.contiguous();
  require(weight.shape.end()[turned ? -1 : -2] % 16 == 0 &&
              weight.shape.end()[turned ? -2 : -1] * itemSize(weight.dtype) % kBlockRowBytes == 0,
          kRefused, "a weight in FRACTAL_NZ must fill its blocks, and ", weight.shape, " does not");
}

// Each weight has a row of these for each of its matrices, or with `by_group` perhaps several.
void hasRows(const Call& call, size_t argument, bool by_group) {
  if (!hasMembers(call, argument)) return;
  const auto &weights = call.arguments[1].tensors, &members = call.arguments[argument].tensors;
  require(members.size() == weights.size(), kRefused, "argument ", argument,
          " must have a member for each weight");
  for (size_t i = 0; i < members.size(); ++i) {
    require(members[i] != Argument::kAbsent, kRefused, "argument ", argument, " has a null member");
    const Shape& given = call.tensors[members[i]].shape;
    Shape due = numbersShape(call.tensors[weights[i]]);
    const int64_t depth = due.end()[-2], groups = given.size() == due.size() ? given.end()[-2] : 0;
    if (by_group && groups > 0 && depth % groups == 0) {
      due.end()[-2] = groups;
    } else {
      due.erase(due.end() - 2);
    }
    require(given == due, kRefused, "argument ", argument, " must have shape ", due);
  }
}

void suitsGroupedIntegers(const Call& call) {
  constexpr int64_t kGroup = 256, kDeepest = 18432;
  const Layout &x = call.tensor(0), &weight = call.tensor(1);
  const bool four_bits = weight.dtype == kInt32, mixed = four_bits && x.dtype == kInt8;
  hasPlainWords(call);
  for (const size_t i : {kBiases, kScales, kWeightScales, kWeightOffsets})
    hasRows(call, i, four_bits && i != kBiases);
  if (hasMembers(call, kTokenScales)) {
    const Shape& shape = call.tensor(kTokenScales).shape;
    require(call.arguments[0].tensors.size() == 1 &&
                (shape == Shape{x.shape[0]} || (mixed && shape == Shape{x.shape[0], 1})),
            kRefused, "scales by token take one x, and have an element for each of its rows");
  }
  if (!four_bits || only(x.dtype) & FLOATS) return;
  require(!liesTransposed(weight) || (!mixed && weight.format == kFractalNZ), kRefused,
          "a weight of 4 bits may be transposed only in FRACTAL_NZ, and for an x of 4 bits");
  if (!mixed) return;
  const Layout& scale = call.tensor(kScales);
  const int64_t depth = x.shape.back(),
                groups = scale.rank() == weight.rank() ? scale.shape.end()[-2] : 0;
  require(depth <= kDeepest && (groups == 1 || groups * kGroup == depth), kRefused,
          "int8 and int4 take a row of scales for all of up to ", kDeepest,
          " rows, or for each 256");
}

}  // namespace

void hasPlainWords(const Call& call) {
  for (const size_t argument : {0, 1}) {
    for (const int member : call.arguments[argument].tensors) {
      const Layout& words = call.tensors[member];
      if (words.dtype != kInt32 || words.rank() < 2) continue;
      require(words.offset == 0 && (words.contiguous() || liesTransposed(words)), kNotEmulated,
              "a card would misread numbers of 4 bits in a view with an offset or gaps");
    }
  }
}

void suitsGroupedFactors(const Call& call) {
  const auto parameters = call.op->parameters;
  const size_t out =
      std::ranges::find(parameters, Role::kWritten, &Parameter::role) - parameters.begin();
  require(!hasMembers(call, kOffsets), kNotEmulated, "offsets are not emulated");
  constexpr Dtypes kWords = FIXED_SCALES, kNumbers = I8 | I32;
  requireDtypes(call, {0, 1, kBiases, kScales, kWeightScales, kWeightOffsets, kTokenScales, out},
                {{F32, F32, kNone | F32, kNone, kNone, kNone, kNone, F32},
                 {F16, F16, kNone | F16, kNone, kNone, kNone, kNone, F16},
                 {BF16, BF16, kNone | F32, kNone, kNone, kNone, kNone, BF16},
                 {F16, kNumbers, kNone | F16, kNone, F16, F16, kNone, F16},
                 {BF16, kNumbers, kNone | F32, kNone, BF16, BF16, kNone, BF16},
                 {I8, I8, kNone | I32, kWords, kNone, kNone, kNone, I8},
                 {I8, I8, kNone | I32, kNone, kNone, kNone, kNone, I32},
                 {I8, I8, kNone | I32, F32, kNone, kNone, kNone | F32, F16},
                 {I8, I8, kNone | I32 | BF16, BF16, kNone, kNone, kNone | F32, BF16},
                 {I32, I32, kNone, kWords, kNone, kNone, kNone | F32, HALVES},
                 {I8, I32, F32, kWords, kNone, kNone, F32, HALVES}},
                "x, weight, a bias, scale, antiquantScale, antiquantOffset, perTokenScale and out");
  if (only(call.tensor(1).dtype) & kNumbers) suitsGroupedIntegers(call);
}

void suitsGroupedMatmul(const Call& call) {
  constexpr int64_t kLongestRow = 65535, kMostGroups = 1024, kLongestList = 128;
  const auto &xs = call.arguments[0].tensors, &weights = call.arguments[1].tensors;
  require(!xs.empty() && !weights.empty() && std::ssize(weights) <= kLongestList, kRefused,
          "it takes 1 to ", kLongestList, " weights");
  const Layout &x = call.tensor(0), &weight = call.tensor(1);
  require(x.rank() >= 2 && weight.rank() >= 2, kRefused, "the factors must be matrices");
  const int64_t type = integerArgument(call, 13);
  const int64_t activation = integerArgument(call, 15);
  require(type != kByDepth ||
              (!hasMembers(call, kBiases) && x.dtype == weight.dtype && only(x.dtype) & FLOATS),
          kRefused, "groups by depth take floats, and no bias");
  require(activation == kNoActivation || (weight.dtype == kInt8 && x.dtype == kInt8 &&
                                          only(call.tensors.back().dtype) & HALVES &&
                                          activation > 0 && activation <= kSilu && activation != 3),
          kRefused, "only int8 products with float results take an activation: 1, 2, 4 or 5");
  // Not a refusal, since CANN makes none.
  require(x.dtype != kInt8 || weight.dtype != kInt32 || integerArgument(call, 14) == 1,
          kNotEmulated, "with int8 and int4, a card would take the group list for sizes");
  if (weight.format == kFractalNZ) suitsGroupedBlocks(call);
  const bool x_turned = liesTransposed(x) && (type == kByDepth || x.numel() != 1);
  const bool weight_turned = liesTransposed(weight) && (type != kByDepth || weight.numel() != 1);
  require(x_turned == (type == kByDepth) && !(x_turned && weight_turned), kRefused,
          "x must lie transposed for groups by depth, and only then, and never with the weight");
  require(x.shape.end()[-1 - x_turned] <= kLongestRow &&
              (weight_turned || weight.shape.back() <= kLongestRow),
          kRefused, "a row in memory has more than ", kLongestRow, " elements");
  if (type == kUngrouped) return;
  require(weight.rank() == (type == kByRows && weights.size() == 1 ? 3 : 2), kRefused,
          "groups by rows take one stack of weights or several matrices, and by depth a matrix");
  require(call.arguments[8].present ? call.tensor(8).numel() <= kMostGroups : xs.size() > 1,
          kRefused, "it takes a list of at most ", kMostGroups, " groups");
}

void suitsGroupedMatmulNz(const Call& call) {
  require(integerArgument(call, 13) != kByDepth, kRefused, "it has no groups by depth");
  require(call.tensor(1).format == kFractalNZ, kNotEmulated,
          "a card would read the weight as if it were in FRACTAL_NZ");
}

}  // namespace emulator
