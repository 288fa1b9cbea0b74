// Norms whose results are quantized.
#include "opapi/operators/quantization.h"

namespace emulator {

// Which of two results are wanted. It is empty if the client did not say.
struct OutputMask : Shape {};
template <>
struct Passing<OutputMask> : ByPointer<Kind::kBoolArray, Role::kRead, true> {
  static OutputMask read(Frame& frame, size_t i) { return {frame.argument(i).integers}; }
};

namespace {

Tensor normedRows(In x, In gamma, Opt beta, double epsilon) {
  const Tensor rows = x.flatten(-gamma.dim());
  const Tensor unit = rows * (rows.square().mean(-1, true) + epsilon).rsqrt();
  const Tensor y = unit.reshape(x.sizes()) * gamma;
  return beta ? y + *beta : y;
}

void suitsRmsNormQuant(const Call& call) {
  const Shape& x = call.tensor(0).shape;
  require(product(x) > 0, kRefused, "the input is empty");
  for (const size_t i : {1, 2}) {
    if (call.tensor(i).shape != Shape{1, x.back()}) agree::withShape(call, {i}, {x.back()});
  }
  agree::withShape(call, {3, 4}, {1});
  holdsNumbers(call, 6, x);
}

void suitsStaticNormQuant(const Call& call) {
  enum : size_t { kX = 0, kGamma = 2, kScale, kScale2, kZero, kZero2, kBeta, kDivides = 10 };
  const Layout &x = call.tensor(kX), &gamma = call.tensor(kGamma), &scale = call.tensor(kScale);
  require(!call.arguments[14].present, kNotEmulated, "rmsNormOut is not emulated");
  require(integerArgument(call, 8) == -1, kNotEmulated, "a card would ignore the axis");
  const bool row = gamma.shape == Shape{x.shape.back()} || gamma.shape == Shape{1, x.shape.back()};
  const bool one_scale = row && scale.shape == Shape{1} && agree::given(call, kZero) &&
                         agree::given(call, kBeta) && integerArgument(call, kDivides) &&
                         !agree::given(call, kScale2) && !agree::given(call, kZero2);
  agree::withShape(call, {kScale, kScale2, kZero, kZero2}, one_scale ? Shape{1} : gamma.shape);
  agree::withShape(call, {kBeta}, gamma.shape);
  require(one_scale || (gamma.rank() >= 1 && gamma.rank() <= x.rank() &&
                        std::equal(gamma.shape.rbegin(), gamma.shape.rend(), x.shape.rbegin())),
          kRefused, "gamma must have the input's last dimensions");
  // Phase one widens a first scale of float16, and first zero points of int8.
  const bool narrow = scale.dtype == kBFloat16;
  for (const size_t i : {kScale2, kZero, kZero2}) {
    require(!agree::given(call, i) || (call.tensor(i).dtype == kBFloat16) == narrow, byTiling(call),
            "scales and zero points must all be bfloat16, or none of them");
  }
  require(!narrow || x.dtype == kBFloat16, byTiling(call), "bfloat16 scales need such an input");
}

std::array<bool, 2> wantedResults(const Shape& mask, bool second_factors) {
  if (mask.empty()) return {true, second_factors};
  return {mask[0] != 0, mask[1] != 0};
}

void suitsDynamicNormQuant(const Call& call) {
  enum : size_t { kFactors = 3, kEpsilon = 6, kMask, kNumbers, kScales = 11 };
  const Shape &x = call.tensor(0).shape, &mask = call.arguments[kMask].integers;
  const bool smooths[] = {agree::given(call, kFactors), agree::given(call, kFactors + 1)};
  require(call.arguments[kMask].present ? mask.size() == 2 && (mask[0] || mask[1]) &&
                                              mask[0] >= smooths[0] && mask[1] >= smooths[1]
                                        : smooths[0] >= smooths[1],
          kRefused, "the mask and the smoothing factors must agree on one or two results");
  agree::inDtype<kNumbers, kNumbers + 1>(call);
  agree::withShape(call, {2, kFactors, kFactors + 1, 5}, {x.back()});
  require(call.arguments[kEpsilon].word.real > 0, byTiling(call), "epsilon must be positive");
  for (const size_t i : {0, 1}) {
    if (wantedResults(mask, smooths[1])[i] || (i == 0 && call.tensor(kNumbers).dtype == kInt32)) {
      holdsNumbers(call, kNumbers + i, x);
      agree::withShape(call, {kScales + i}, {x.begin(), x.end() - 1});
    }
  }
}

}  // namespace

ACLNN(RmsNormQuant,
      takes({HALVES, HALVES, HALVES, HALVES, I8, I8 | I32})
          .rank(1, 8)
          .check(agree::inDtype<0, 1, 2, 3>)
          .check(suitsRmsNormQuant),
      [](In x, In gamma, In beta, In scale, In offset, double epsilon, Out out) {
        const Tensor y = normedRows(x, gamma.flatten(), beta.flatten(), epsilon);
        return narrowed(y / scale + offset, out.scalar_type());
      });

ACLNN(AddRmsNormQuantV2,
      takes({HALVES, HALVES, HALVES, FLOATS, F32 | BF16, I8 | I32 | BF16, I32 | BF16, HALVES, I8,
             I8, HALVES})
          .rank(1, 8)
          .check(agree::inDtype<0, 1, 2, 7, 13>)
          .check(agree::inShape<0, 1, 11, 12, 13>)
          .check(suitsStaticNormQuant),
      [](In x1, In x2, In gamma, In scale, Opt scale2, Opt zero, Opt zero2, Opt beta, int64_t,
         double epsilon, bool divides, Out, Out, Out, OptOut) {
        const Tensor sum = x1 + x2;
        const Tensor y = normedRows(sum, gamma.size(0) == 1 && gamma.dim() == 2 ? gamma[0] : gamma,
                                    beta, epsilon);
        const auto quantized = [&](In factor, Opt offset) {
          const Tensor scaled = divides ? y / factor : y * factor;
          return narrowed(offset ? scaled + *offset : scaled, at::kChar);
        };
        return std::tuple(quantized(scale, zero), scale2 ? quantized(*scale2, zero2) : Tensor(),
                          sum, Tensor());
      });

ACLNN(AddRmsNormDynamicQuantV2,
      takes({HALVES, HALVES, HALVES, HALVES, HALVES, HALVES, I8 | I32, I8 | I32, HALVES, F32})
          .rank(2, 8)
          .dense({9, 10})
          .check(agree::inDtype<0, 1, 2, 3, 4, 5, 10>)
          .check(agree::inShape<0, 1, 10>)
          .check(suitsDynamicNormQuant),
      [](In x1, In x2, In gamma, Opt factors, Opt factors2, Opt beta, double epsilon,
         OutputMask mask, Out out, Out, Out, Out, Out) {
        const Tensor sum = x1 + x2, y = normedRows(sum, gamma, beta, epsilon);
        const auto result = [&](int i, Opt smoothing) {
          if (!wantedResults(mask, factors2.has_value())[i]) return std::pair<Tensor, Tensor>();
          return quantizeRows(smoothing ? y * *smoothing : y, out.scalar_type());
        };
        const auto [first, first_scale] = result(0, factors);
        const auto [second, second_scale] = result(1, factors2);
        return std::tuple(first, second, sum, first_scale, second_scale);
      });

}  // namespace emulator
