// A grouped product of small integers, SwiGLU and quantization in one.
#include "opapi/formats.h"
#include "opapi/operators/grouped_rules.h"
#include "opapi/operators/quantization.h"

namespace emulator {

// The bytes of a list's only tensor, as they lie.
struct RawList : Stored {};
template <>
struct Passing<RawList> : ByPointer<Kind::kTensorList, Role::kRead, false, true> {
  static RawList read(Frame& frame, size_t i) { return {frame.stored(i)}; }
};

namespace {

// A stack of weights, or its blocks as five dimensions.
Layout stackOf(const Layout& given) {
  if (given.rank() != 5) return given;
  const Shape& blocks = given.shape;
  const int64_t rows = blocks[2] * blocks[3], columns = blocks[1] * blocks[4];
  require(given.contiguous() && blocks == given.storage_shape, kRefused, blocks,
          " is not the shape of the blocks in memory");
  Layout stack = given;
  stack.shape = {blocks[0], rows, columns};
  stack.strides = {rows * columns, columns, 1};
  return stack;
}

struct GatedProductArguments {
  size_t scale, correction, by_token, groups, out;
};

void suitsGatedProduct(const Call& call, GatedProductArguments at, bool blocked) {
  constexpr int64_t kMostColumns = 10240, kDeepest = 65535, kDeepestOfFourBits = 19999;
  require(call.arguments[1].tensors.size() == 1 && call.arguments[at.scale].tensors.size() == 1,
          kNotEmulated, "only one stack of weights is emulated");
  const Layout &x = call.tensor(0), weight = stackOf(call.tensor(1)),
               &scale = call.tensor(at.scale);
  requireDtypes(
      call, {0, 1, at.scale, at.correction},
      {{I8, I8, FLOATS, kNone}, {I8, I32, FIXED_SCALES, F32}, {I32, I32, FIXED_SCALES, kNone}},
      "x, weight, weightScale and the assisting matrix");
  const bool four_bits = weight.dtype == kInt32;
  require((weight.format == kFractalNZ) == blocked && (blocked || four_bits), kRefused,
          "an int8 weight must be in FRACTAL_NZ, for the entry point that is named so");
  const Shape left = numbersShape(x), right = numbersShape(weight);
  require(right.size() == 3 && right[1] == left[1] && right[2] % 2 == 0, kRefused, "shapes ", left,
          " and ", right, " do not multiply to an even number of columns");
  const int64_t m = left[0], experts = right[0], k = right[1], n = right[2];
  require(n <= kMostColumns && k <= (four_bits ? kDeepestOfFourBits : kDeepest), kRefused,
          "a weight of shape ", right, " is too large");
  require(!blocked || product(weight.storage_shape) == weight.numel(), kRefused,
          "a weight in FRACTAL_NZ must fill its blocks");
  require(weight.contiguous() || x.dtype == kInt32, kNotEmulated,
          "a card would read the weight as if it were contiguous");
  const bool by_group =
      four_bits && scale.rank() == 3 && scale.shape[1] > 0 && k % scale.shape[1] == 0;
  agree::withShape(call, {at.scale},
                   by_group ? Shape{experts, scale.shape[1], n} : Shape{experts, n});
  if (hasMembers(call, at.correction)) agree::withShape(call, {at.correction}, {experts, n});
  agree::withShape(call, {at.by_token, at.out + 1}, {m});
  agree::withShape(call, {at.out}, {m, n / 2});
  const Layout& groups = call.tensor(at.groups);
  require(groups.rank() == 1 && groups.numel() > 0 && groups.numel() <= experts, kRefused,
          "it takes a vector of 1 to ", experts, " groups");
}

void suitsFirstGatedProduct(const Call& call) {
  require(!agree::given(call, 3), kNotEmulated, "a card would ignore the offset");
  suitsGatedProduct(call, {4, 2, 5, 6, 7}, true);
}

template <bool blocked>
void suitsSecondGatedProduct(const Call& call) {
  suitsGatedProduct(call, {2, 3, 5, 7, 13}, blocked);
  const Layout& scale = call.tensor(2);
  require(!agree::given(call, 4) && integerArgument(call, 10) == 0, kRefused,
          "an A2 takes no bias, and has quantMode 0");
  require(integerArgument(call, 8) == (scale.rank() == 3), kRefused,
          "dequantMode must be 1 for scales by group, and otherwise 0");
  require(integerArgument(call, 11) == 0 || integerArgument(call, 11) == 1, byTiling(call),
          "groupListType must be 0 or 1");
  hasPlainWords(call);
  require(blocked || call.tensor(1).contiguous(), kRefused,
          "only a weight in FRACTAL_NZ may be transposed");
  if (!agree::given(call, 6)) return;
  require(call.tensor(6).contiguous(), kNotEmulated,
          "a card would read smoothScale as if it were contiguous");
  require(call.tensor(0).dtype == kInt32, kRefused, "only an x of 4 bits takes smoothScale");
  if (call.tensor(6).shape != Shape{scale.shape[0]})
    agree::withShape(call, {6}, {scale.shape[0], scale.shape.back() / 2});
}

void gatedProduct(In x, Stored stored, In scale, In correction, In by_token, In smoothing,
                  Ints ends, In out, In out_scale) {
  const Layout layout = stackOf(stored.layout);
  const Stored stack{layout, stored.memory};
  const Tensor weight = isPrivate(layout.format) ? unpack(stack) : alias(stack);
  for (size_t i = 0; i < ends.size(); ++i) {
    const auto part = [&](In whole) { return whole.slice(0, i ? ends[i - 1] : 0, ends[i]); };
    if (part(x).size(0) == 0) continue;
    const Scaling scaling{.scale = scale[i],
                          .by_token = part(by_token),
                          .correction = correction.defined() ? correction[i] : correction};
    const Tensor y = gatedHalves(scaledProduct(part(x), weight[i], scaling, at::kFloat), true);
    const auto [numbers, scales] = quantizeRows(smoothing.defined() ? y * smoothing[i] : y);
    assign(part(out), numbers);
    assign(part(out_scale), scales);
  }
}

void secondGatedProduct(In x, RawList weight, List scale, OptList correction, Opt, In by_token,
                        Opt smoothing, In list, int64_t, int64_t, int64_t, int64_t list_type,
                        OptInts, Out out, Out out_scale) {
  gatedProduct(x, weight, scale[0], correction.empty() ? Tensor() : correction[0], by_token,
               unlessEmpty(smoothing), groupEnds(list, list_type, x.size(0)), out, out_scale);
}

constexpr Limits kSecondGatedProduct =
    takes({I8 | I32, I8 | I32, FLOATS | FIXED_SCALES, F32, F32, F32, F32, I64, I8, F32})
        .rank(2, 2)
        .packed({1});

}  // namespace

// It never writes its last output.
ACLNN(GroupedMatmulSwigluQuantWeightNZ,
      takes({I8, I8 | I32, F32, F32, FLOATS | FIXED_SCALES, FLOATS, I64, I8, F32})
          .rank(2, 2)
          .packed({1})
          .check(suitsFirstGatedProduct),
      [](In x, RawIn weight, Opt correction, Opt, In scale, In by_token, In ends, Out out,
         Out out_scale, OptOut) {
        gatedProduct(x, weight, scale, unlessEmpty(correction), by_token, {},
                     groupEnds(ends, 0, x.size(0)), out, out_scale);
      });
ACLNN(GroupedMatmulSwigluQuantV2, kSecondGatedProduct.check(suitsSecondGatedProduct<false>),
      secondGatedProduct);
ACLNN(GroupedMatmulSwigluQuantWeightNzV2, kSecondGatedProduct.check(suitsSecondGatedProduct<true>),
      secondGatedProduct);

}  // namespace emulator
