// Matrix products of small integers, and of floats with weights of small integers.
#include "opapi/operators/quantization.h"

namespace emulator {
namespace {

constexpr int64_t kLongestStoredRow = 65535, kNumbersInGroup = 256;

// The arguments of aclnnQuantMatmulV5 and of aclnnQuantMatmulWeightNz.
namespace product_argument {
enum : size_t {
  kLeft,
  kRight,
  kTokenScale,
  kScale,
  kOutScale,
  kLeftOffset,
  kOffset,
  kOutOffset,
  kBias,
  kTurnLeft,
  kTurnRight,
  kGroupSizes,
  kOut
};
}

void integerProductDtypes(const Call& call) {
  using namespace product_argument;
  constexpr Dtypes kNumbers = I8 | I32, kWords = FIXED_SCALES;
  require(call.tensor(kScale).rank() != 2 || !agree::given(call, kTokenScale) ||
              call.tensor(kLeft).dtype != call.tensor(kRight).dtype,
          kNotEmulated, "a matrix of scales is emulated only for int8 against int4");
  requireDtypes(
      call, {kLeft, kRight, kTokenScale, kScale, kOffset, kOutOffset, kBias, kOut},
      {{kNumbers, kNumbers, kNone, kWords, kNone, kNone, kNone | I32, F16},
       {I8, I8, kNone, kWords, kNone | F32, kNone, kNone | I32, I8},
       {I8, I8, kNone, F32 | BF16, kNone, kNone, kNone | I32, I32},
       {I8, I8, kNone, F32 | BF16, kNone, kNone, kNone | I32 | BF16 | F32, BF16},
       {kNumbers, kNumbers, F32, F32 | BF16, kNone, kNone, kNone | I32 | BF16 | F32, BF16},
       {kNumbers, kNumbers, F32, F32, kNone, kNone, kNone | I32 | F16 | F32, F16},
       {I8, I32, F32, kWords, kNone, F32, kNone, HALVES}},
      "x1, x2, x1Scale, x2Scale, x2Offset, yOffset, bias and out");
  if (!agree::given(call, kOutOffset)) agree::inDtype<kLeft, kRight>(call);
  require(!agree::given(call, kOutScale) && !agree::given(call, kLeftOffset), kRefused,
          "an A2 takes no yScale and no x1Offset");
}

// Against int8, a weight of 4 bits may have a scale for each 256 numbers of a column.
void suitsScalesByGroup(const Call& call, int64_t m, int64_t k, int64_t n) {
  using namespace product_argument;
  constexpr int64_t kDeepest = 29576;
  require(integerArgument(call, kGroupSizes) == kNumbersInGroup && k % kNumbersInGroup == 0 &&
              k <= kDeepest && !liesTransposed(call.tensor(kRight)) &&
              call.tensor(kLeft).rank() == 2,
          kRefused, "scales by group take whole groups of 256, no batch and no transposed weight");
  agree::withShape(call, {kScale}, {k / kNumbersInGroup, n});
  if (call.tensor(kTokenScale).shape != Shape{m}) agree::withShape(call, {kTokenScale}, {m, 1});
}

void integerProductShapes(const Call& call) {
  using namespace product_argument;
  const Layout &left = call.tensor(kLeft), &right = call.tensor(kRight), &out = call.tensor(kOut);
  require(!integerArgument(call, kTurnLeft) && !integerArgument(call, kTurnRight), kNotEmulated,
          "the flags that transpose are not emulated: transpose the view");
  Call numbers{call.op, {{.tensors = {0}}, {.tensors = {1}}}, {left, right, out}};
  const Shape& a = numbers.tensors[0].shape = numbersShape(left);
  const Shape& b = numbers.tensors[1].shape = numbersShape(right);
  require(left.numel() > 0 && right.numel() > 0 && right.rank() <= 6, kRefused,
          "the matrices must have elements, and at most 6 dimensions");
  numbers.arguments.resize(kOut + 1);
  numbers.arguments[kOut].tensors = {2};
  multiplies(numbers);
  const int64_t m = a.end()[-2], k = a.back(), n = b.back();
  const bool four_bits = right.dtype == kInt32, by_token = agree::given(call, kTokenScale);
  require(!four_bits || (right.rank() == 2 && (m == 1 || !liesTransposed(left))), kRefused,
          "numbers of 4 bits take one weight, and an x1 that is not transposed");
  const bool any_length = settings.cann >= kCann91 && by_token && !four_bits;
  require(any_length || std::max(liesTransposed(left) ? m : k, liesTransposed(right) ? k : n) <=
                            kLongestStoredRow,
          kRefused, "a row in memory has more than ", kLongestStoredRow, " numbers");
  agree::withShape(call, {kOutOffset}, {n});
  if (agree::given(call, kBias) && call.tensor(kBias).shape != Shape{n}) {
    require(out.rank() == 3 && !four_bits, kRefused, "the bias must have shape [", n, "]");
    agree::withShape(call, {kBias}, {out.shape[0], 1, n});
  }
  const bool mixed = left.dtype != right.dtype;
  if (call.tensor(kScale).rank() == 2 && by_token) return suitsScalesByGroup(call, m, k, n);
  require(integerArgument(call, kGroupSizes) == 0, kRefused, "groups need a matrix of scales");
  for (const size_t i : {kScale, kOffset}) {
    if (agree::given(call, i) && (mixed || call.tensor(i).shape != Shape{1}))
      agree::withShape(call, {i}, {n});
  }
  if (by_token && !(mixed && call.tensor(kTokenScale).shape == Shape{m, 1}))
    agree::withShape(call, {kTokenScale}, {m});
}

void rightIsNz(const Call& call) {
  require(call.tensor(1).format == kFractalNZ, kRefused, "the weight must be in FRACTAL_NZ");
  require(integerArgument(call, product_argument::kGroupSizes) == 0, kRefused,
          "a packed weight takes no groups");
}

Tensor quantMatmul(In x1, In x2, Opt by_token, In scale, Opt, Opt, Opt offset, Opt y_offset,
                   Opt bias, bool, bool, int64_t, Out out) {
  return scaledProduct(
      x1, x2,
      {scale, unlessEmpty(offset), unlessEmpty(bias), unlessEmpty(by_token), unlessEmpty(y_offset)},
      out.scalar_type());
}

constexpr Limits kIntegerProduct = takes({I8 | I32, I8 | I32, F32, F32 | BF16 | FIXED_SCALES, 0, 0,
                                          F32 | F16, F32, FLOATS | I32, HALVES | I8 | I32})
                                       .rank(2, 6)
                                       .packed({1})
                                       .check(integerProductDtypes)
                                       .check(integerProductShapes);

constexpr Limits withoutGroups(Limits limits) {
  limits.dtypes[product_argument::kOffset] = F32;
  return limits.check(rightIsNz);
}

// The arguments of aclnnWeightQuantBatchMatmul.
namespace weight_argument {
enum : size_t { kX, kWeight, kScale, kOffset, kOutScale, kOutOffset, kBias, kGroupSize };
}

void weightProductDtypes(const Call& call) {
  using namespace weight_argument;
  const DataType dtype = call.tensor(kX).dtype;
  require(!(only(call.tensor(kScale).dtype) & FIXED_SCALES), kNotEmulated,
          "a weight's scale in 64 bits is not emulated");
  agree::inDtype<kX, kScale, kOffset>(call);
  if (agree::given(call, kBias))
    agree::withDtype(call.tensor(kBias), dtype == kBFloat16 ? kFloat : dtype);
  require(agree::given(call, kOutScale) || !agree::given(call, kOutOffset), kRefused,
          "quantOffset needs quantScale");
  agree::withDtype(call.tensors.back(), agree::given(call, kOutScale) ? kInt8 : dtype);
}

void weightProductShapes(const Call& call) {
  using namespace weight_argument;
  const Layout &x = call.tensor(kX), &weight = call.tensor(kWeight), &scale = call.tensor(kScale);
  const Shape numbers = numbersShape(weight);
  require(weight.rank() == 2 && x.shape[1] == numbers[0] && x.numel() > 0 && weight.numel() > 0,
          kRefused, "shapes ", x.shape, " and ", numbers, " do not multiply");
  const int64_t m = x.shape[0], k = numbers[0], n = numbers[1],
                group = integerArgument(call, kGroupSize);
  require(std::max({k, n, x.contiguous() ? 0 : m}) <= kLongestStoredRow, kRefused,
          "a size is above ", kLongestStoredRow);
  require(group == 0 || (group > 0 && group % 32 == 0 && group < k), kRefused,
          "the group size must be a multiple of 32 below ", k);
  const auto isRow = [&](const Shape& shape) { return shape == Shape{n} || shape == Shape{1, n}; };
  const auto byColumn = [&](const Layout& tensor) {
    return isRow(tensor.shape) || tensor.shape == Shape{1} || tensor.shape == Shape{1, 1};
  };
  require(group ? scale.shape == Shape{(k + group - 1) / group, n} : byColumn(scale), kRefused,
          "a scale of shape ", scale.shape, " does not suit a weight of shape ", numbers);
  agree::inShape<kScale, kOffset>(call);
  agree::inShape<kOutScale, kOutOffset>(call);
  require((!agree::given(call, kOutScale) || byColumn(call.tensor(kOutScale))) &&
              (!agree::given(call, kBias) || isRow(call.tensor(kBias).shape)),
          kRefused, "quantScale and the bias must have an element for each column");
  agree::withShape(call, {call.arguments.size() - 1}, {m, n});
}

void weightProductLayouts(const Call& call) {
  using namespace weight_argument;
  const Layout &x = call.tensor(kX), &weight = call.tensor(kWeight);
  const bool turned = liesTransposed(weight) && weight.numel() != 1;
  require((x.contiguous() || liesTransposed(x)) && (weight.contiguous() || turned), kRefused,
          "the matrices must be contiguous or transposed");
  for (const size_t i : {kScale, kOffset}) {
    if (!agree::given(call, i)) continue;
    const Layout& factors = call.tensor(i);
    require(turned || factors.contiguous(), kRefused, "argument ", i, " must be contiguous");
    // Not a refusal, since CANN makes none.
    require(!turned || factors.rank() == 1 || liesTransposed(factors) ||
                (factors.contiguous() && std::ranges::min(factors.shape) == 1),
            kNotEmulated, "argument ", i,
            " must lie transposed as the weight does: a card would read it as if it did");
  }
  if (weight.format != kFractalNZ) return;
  const int64_t group = integerArgument(call, kGroupSize);
  const Shape numbers = numbersShape(weight);
  const bool by_column = !group && call.tensor(kScale).numel() != 1;
  require(!agree::given(call, kOutScale) &&
              (weight.dtype == kInt8 ? by_column
               : group               ? (group == 64 || group == 128) && numbers[0] % group == 0 &&
                                           numbers[1] % 64 == 0 && !turned && x.contiguous()
                                     : by_column && turned),
          kRefused,
          "FRACTAL_NZ serves int8 or transposed int4 by column, and int4 in groups of 64 or 128");
}

Tensor weightProduct(In x, In weight, In scale, Opt offset, Opt out_scale, Opt out_offset, Opt bias,
                     int64_t group) {
  Tensor y = x.to(at::kFloat).mm(dequantized(weight, scale, unlessEmpty(offset), group));
  if (unlessEmpty(bias).defined()) y += *bias;
  return unlessEmpty(out_scale).defined() ? requantized(y, *out_scale, unlessEmpty(out_offset)) : y;
}

constexpr Limits kWeightProduct = takes({HALVES, I8 | I32, HALVES | FIXED_SCALES, HALVES | I32,
                                         FIXED_SCALES, F32, F16 | F32, HALVES | I8})
                                      .rank(2, 2)
                                      .packed({1})
                                      .dense({4, 5, 6, 7})
                                      .exact()
                                      .check(weightProductDtypes)
                                      .check(weightProductShapes)
                                      .check(weightProductLayouts);

}  // namespace

ACLNN(QuantMatmulV5, kIntegerProduct, quantMatmul);
ACLNN(QuantMatmulWeightNz, withoutGroups(kIntegerProduct), quantMatmul);

ACLNN(WeightQuantBatchMatmulV2, kWeightProduct,
      [](In x, In weight, In scale, Opt offset, Opt out_scale, Opt out_offset, Opt bias,
         int32_t group, Out) {
        return weightProduct(x, weight, scale, offset, out_scale, out_offset, bias, group);
      });
// Its further argument allows a rounding that is not emulated.
ACLNN(WeightQuantBatchMatmulV3, kWeightProduct,
      [](In x, In weight, In scale, Opt offset, Opt out_scale, Opt out_offset, Opt bias,
         int32_t group, int32_t, Out) {
        return weightProduct(x, weight, scale, offset, out_scale, out_offset, bias, group);
      });

}  // namespace emulator
