// A matrix product for each head, whose result has the tokens first.
#include "opapi/kernel.h"

namespace emulator {
namespace {

void suitsHeadProducts(const Call& call) {
  constexpr int64_t kSizeLimit = 65536, kBlock = 16;
  const Shape kKept{0, 1, 2}, kTokensFirst{1, 0, 2}, kTurned{0, 2, 1};
  const auto order = [&](size_t i) -> const Shape& { return call.arguments[4 + i].integers; };
  const Layout &x = call.tensor(0), &weight = call.tensor(1);
  const int64_t parts = call.arguments[8].word.integer;
  const bool recent = settings.cann >= kCann91, tokens_first = order(0) == kTokensFirst,
             turned = order(1) == kTurned, plain = tokens_first && parts == 1;
  require(!call.arguments[2].present, kRefused, "it takes no bias");
  require(!call.arguments[3].present, kNotEmulated, "a scale is not emulated");
  require((tokens_first || order(0) == kKept) && order(2) == kTokensFirst &&
              (order(1) == kKept || (turned && recent && plain)),
          kRefused, "an A2 does not permute the axes in this way");
  agree::withDtype(weight, x.dtype);
  require(weight.rank() == 3 && x.numel() > 0 && weight.numel() > 0 &&
              x.shape[tokens_first] == weight.shape[0] && x.shape[2] == weight.shape[1 + turned],
          kRefused, x.shape, " and ", weight.shape, " cannot be multiplied");
  const int64_t heads = weight.shape[0], depth = x.shape[2], columns = weight.shape[2 - turned];
  require(heads < kSizeLimit && columns < kSizeLimit &&
              ((recent && plain) || (tokens_first ? heads * depth : depth) < kSizeLimit),
          kRefused, "the heads, and a row in memory, must number under ", kSizeLimit);
  require(recent || (depth % kBlock == 0 && columns % kBlock == 0), kRefused,
          "before CANN 9.1 the weight's sizes must be multiples of ", kBlock);
  require(parts > 0 && heads % parts == 0, kRefused, heads, " heads have no ", parts, " parts");
  const bool packed = std::string_view(call.op->name).ends_with("WeightNz");
  require(!packed || (weight.format == kFractalNZ && plain && !turned && depth > 1 && columns > 1),
          kRefused, "it takes the tokens first, a FRACTAL_NZ weight as it is, and one part");
}

// With several parts, each has some of the heads side by side.
Tensor headProducts(In x, In weight, Opt, Opt, Ints x_order, Ints weight_order, Ints, Cube,
                    int32_t parts, Out) {
  const Tensor by_token = x.permute(x_order).bmm(weight.permute(weight_order)).transpose(0, 1);
  return parts == 1 ? by_token : by_token.reshape({by_token.size(0), parts, -1}).transpose(0, 1);
}

constexpr Limits headProductLimits(Dtypes floats) {
  return takes({floats, floats, floats, I64 | U64, floats}).rank(3, 3).check(suitsHeadProducts);
}

}  // namespace

ACLNN(TransposeBatchMatMul, headProductLimits(FLOATS), headProducts);
ACLNN(TransposeBatchMatMulWeightNz, headProductLimits(F16 | BF16).packed({1}).since(kCann91),
      headProducts);

}  // namespace emulator
